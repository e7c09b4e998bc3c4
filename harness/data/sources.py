"""From a name, a path or a record to data."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from harness.data.arrays import MAX_SIDE, Data
from harness.data.layouts import list_path
from harness.data.listing import Listing
from harness.data.named import NAMES, load_named
from harness.data.naming import Split
from harness.errors import InputError, blamed_on
from harness.record import Record
from harness.resizing import Resizing


def load_data(
    source: str | Path,
    split: Split = "test",
    n: int | None = None,
    image_size: int | None = None,
    resizing: Resizing | None = None,
    keep_smaller: bool = False,
) -> Data:
    """`n` examples of a named data set, or of a file or folder. A source without splits is read whole.

    Pictures go through `resizing`, or through its steps at `image_size`. With `keep_smaller`, pictures that share
    one size below that of `resizing` are left as they are.
    """
    if image_size is not None and not 0 < image_size <= MAX_SIDE:
        raise InputError(f"the image size must be from 1 to {MAX_SIDE}, not {image_size}")
    if n is not None and n < 1:
        raise InputError(f"n must be 1 or more, not {n}")
    with blamed_on(f"cannot read the data {source}"):
        listing = _list(source, split)
        rows = listing.sample(n)
        if image_size and not listing.pictures:
            raise InputError(f"--image-size resizes picture files, but {source} holds arrays")
        if image_size:
            resizing = resizing.to(image_size) if resizing else Resizing.usual(image_size)
        elif resizing and keep_smaller and listing.holds_smaller(rows, resizing.size):
            resizing = None
        data = listing.read(rows, resizing)
    return data if split == "test" else replace(data, split=None)


def _list(source: str | Path, split: Split) -> Listing:
    name, path = str(source).lower().replace("cifar-", "cifar"), Path(source).expanduser()
    if name in NAMES and not isinstance(source, Path):
        return Listing(replace(load_named(name, split), source=name))
    if not path.exists():
        raise InputError(f"no such data: {source} is neither a file, a folder nor one of {', '.join(NAMES)}")
    listing = list_path(path, split)
    return replace(listing, data=replace(listing.data, source=str(source)))


def data_of(record: Record, source: str | Path | Data | None = None) -> Data:
    """The very examples that a record was measured on, from where it found them or from another source."""
    info, labels = record.data, torch.tensor(record.labels)
    source = info.source if source is None else source
    name = source.source if isinstance(source, Data) else source
    with blamed_on(f"cannot read the data {name}"):
        for found in _candidates(record, source):
            found = found.in_colour() if info.resizing and info.shape[0] == 3 else found
            # The measured model may have numbered the same classes in another order.
            pairs = torch.stack([found.labels, labels]).unique(dim=1)
            data = replace(found, labels=labels, classes=record.model.classes, names=tuple(info.class_names or ()))
            if all(len(row.unique()) == len(row) for row in pairs) and data.sha256 == info.sha256:
                return data
    raise InputError(f"the first {record.n} examples of {name} are not those that were measured, from {info.source}")


def _candidates(record: Record, source: str | Path | Data) -> Iterator[Data]:
    """The sample that `n` gives, and then the plain first rows, or training rows, which a record may also be of."""
    n, size = record.n, record.data.image_size
    resizing = record.data.resizing or (Resizing.usual(size) if size else None)
    listing = Listing(source) if isinstance(source, Data) else _list(source, "test")
    if n <= len(listing.data):
        yield listing.read(rows := listing.sample(n), resizing)
        if not isinstance(rows, slice):
            yield listing.read(slice(n), resizing)
    if not isinstance(source, Data) and Path(source).expanduser().is_file():
        with suppress(InputError):
            if (training := _list(source, "train")).data.split == "train" and n <= len(training.data):
                yield training.read(slice(n), resizing)
