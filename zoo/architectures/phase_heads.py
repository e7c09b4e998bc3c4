"""The output layer of phase-shifted AT."""

import math

import torch
from torch import Tensor, nn


class PhaseHeads(nn.Module):
    """T(x) = Re sum_h H_h(x) exp(2 pi i w_h x.v), with w_0 = 0.

    The backbone gives H_0, then the real parts, then the imaginary parts.
    """

    direction: Tensor
    frequencies: Tensor

    def __init__(self, backbone: nn.Module, pixels: int, heads: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.register_buffer("direction", torch.zeros(pixels))
        self.register_buffer("frequencies", torch.zeros(heads - 1))

    def position(self, images: Tensor) -> Tensor:
        return (images.flatten(1).sub(0.5) * self.direction).sum(1, keepdim=True)

    def combine(self, outputs: Tensor, position: Tensor) -> Tensor:
        angles = 2 * math.pi * position * self.frequencies
        factors = torch.cat([torch.ones_like(position), angles.cos(), -angles.sin()], 1)
        return (outputs.reshape(*factors.shape, -1) * factors[:, :, None]).sum(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.combine(self.backbone(images), self.position(images))
