"""Standardizing images inside a network, as a recipe's authors do outside theirs."""

from collections import OrderedDict
from typing import Literal

import torch
from torch import Tensor, nn

from harness.data import Data
from harness.layers import Normalize

GREY_LEVEL = 1 / 255
SAMPLE = 5000


class StandardizeImage(nn.Module):
    """Each image to mean 0 and variance 1, as in Madry et al. A flat image is not divided by zero."""

    def forward(self, images: Tensor) -> Tensor:
        centered = images - images.mean((1, 2, 3), keepdim=True)
        floor = GREY_LEVEL**2 / images.shape[1:].numel()
        return centered * centered.square().mean((1, 2, 3), keepdim=True).clamp_min(floor).rsqrt()


def _by_channel(channels: int, data: Data | None) -> Normalize:
    layer = Normalize([0] * channels, [1] * channels)
    if data is not None:
        images = data.images(torch.arange(min(len(data), SAMPLE)))
        std, mean = torch.std_mean(images, (0, 2, 3))
        layer = Normalize(mean.tolist(), std.clamp_min(GREY_LEVEL).tolist())
    # Stored with the weights, which then cannot be loaded into a network that would leave them out.
    for name, statistic in list(layer.named_buffers()):
        layer.register_buffer(name, statistic)
    return layer


def normalizing(
    network: nn.Module, kind: Literal["channels", "image"], channels: int, data: Data | None = None
) -> nn.Module:
    """The sequential network behind this normalization, in place of its own. Its weights keep their names."""
    layers = [(name, layer) for name, layer in network.named_children() if not isinstance(layer, Normalize)]
    first = _by_channel(channels, data) if kind == "channels" else StandardizeImage()
    return nn.Sequential(OrderedDict([("normalize", first), *layers]))
