"""From a name or a path to data."""

import gzip
import math
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from harness.data.archive import MappedArchive
from harness.data.arrays import IMAGE_KEYS, LABEL_KEYS, MAX_SIDE, Data, check_size, find_key, from_arrays
from harness.data.pictures import read_class_folders, read_parquet
from harness.errors import InputError, blamed_on
from harness.record import Record
from harness.storage import cache_folder
from harness.torch_files import check_file, load_torch_file

Split = Literal["train", "test"]
SPLIT_NAMES = {"train": ("train",), "test": ("test", "t10k", "val", "validation")}
DIGITS_TEST_SIZE = 400
# Name: torchvision's class, the number of classes, and what its download leaves in the root folder.
TORCHVISION = {
    "cifar10": ("CIFAR10", 10, "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", 100, "cifar-100-python"),
    "svhn": ("SVHN", 10, "test_32x32.mat"),
    "mnist": ("MNIST", 10, "MNIST"),
    "fashion-mnist": ("FashionMNIST", 10, "FashionMNIST"),
}
NAMES = ("digits", *TORCHVISION)


def load_data(source: str | Path, split: Split = "test", n: int | None = None, image_size: int | None = None) -> Data:
    """The first `n` examples of a named data set, or of a file or folder. A source without splits is read whole."""
    if image_size is not None and not 0 < image_size <= MAX_SIDE:
        raise InputError(f"the image size must be from 1 to {MAX_SIDE}, not {image_size}")
    if n is not None and n < 1:
        raise InputError(f"n must be 1 or more, not {n}")
    name, path = str(source).lower().replace("cifar-", "cifar"), Path(source).expanduser()
    with blamed_on(f"cannot read the data {source}"):
        if name in NAMES and not isinstance(source, Path):
            data = (
                _digits(split)
                if name == "digits"
                else _torchvision(name, cache_folder() / "data", split, download=True)
            )
            source = name
        elif path.is_dir():
            data = _folder(path, split, n, image_size)
        elif path.exists():
            data = _file(path, split, n, image_size)
        else:
            raise InputError(f"no such data: {source} is neither a file, a folder nor one of {', '.join(NAMES)}")
    if image_size and not data.image_size:
        raise InputError(f"--image-size resizes picture files, but {source} holds arrays")
    return replace(data, source=str(source), classes=data.classes or _evident_classes(data)).head(n)


def data_of(record: Record, source: str | Path | Data | None = None) -> Data:
    """The very examples that a record was measured on, from where it found them or from another source."""
    info = record.data
    data = source if isinstance(source, Data) else load_data(source or info.source, "test", record.n, info.image_size)
    data = data.head(record.n)
    if data.sha256 != info.sha256:
        raise InputError(
            f"the first {record.n} examples of {data.source} are not those that were measured, from {info.source}"
        )
    return replace(data, classes=record.model.classes)


def _evident_classes(data: Data) -> int | None:
    """The number of classes, if so many examples of each leave no doubt."""
    if data.labels.max() > len(data):
        return None
    counts = data.labels.bincount()
    return len(counts) if len(counts) > 1 and counts.min() >= 20 else None


def _digits(split: Split) -> Data:
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))  # a stream that NumPy keeps fixed
    rows = order[:DIGITS_TEST_SIZE] if split == "test" else order[DIGITS_TEST_SIZE:]
    return from_arrays(digits.images[rows].astype(np.float32) / 16, digits.target[rows], classes=10)


def _torchvision(name: str, root: Path, split: Split, download: bool) -> Data:
    from torchvision import datasets

    kind, classes, _ = TORCHVISION[name]
    which = {"split": split} if name == "svhn" else {"train": split == "train"}
    with blamed_on(f"cannot get {name} in {root}" + ("; to use a local copy, give its path" if download else "")):
        dataset = getattr(datasets, kind)(root, download=download, **which)
    return from_arrays(dataset.data, dataset.labels if name == "svhn" else dataset.targets, classes=classes)


def _folder(path: Path, split: Split, n: int | None, image_size: int | None) -> Data:
    downloads = {name: path for name, (*_, left) in TORCHVISION.items() if (path / left).exists()}
    downloads |= {
        name: path.resolve().parent for name, (*_, left) in TORCHVISION.items() if path.resolve().name == left
    }
    if len(downloads) > 1:
        raise InputError(f"{path} holds several data sets ({', '.join(downloads)}); give the folder of one")
    for name, root in downloads.items():
        return _torchvision(name, root, split, download=False)
    for word in SPLIT_NAMES[split]:
        if (path / word).is_dir():
            return _folder(path / word, split, n, image_size)
        if files := sorted(path.glob(f"{word}-images*idx3*")):
            return _file(files[0], split, n, image_size)
        if files := sorted([*path.glob(f"{word}*.parquet"), *path.glob(f"*/{word}*.parquet")]):
            return read_parquet(files, image_size, n)
    if any((path / word).is_dir() for words in SPLIT_NAMES.values() for word in words):
        raise InputError(f"{path} has no {split} split")
    return read_class_folders(path, image_size, n)


def _file(path: Path, split: Split, n: int | None, image_size: int | None) -> Data:
    head = check_file(path)
    if head.startswith(b"PAR1"):
        return read_parquet([path], image_size, n)
    if "idx3" in path.name:
        labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
        return from_arrays(_idx(path), _idx(labels))
    stored = read_arrays(path)
    if isinstance(stored, Mapping):
        return from_arrays(*(stored[find_key(stored, keys, split)] for keys in (IMAGE_KEYS, LABEL_KEYS)))
    if not isinstance(stored, tuple | list) or len(stored) != 2:
        raise InputError(f"{path} must hold both images and labels: under the keys x and y, or as a pair")
    return from_arrays(*stored)


def read_arrays(path: Path) -> Any:
    """What a NumPy, safetensors or torch file holds, whatever its name."""
    head = check_file(path)
    with blamed_on(f"cannot read {path}"):
        if head.startswith(b"\x93NUMPY"):
            return np.load(path, mmap_mode="r")
        if head.startswith(b"PK") and all(name.endswith(".npy") for name in zipfile.ZipFile(path).namelist()):
            return MappedArchive(path)
    return load_torch_file(path)


def _idx(path: Path) -> np.ndarray:
    with (gzip.open if check_file(path).startswith(b"\x1f\x8b") else open)(path, "rb") as file:
        zero, kind, dimensions = struct.unpack(">HBB", file.read(4))
        if (zero, kind) != (0, 8):
            raise InputError(f"{path} is not an IDX file of bytes")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        check_size(*(*shape, 1, 1)[:3])
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
