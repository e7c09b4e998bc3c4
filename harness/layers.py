"""Preprocessing inside a model, so that eps stays in pixel units, and the test for hooks on a layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from harness.errors import InputError


def has_hooks(layer: nn.Module | None) -> bool:
    """If so, it may compute anything, whatever its type."""
    return layer is not None and bool(layer._forward_hooks or layer._forward_pre_hooks)


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        if not all(0 < value <= 1 for value in std) or not all(0 <= value <= 1 for value in mean):
            raise InputError(
                f"mean {list(mean)} and std {list(std)} must be for pixels in [0, 1], with std above 0; "
                "divide figures for 0..255 by 255"
            )
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1), persistent=False)

    @property
    def description(self) -> str:
        mean, std = (", ".join(f"{value:g}" for value in values.flatten().tolist()) for values in (self.mean, self.std))
        return f"normalized by mean {mean} and std {std}"

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std
