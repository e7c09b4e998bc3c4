"""Layers that bring [0, 1] NCHW images into the form that a network takes. The attack sees through them."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from harness.misfit import channels_last
from harness.resizing import Resizing


class Resize(nn.Module):
    """As two matrix products, which every device can differentiate, and always to the same result."""

    rows: Tensor
    columns: Tensor

    def __init__(self, resizing: Resizing, height: int, width: int) -> None:
        super().__init__()
        self.description = str(resizing)
        scaled = resizing.scaled_size(height, width)
        axes = zip((height, width), scaled, resizing.corner(*scaled), resizing.size, strict=True)
        rows, columns = (_matrix(resizing.interpolation, *axis) for axis in axes)
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("columns", columns.T.contiguous(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (self.rows @ (images @ self.columns).clamp(0, 1)).clamp(0, 1)  # clamped twice, as in Pillow


def _matrix(interpolation: str, length: int, scaled: int, start: int, kept: int) -> Tensor:
    """Pillow's own weights for one axis, from resizing an identity matrix."""
    identity = Image.fromarray(np.eye(length, dtype=np.float32))
    weights = identity.resize((length, scaled), Image.Resampling[interpolation.upper()])
    return torch.tensor(np.asarray(weights.crop((0, start, length, start + kept))))


class RepeatGrey(nn.Module):
    description = "grey repeated as red, green and blue"

    def forward(self, images: Tensor) -> Tensor:
        return images.repeat(1, 3, 1, 1)


class ReverseChannels(nn.Module):
    description = "channels reversed to BGR"

    def forward(self, images: Tensor) -> Tensor:
        return images.flip(1)


class ChannelsLast(nn.Module):
    description = "channels moved last"

    def forward(self, images: Tensor) -> Tensor:
        return channels_last(images)
