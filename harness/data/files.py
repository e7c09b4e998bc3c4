"""Images and labels as arrays: in NumPy, safetensors, torch, pickle and IDX files."""

import gzip
import math
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.data.archive import MappedArchive
from harness.data.arrays import Data, check_size, from_arrays
from harness.data.naming import (
    IMAGE_KEYS,
    LABEL_KEYS,
    SPLIT_WORDS,
    Split,
    Unlabelled,
    by_preference,
    find_key,
    key_with,
)
from harness.errors import InputError, blamed_on
from harness.torch_files import check_file, load_torch_file

CIFAR_SHAPE = (3, 32, 32)


def read_arrays(path: Path) -> Any:
    """What a NumPy, safetensors, torch or pickle file holds, whatever its name."""
    head = check_file(path)
    with blamed_on(f"cannot read {path}"):
        if head.startswith(b"\x93NUMPY"):
            return np.load(path, mmap_mode="r")
        if zipfile.is_zipfile(path) and all(name.endswith(".npy") for name in zipfile.ZipFile(path).namelist()):
            return MappedArchive(path)
    return load_torch_file(path)


def read_file(path: Path, split: Split) -> Data:
    if "idx3" in path.name:
        labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
        return from_arrays(_idx(path), _idx(labels))
    stored = read_arrays(path)
    # A dict of splits, each of which is a pair or a dict.
    if isinstance(stored, dict) and stored and all(isinstance(part, dict | tuple) for part in stored.values()):
        tiers = by_preference(map(str, stored), split)
        if tiers and len(tiers[0]) == 1:
            return replace(_examples(stored[tiers[0][0]], split, path), split=split)
    return _examples(stored, split, path)


def _examples(stored: Any, split: Split, path: Path) -> Data:
    if isinstance(stored, Mapping):
        return read_keys(stored, split, path)
    if not isinstance(stored, tuple | list) or len(stored) != 2:
        raise InputError(f"{path} must hold both images and labels: under the keys x and y, or as a pair")
    return _labelled(*stored)


def read_keys(stored: Mapping[Any, Any], split: Split, path: Path) -> Data:
    """Keys that name no split, beside those of one split, hold the other."""
    keys = {key.decode() if isinstance(key, bytes) else key: key for key in stored}
    named = {each: [word for word in words if key_with(keys, IMAGE_KEYS, word)] for each, words in SPLIT_WORDS.items()}
    has_splits = any(named.values())
    if not has_splits:
        find_key(keys, IMAGE_KEYS)
    for word in named[split] or [""]:
        image_key, label_key = key_with(keys, IMAGE_KEYS, word), key_with(keys, LABEL_KEYS, word)
        if image_key and label_key and not _all_unknown(labels := stored[keys[label_key]]):
            images = stored[keys[image_key]]
            if image_key == "data" and np.shape(images)[1:] == (math.prod(CIFAR_SHAPE),):
                images = images.reshape(-1, *CIFAR_SHAPE)  # as CIFAR's own batches are stored
            return _labelled(images, labels, split=split if has_splits else None)
    raise Unlabelled(
        f"{path} has no {split} split with labels: found the keys {', '.join(map(str, keys))}, "
        f"but expected images and labels such as x and y, or x_{split} and y_{split}"
    )


def _labelled(images: Any, labels: Any, split: Split | None = None) -> Data:
    if not (np.ndim(labels) == 1 and len(labels) and isinstance(labels[0], str)):
        return from_arrays(images, labels, split=split)
    names, numbers = np.unique(labels, return_inverse=True)
    return from_arrays(
        images, numbers, split=split, classes=len(names), names=tuple(names.tolist()), labels_by_name=True
    )


def _all_unknown(labels: Any) -> bool:
    return len(labels) > 0 and bool((np.asarray(labels) == -1).all())


def _idx(path: Path) -> np.ndarray:
    with (gzip.open if check_file(path).startswith(b"\x1f\x8b") else open)(path, "rb") as file:
        zero, kind, dimensions = struct.unpack(">HBB", file.read(4))
        if (zero, kind) != (0, 8):
            raise InputError(f"{path} is not an IDX file of bytes")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        check_size(*(*shape, 1, 1)[:3])
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
