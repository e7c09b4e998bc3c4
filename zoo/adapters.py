"""Layers that bring [0, 1] NCHW images into the form that a network takes. The attack sees through them."""

from torch import Tensor, nn
from torch.nn import functional as F

from harness.misfit import channels_last
from harness.resizing import Resizing


class Resize(nn.Module):
    def __init__(self, resizing: Resizing) -> None:
        super().__init__()
        self.resizing = resizing
        self.description = str(resizing)

    def forward(self, images: Tensor) -> Tensor:
        resizing = self.resizing
        height, width = resizing.scaled_size(*images.shape[2:])
        if resizing.interpolation == "nearest":
            scaled = F.interpolate(images, (height, width), mode="nearest-exact")
        else:
            mode = "bicubic" if resizing.interpolation in ("bicubic", "lanczos") else "bilinear"
            # Antialiased and clamped, as Pillow's result is.
            scaled = F.interpolate(images, (height, width), mode=mode, antialias=True).clamp(0, 1)
        top, left = resizing.corner(height, width)
        return F.pad(scaled, (-left, left + resizing.size[1] - width, -top, top + resizing.size[0] - height))


class ReverseChannels(nn.Module):
    description = "channels reversed to BGR"

    def forward(self, images: Tensor) -> Tensor:
        return images.flip(1)


class ChannelsLast(nn.Module):
    description = "channels moved last"

    def forward(self, images: Tensor) -> Tensor:
        return channels_last(images)
