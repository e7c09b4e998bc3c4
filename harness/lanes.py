"""Two halves of a job side by side on a CPU.

Small networks spend much of each pass in code that runs on one core. Two threads, each with half the cores and half
the batch, hide that time from each other.
"""

from collections.abc import Callable
from dataclasses import replace
from multiprocessing.pool import ThreadPool

import torch
from torch import Tensor

from harness.engine import Engine, Meter

LANES = 2
MIN_ROWS = 8


def lanes_pay(device: torch.device) -> bool:
    return device.type == "cpu" and torch.get_num_threads() % LANES == 0


def in_lanes(engine: Engine, count: int, work: Callable[[Engine, slice], Tensor]) -> Tensor:
    """`work(engine, rows)` for all `count` rows, which must not depend on each other."""
    if not engine.lanes or count < MIN_ROWS or engine.meter.batch_size < LANES:
        return work(engine, slice(None))
    threads, meters = torch.get_num_threads(), [Meter(engine.meter.batch_size // LANES) for _ in range(LANES)]

    def lane(number: int) -> Tensor:
        torch.set_num_threads(threads // LANES)
        original = engine.original and replace(engine.original, meter=meters[number])
        own = replace(engine, forward=engine.lanes[number], meter=meters[number], original=original, lanes=())
        return work(own, slice(number * count // LANES, (number + 1) * count // LANES))

    try:
        with ThreadPool(LANES) as pool:
            parts = pool.map(lane, range(LANES))
    finally:
        torch.set_num_threads(threads)
    engine.meter.forward += sum(meter.forward for meter in meters)
    engine.meter.backward += sum(meter.backward for meter in meters)
    return torch.cat(parts)
