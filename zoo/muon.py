"""Muon (Jordan et al., 2024) for convolution filters, which BatchNorm makes free of scale."""

from typing import Any

import torch
from torch import Tensor, nn

from harness.hardware import fast_dtype
from zoo.polar import STEEP, polar

MOMENTUM = 0.8
STEPS = 3


class Muon(torch.optim.Optimizer):
    """Filters are held at unit norm and move by orthogonal steps, so the rate is the angle of a step."""

    def __init__(self, filters: list[nn.Parameter], lr: float | Tensor) -> None:
        super().__init__(filters, {"lr": lr})
        self.dtype = torch.bfloat16 if fast_dtype(filters[0].device) == torch.bfloat16 else filters[0].dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights = [weight for weight in group["params"] if weight.grad is not None]
        gradients = [weight.grad for weight in weights]
        for weight in weights:
            if weight not in self.state:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
        velocities = [self.state[weight]["velocity"] for weight in weights]
        torch._foreach_lerp_(velocities, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, velocities, MOMENTUM)
        for weight, gradient, norm in zip(weights, gradients, torch._foreach_norm(weights), strict=True):
            rows = weight.permute(0, 2, 3, 1)
            direction = polar(gradient.permute(0, 2, 3, 1).flatten(1).to(self.dtype), STEPS, STEEP)
            rows.mul_(len(weight) ** 0.5 / norm).sub_(direction.reshape(rows.shape).to(rows.dtype) * group["lr"])
