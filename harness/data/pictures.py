"""From encoded pictures to pixels."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from harness.data.arrays import check_size, spooled
from harness.errors import InputError, blamed_on
from harness.resizing import Resizing

# HEIC and JPEG XL need a plugin of Pillow's. They are listed so that they are refused rather than left out.
SUFFIXES = {
    ".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg",
    ".jxl", ".pbm", ".pgm", ".pjpeg", ".png", ".pnm", ".ppm", ".qoi", ".tga", ".tif", ".tiff", ".webp",
}  # fmt: skip
GREY_MODES = ("1", "L", "LA")
BATCH_BYTES = 2**23

# The name for messages, and the file or its bytes.
Picture = tuple[str, Path | bytes]


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    name, source = picture
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    with blamed_on(f"cannot read the image {name}"), Image.open(file) as opened:
        yield opened


def resized(image: Image.Image, resizing: Resizing) -> Image.Image:
    height, width = resizing.scaled_size(image.height, image.width)
    top, left = resizing.corner(height, width)
    scaled = image.resize((width, height), Image.Resampling[resizing.interpolation.upper()])
    return scaled.crop((left, top, left + resizing.size[1], top + resizing.size[0]))


def _decode(picture: Picture, resizing: Resizing | None) -> np.ndarray:
    with _opened(picture) as opened:
        if not resizing:
            check_size(1, opened.height, opened.width)
        if opened.mode.startswith(("I", "F")):
            raise ValueError(f"mode {opened.mode} has more than 8 bits a pixel; save the images as float arrays")
        image = opened.convert("L" if opened.mode in GREY_MODES else "RGB")
        return np.atleast_3d(np.asarray(resized(image, resizing) if resizing else image)).transpose(2, 0, 1)


def _batches(pictures: Iterable[Picture], resizing: Resizing | None, grey: bool) -> Iterator[Tensor]:
    images: list[np.ndarray] = []
    shape = None
    for picture in pictures:
        image = _decode(picture, resizing)
        image = image if grey else np.broadcast_to(image, (3, *image.shape[1:]))
        shape = shape or image.shape
        if image.shape != shape:
            raise InputError(
                f"{picture[0]} is {image.shape[2]}x{image.shape[1]}, but earlier images are {shape[2]}x{shape[1]}; "
                "resize and crop them all with --image-size"
            )
        images.append(image)
        if len(images) * image.size >= BATCH_BYTES:
            yield torch.from_numpy(np.stack(images))
            images = []
    if images:
        yield torch.from_numpy(np.stack(images))


def decode_all(pictures: Callable[[], Iterable[Picture]], resizing: Resizing | None) -> Tensor:
    def is_grey(picture: Picture) -> bool:
        with _opened(picture) as opened:
            return opened.mode in GREY_MODES

    # Colour sets such as ImageNet hold a few grey pictures.
    return spooled(_batches(pictures(), resizing, all(map(is_grey, pictures()))))


def all_smaller(pictures: Iterable[Picture], size: tuple[int, int]) -> bool:
    """Whether they share one size, and it is below the given one."""
    sizes = set()
    for picture in pictures:
        with _opened(picture) as opened:
            sizes.add(opened.size)
            if len(sizes) > 1 or opened.height >= size[0] or opened.width >= size[1]:
                return False
    return True
