"""Images by their position in the data, on disk once they are many."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from harness.storage import cache_folder, writing

IN_MEMORY_BYTES = 2**26


class ImageStore(Mapping[int, Tensor]):
    """Each look-up gives a fresh float32 tensor on the CPU."""

    def __init__(self) -> None:
        # In the cache, because the system's temporary folder may itself be memory.
        self._folder, self._lock, self._end = cache_folder(), Lock(), 0
        self._file = SpooledTemporaryFile(IN_MEMORY_BYTES, dir=str(self._folder))  # noqa: SIM115
        self._places: dict[int, tuple[int, torch.Size]] = {}
        weakref.finalize(self, _close, self._file)

    def __setitem__(self, index: int, image: Tensor) -> None:
        values = image.detach().to("cpu", torch.float32).numpy().tobytes()
        with self._lock, writing(f"adversarial images to {self._folder} (EPSBOARD_CACHE)"):
            if self._end <= IN_MEMORY_BYTES < self._end + len(values):
                self._folder.mkdir(parents=True, exist_ok=True)
            self._file.seek(self._end)
            self._file.write(values)
            self._file.flush()
            self._places[index], self._end = (self._end, image.shape), self._end + len(values)

    def __getitem__(self, index: int) -> Tensor:
        start, shape = self._places[index]
        image = torch.empty(shape, dtype=torch.float32)
        with self._lock:
            self._file.seek(start)
            self._file.readinto(image.numpy().data.cast("B"))
        return image

    def __contains__(self, index: object) -> bool:
        return index in self._places

    def __iter__(self) -> Iterator[int]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageStore, (), None, None, iter(self.items())


def _close(file: "SpooledTemporaryFile[bytes]") -> None:
    with suppress(OSError):  # what a full disk did not take is of no use any more
        file.close()
