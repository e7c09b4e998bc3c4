"""The one form in which data is held, and the checks on the way into it."""

import hashlib
import math
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from harness.data.naming import IMAGE_KEYS, LABEL_KEYS, Split, find_key
from harness.data.sampling import sample_rows
from harness.errors import InputError, blamed_on
from harness.record import DataInfo
from harness.resizing import Resizing

MAX_IMAGES = 200_000_000
MAX_SIDE = 4096
FLOAT_SLACK = 1e-5
BLOCK_VALUES = 2**22
CHANNELS = (1, 3)


def as_unit_range(pixels: Tensor) -> Tensor:
    return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels.float().clamp(0, 1)


@dataclass(frozen=True, eq=False)
class Data:
    pixels: Tensor  # NCHW; uint8, or floats in [0, 1]; perhaps mapped from a file
    labels: Tensor
    source: str = "arrays"
    classes: int | None = None
    names: tuple[str, ...] = ()  # of the classes, by label
    labels_by_name: bool = False  # only the names were stored, and the labels follow from their order
    in_turn: bool = False  # the rows take each class in turn
    split: Split | None = None  # what the source calls the examples that it gave for testing
    from_pictures: bool = False
    resizing: Resizing | None = None  # what was done to them

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor) -> "Data":
        return replace(self, pixels=self.pixels[rows], labels=self.labels[rows])

    def head(self, n: int | None) -> "Data":
        """The first `n` examples, or where these would slight some classes, the first of each class."""
        return self[sample_rows(self.labels, n, self.source, self.in_turn)]

    def in_colour(self) -> "Data":
        """Grey images as Pillow converts them to RGB."""
        return replace(self, pixels=self.pixels.expand(-1, 3, -1, -1)) if self.shape[0] == 1 else self

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.pixels.shape
        return channels, height, width

    def images(self, index: Tensor, device: torch.device | str = "cpu") -> Tensor:
        """A fresh float32 batch. Scaled on the CPU, whose division is exact, so all devices see the same pixels."""
        return as_unit_range(self.pixels[index.to(self.pixels.device)].cpu().contiguous()).to(device)

    @cached_property
    def digests(self) -> np.ndarray:
        """A SHA-256 of each image's float32 values, whatever type and layout they were stored in."""
        digests = bytearray()
        for index in torch.arange(len(self)).split(_rows_per_block(self.pixels)):
            for image in self.images(index).add_(0.0).numpy():  # adding 0 turns -0 into 0
                digests += hashlib.sha256(image).digest()
        return np.frombuffer(digests, np.int32).reshape(-1, 8)

    @property
    def keys(self) -> Tensor:
        """The seed of each example's random draws."""
        return torch.from_numpy(self.digests[:, 0].copy())

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(
            repr(self.shape).encode() + self.digests.tobytes() + self.labels.numpy().tobytes()
        ).hexdigest()

    @property
    def info(self) -> DataInfo:
        return DataInfo(
            source=self.source,
            sha256=self.sha256,
            shape=self.shape,
            preprocessing=str(self.resizing or "none"),
            image_size=self.resizing.size[0] if self.resizing else None,
            resizing=self.resizing,
            class_names=list(self.names) or None,
        )

    def among(self, other: "Data") -> Tensor:
        """Whether each image is also in `other`, pixel for pixel."""
        mine, theirs = (data.digests.view(np.int64)[:, 0] for data in (self, other))
        return torch.from_numpy(np.isin(mine, theirs))


def _rows_per_block(pixels: Tensor) -> int:
    return max(1, BLOCK_VALUES // math.prod(pixels.shape[1:]))


def _tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    # Read-only memory maps are fine, since nothing writes to them.
    with blamed_on(f"the {name} are not an array of numbers"), warnings.catch_warnings(action="ignore"):
        array = np.asanyarray(values)
        plain = array.dtype.isnative and all(stride >= 0 for stride in array.strides)
        return torch.from_numpy(array if plain else array.astype(array.dtype.newbyteorder("=")))


def check_size(count: int, height: int, width: int) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{count:,} images are past the limit of {MAX_IMAGES:,}")
    if max(height, width) > MAX_SIDE:
        raise InputError(f"images of {height}x{width} pixels are past the limit of {MAX_SIDE} a side")


def as_pixels(images: Any) -> Tensor:
    """NCHW from NCHW, NHWC or grey NHW, in [0, 1] or as bytes."""
    pixels = _tensor(images, "images")
    if pixels.ndim and not pixels.numel():
        raise InputError("the data is empty: there are no images")
    if pixels.ndim == 3:
        pixels = pixels[:, None]
    if pixels.ndim != 4:
        raise InputError(
            f"only images can be evaluated: they must be shaped (N, C, H, W), but have shape {tuple(pixels.shape)}"
        )
    if pixels.shape[1] > 4 and pixels.shape[3] in CHANNELS:
        pixels = pixels.permute(0, 3, 1, 2)
    check_size(len(pixels), *pixels.shape[2:])
    if pixels.dtype == torch.uint8:
        return pixels

    extremes = torch.tensor([block.cpu().double().aminmax() for block in pixels.split(_rows_per_block(pixels))])
    low, high = float(extremes.min()), float(extremes.max())
    if not extremes.isfinite().all():
        raise InputError("the images hold NaN or infinite values")
    if not pixels.is_floating_point() and low >= 0 and 1 < high <= 255:
        return pixels.to(torch.uint8)
    if low < -FLOAT_SLACK or high > 1 + FLOAT_SLACK:
        advice = (
            "they look normalized: put normalization inside the model"
            if low < -FLOAT_SLACK
            else "for 0..255, divide by 255"
        )
        raise InputError(f"images must lie in [0, 1], but range from {low:.4g} to {high:.4g}; {advice}")
    return pixels


def _from_one_hot(rows: Tensor) -> Tensor:
    """Smoothed rows count too, as long as one class has the most of each."""
    single = ((rows > 0.5).sum(1) == 1) & (rows >= 0).all(1) & ((rows.sum(1) - 1).abs() < 0.01)
    if not single.all():
        raise InputError(
            f"labels of shape {tuple(rows.shape)} must be one-hot, but row {int(single.int().argmin())} "
            "does not mark exactly one class"
        )
    return rows.argmax(1)


def as_labels(labels: Any, count: int) -> Tensor:
    values = _tensor(labels, "labels").cpu()
    if values.ndim == 2 and 1 in values.shape and values.numel() == count:
        values = values.flatten()
    elif values.ndim == 2:
        values = _from_one_hot(values.float())
    if values.ndim != 1:
        raise InputError(f"labels must be class numbers or one-hot rows, but have shape {tuple(values.shape)}")
    if len(values) != count:
        raise InputError(f"there are {count} images but {len(values)} labels")
    if values.is_floating_point() and not (values == values.round()).all():
        raise InputError("labels must be whole numbers")
    values = values.long().contiguous()
    if values.min() < 0:
        raise InputError(f"label {int(values.min())} is out of range: classes are numbered from 0")
    return values


def from_arrays(images: Any, labels: Any, **facts: Any) -> Data:
    pixels = as_pixels(images)
    return Data(pixels, as_labels(labels, len(pixels)), **facts)


def spooled(batches: Iterable[Tensor]) -> Tensor:
    """Write batches of pixels to a temporary file and map it, so that they need not fit in memory."""
    with tempfile.TemporaryFile() as file:
        for batch in batches:
            block = (batch if batch.dtype == torch.uint8 else batch.float()).cpu().contiguous().numpy()
            if not file.tell():
                shape, dtype = block.shape[1:], block.dtype
            if (block.shape[1:], block.dtype) != (shape, dtype):
                raise InputError(
                    f"images differ in shape or type: {tuple(shape)} {dtype} and {tuple(block.shape[1:])} {block.dtype}"
                )
            file.write(block.data)
        if not file.tell():
            raise InputError("the data is empty: there are no images")
        file.flush()
        return torch.from_numpy(np.memmap(file, dtype, "r+").reshape(-1, *shape))


def from_batches(batches: Iterable[tuple[Any, Any]], **facts: Any) -> Data:
    labels: list[Tensor] = []

    def pixels() -> Iterator[Tensor]:
        for batch in batches:
            checked = from_arrays(*batch)
            labels.append(checked.labels)
            yield checked.pixels

    return Data(spooled(pixels()), torch.cat(labels), **facts)


def _pairs(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        return batch[find_key(batch, IMAGE_KEYS)], batch[find_key(batch, LABEL_KEYS)]
    return batch[0], batch[1]


def _batches(source: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(source, DataLoader):
        yield from map(_pairs, source)
        return
    items = source if isinstance(source, IterableDataset) else (source[index] for index in range(len(source)))
    for image, label in map(_pairs, items):
        yield _tensor(image, "images")[None], _tensor(label, "labels").reshape(1, -1)


def as_data(images: Any, labels: Any = None) -> Data:
    if isinstance(images, Data):
        return images
    if labels is not None:
        return from_arrays(images, labels)
    if isinstance(images, Tensor | np.ndarray):
        raise InputError("labels are missing")
    dataset = images.dataset if isinstance(images, DataLoader) else images
    # As torchvision's data sets say it. A Subset of one may be held out, and says nothing.
    for_training = getattr(dataset, "train", None) is True or getattr(dataset, "split", None) == "train"
    # A shuffling loader draws from the global generator.
    with blamed_on("cannot read (image, label) pairs from the data"), torch.random.fork_rng([]):
        return from_batches(_batches(images), source=type(images).__name__, split="train" if for_training else None)
