"""The images on which attacks are compared."""

import gzip
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from harness.data import load_data

SHARED = Path(__file__).resolve().parents[2] / "shared"
TEST_IMAGES = SHARED / "data/cifar10-test-1000.npz"
TRAIN_IMAGES = SHARED / "data/cifar10-jpeg-train.parquet"
FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def _cifar10(split: str) -> tuple[Tensor, Tensor]:
    data = load_data(TEST_IMAGES if split == "test" else TRAIN_IMAGES, split)
    return data.pixels, data.labels


def _mnist(split: str) -> tuple[Tensor, Tensor]:
    with np.load(SHARED / "data/mnist.npz") as arrays:
        return torch.tensor(arrays[f"x_{split}"]).view(-1, 1, 28, 28), torch.tensor(arrays[f"y_{split}"])


def _fashion(split: str) -> tuple[Tensor, Tensor]:
    def read(kind: str, header: int) -> Tensor:
        packed = (FASHION / f"{'t10k' if split == 'test' else split}-{kind}-ubyte.gz").read_bytes()
        return torch.frombuffer(bytearray(gzip.decompress(packed)), dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8)


def _digits(split: str) -> tuple[Tensor, Tensor]:
    """scikit-learn's digits, redrawn with MNIST's size and contrast. They need no file."""
    data = load_data("digits", split)
    strokes = 4 * (F.interpolate(data.pixels, 20, mode="bicubic") - 0.4)
    return (255 * F.pad(strokes, [4] * 4).clamp(0, 1)).round().to(torch.uint8), data.labels


@cache
def _whole(name: str, split: str) -> tuple[Tensor, Tensor]:
    return {"cifar10": _cifar10, "mnist": _mnist, "fashion": _fashion, "digits": _digits}[name](split)


def examples(name: str, split: str = "test", n: int | None = None) -> tuple[Tensor, Tensor]:
    pixels, labels = _whole(name, split)
    return pixels[:n].contiguous() / 255, labels[:n].long()
