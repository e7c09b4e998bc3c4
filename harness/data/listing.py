"""A split whose labels are known, and whose pictures are decoded only once they are chosen."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from harness.data.arrays import Data
from harness.data.pictures import Picture, all_smaller, decode_all
from harness.data.sampling import sample_rows
from harness.resizing import Resizing

EVIDENT_CLASS_SIZE = 20
Pictures = Callable[[list[int]], Iterable[Picture]]  # for ascending rows


@dataclass(frozen=True)
class Listing:
    data: Data  # its pixels are empty where there are `pictures`
    pictures: Pictures | None = None

    @classmethod
    def of_pictures(cls, labels: Tensor, pictures: Pictures, names: Sequence[str], **facts: Any) -> "Listing":
        pixels = torch.empty(len(labels), 0)
        return cls(
            Data(pixels, labels, classes=len(names) or None, names=tuple(names), from_pictures=True, **facts), pictures
        )

    def sample(self, n: int | None) -> slice | Tensor:
        return sample_rows(self.data.labels, n, self.data.source, self.data.in_turn)

    def holds_smaller(self, rows: slice | Tensor, size: tuple[int, int]) -> bool:
        """Whether these are pictures of one size, below the given one."""
        return bool(self.pictures and all_smaller(self.pictures(self._numbers(rows)), size))

    def read(self, rows: slice | Tensor, resizing: Resizing | None = None) -> Data:
        """`resizing` is for pictures. Arrays are read as they are."""
        data = replace(self.data[rows], classes=self.data.classes or _evident_classes(self.data.labels))
        if not (pictures := self.pictures):
            return data
        numbers = self._numbers(rows)
        return replace(data, pixels=decode_all(lambda: pictures(numbers), resizing), resizing=resizing)

    def _numbers(self, rows: slice | Tensor) -> list[int]:
        return torch.arange(len(self.data))[rows].tolist()


def _evident_classes(labels: Tensor) -> int | None:
    """The number of classes, if so many examples of each leave no doubt."""
    if labels.max() > len(labels):
        return None
    counts = labels.bincount()
    return len(counts) if len(counts) > 1 and counts.min() >= EVIDENT_CLASS_SIZE else None
