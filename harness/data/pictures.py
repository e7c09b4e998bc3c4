"""Encoded pictures: a folder per class, or a Hugging Face parquet file."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from harness.data.arrays import IMAGE_KEYS, LABEL_KEYS, Data, check_size, find_key, from_batches, size_before_crop
from harness.errors import InputError, blamed_on

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
BATCH_BYTES = 2**23

# The name for messages, the file or its bytes, and the label.
Picture = tuple[str, Path | io.BytesIO, int]


def _decode(source: Path | io.BytesIO, size: int | None) -> np.ndarray:
    with Image.open(source) as opened:
        check_size(1, opened.height, opened.width)
        if opened.mode.startswith(("I", "F")):
            raise ValueError(f"mode {opened.mode} has more than 8 bits a pixel; save the images as float arrays")
        picture = opened.convert("L" if opened.mode in ("1", "L", "LA") else "RGB")
    if size:
        from torchvision.transforms.functional import center_crop, resize

        picture = center_crop(resize(picture, size_before_crop(size)), size)
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)


def _batches(pictures: Iterable[Picture], size: int | None, grey: bool) -> Iterator[tuple[np.ndarray, list[int]]]:
    images: list[np.ndarray] = []
    labels: list[int] = []
    shape = None
    for name, source, label in pictures:
        with blamed_on(f"cannot read the image {name}"):
            image = _decode(source, size)
        image = image if grey else np.broadcast_to(image, (3, *image.shape[1:]))
        shape = shape or image.shape
        if image.shape != shape:
            raise InputError(
                f"{name} is {image.shape[2]}x{image.shape[1]}, but earlier images are {shape[2]}x{shape[1]}; "
                "resize and crop them all with --image-size"
            )
        images.append(image)
        labels.append(label)
        if len(images) * image.size >= BATCH_BYTES:
            yield np.stack(images), labels
            images, labels = [], []
    if images:
        yield np.stack(images), labels


def _from_pictures(pictures: Callable[[], Iterable[Picture]], size: int | None, classes: int | None) -> Data:
    def is_grey(picture: Picture) -> bool:
        with blamed_on(f"cannot read the image {picture[0]}"), Image.open(picture[1]) as opened:
            return opened.mode in ("1", "L", "LA")

    # Colour sets such as ImageNet hold a few grey pictures.
    grey = all(map(is_grey, pictures()))
    return from_batches(_batches(pictures(), size, grey), classes=classes, image_size=size)


def read_class_folders(root: Path, size: int | None, n: int | None) -> Data:
    """Classes are numbered in the order of their names, or by their names if these are 0, 1, 2, ...

    Images are taken from each class in turn, so that the first n are a balanced sample.
    """
    folders = sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith((".", "__")))
    numbered = sorted(folder.name for folder in folders) == sorted(map(str, range(len(folders))))
    files = [
        (turn, int(folder.name) if numbered else place, path)
        for place, folder in enumerate(folders)
        for turn, path in enumerate(sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in SUFFIXES))
    ]
    if len(folders) < 2 or not files:
        raise InputError(
            f"{root} holds no data set: expected a folder per class, parquet or IDX files, or a torchvision download"
        )
    check_size(len(files), 1, 1)
    chosen = [(str(path), path, label) for _, label, path in sorted(files)[:n]]
    return _from_pictures(lambda: chosen, size, len(folders))


def read_parquet(paths: list[Path], size: int | None, n: int | None) -> Data:
    from pyarrow import parquet

    schema = parquet.read_schema(paths[0])
    image_key, label_key = find_key(schema.names, IMAGE_KEYS), find_key(schema.names, LABEL_KEYS)
    check_size(sum(parquet.read_metadata(path).num_rows for path in paths), 1, 1)
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})

    def pictures() -> Iterator[Picture]:
        for path in paths:
            batches = parquet.ParquetFile(path).iter_batches(1024, columns=[image_key, label_key])
            for row, cells in enumerate(cells for batch in batches for cells in batch.to_pylist()):
                image = cells[image_key]
                yield (
                    f"in row {row} of {path}",
                    io.BytesIO(image["bytes"] if isinstance(image, dict) else image),
                    cells[label_key],
                )

    return _from_pictures(
        lambda: islice(pictures(), n), size, len(features.get(label_key, {}).get("names", [])) or None
    )
