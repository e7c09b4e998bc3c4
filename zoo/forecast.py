"""The estimated time of a long job, from its first steps."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from harness.progress import console

LONG_SECONDS = 120
# On a GPU the first steps compile and record graphs.
TIMED_STEPS = {"cpu": 2, "mps": 3, "cuda": 12}


def in_words(seconds: float) -> str:
    units = (86_400, "days"), (3600, "hours"), (60, "minutes")
    return next((f"{seconds / size:.0f} {name}" for size, name in units if seconds >= 2 * size), f"{seconds:.0f} s")


class Forecast:
    """Times the first few of `steps` steps, and says once how long all will take, if that is long."""

    def __init__(
        self, job: str, steps: int, device: torch.device, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.job, self.steps, self.device, self.clock = job, steps, device, clock
        self.times: list[float] = []

    def _now(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return self.clock()

    @contextmanager
    def step(self) -> Iterator[None]:
        wanted = TIMED_STEPS[self.device.type]
        if len(self.times) == wanted:
            yield
            return
        started = self._now()
        yield
        self.times.append(self._now() - started)
        if len(self.times) == wanted and (seconds := min(self.times) * self.steps) >= LONG_SECONDS:
            console.print(f"{self.job}: estimated time {in_words(seconds)} on this {self.device.type} device")
