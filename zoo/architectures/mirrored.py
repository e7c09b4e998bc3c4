"""Averaging over an image and its mirror image, as airbench does at test time (Jordan, 2024)."""

from collections import OrderedDict

import torch
from torch import Tensor, nn


class Mirrored(nn.Sequential):
    """z(x) = (net(x) + net(mirror x)) / 2. It is one model, and attacks see both halves."""

    description = "averaged over the image and its mirror image"

    @classmethod
    def of(cls, net: nn.Module) -> "Mirrored":
        """The weights keep their names."""
        return cls(OrderedDict(net.named_children()))

    def forward(self, images: Tensor) -> Tensor:
        both: Tensor = super().forward(torch.cat([images, images.flip(3)]))  # type: ignore[no-untyped-call]
        return both.reshape(2, -1, both.shape[1]).mean(0)
