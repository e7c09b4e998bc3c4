"""Stand-ins for layers whose input gradient torch computes slowly on a CPU. Their weights get no gradient."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.layers import has_hooks

MAX_THIN_CHANNELS = 16
MAX_PLANAR_CHANNELS = 4  # images keep their planar layout, in which per-channel arithmetic is fast


class _OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: "FrozenNorm | ThinConv") -> Tensor:
        ctx.layer, ctx.shape, ctx.dtype = layer, inputs.shape, inputs.dtype
        outputs: Tensor = layer.layer(inputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.input_gradient(gradient, ctx.shape, ctx.dtype), None


class _Frozen(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _OwnBackward.apply(inputs, self) if inputs.requires_grad else self.layer(inputs)
        return outputs


class FrozenNorm(_Frozen):
    """In eval mode BatchNorm's input gradient is one multiplication, but torch still sums over the batch."""

    layer: nn.BatchNorm2d

    def input_gradient(self, gradient: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        assert self.layer.running_var is not None
        scale = (self.layer.weight if self.layer.affine else 1) * (self.layer.running_var + self.layer.eps).rsqrt()
        return gradient * scale.view(-1, 1, 1).to(gradient.dtype)


class ThinConv(_Frozen):
    """A strided convolution from few channels, whose transpose leaves most vector lanes idle.

    The same gradient is an unstrided convolution to stride^2 times the channels, interleaved afterwards.
    """

    layer: nn.Conv2d

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        square = all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding))
        plain = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
        return square and plain and layer.stride[0] > 1 and layer.in_channels <= MAX_THIN_CHANNELS

    def input_gradient(self, gradient: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        count, channels, height, width = shape
        stride, padding, size = self.layer.stride[0], int(self.layer.padding[0]), self.layer.kernel_size[0]
        weight = F.pixel_unshuffle(F.pad(self.layer.weight, (0, -size % stride) * 2), stride)
        # Output channels in the order (row phase, column phase, channel), so that whole runs of them move together.
        weight = weight.flip(2, 3).unflatten(1, (channels, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
        weight = weight.to(gradient.dtype, memory_format=torch.channels_last)
        phases = F.conv2d(gradient, weight, padding=weight.shape[2] - 1)
        rows, columns = phases.shape[2] * stride, phases.shape[3] * stride
        if channels > MAX_PLANAR_CHANNELS:
            interleaved = phases.permute(0, 2, 3, 1).unflatten(3, (stride, -1)).transpose(2, 3)
            padded: Tensor = interleaved.reshape(count, rows, columns, channels).permute(0, 3, 1, 2).to(dtype)
        else:
            padded = torch.empty(count, channels, rows, columns, dtype=dtype)
            for phase, values in enumerate(phases.split(channels, 1)):
                padded[:, :, phase // stride :: stride, phase % stride :: stride] = values
        if rows < padding + height or columns < padding + width:  # the last pixels reach no output
            padded = F.pad(padded, (0, stride, 0, stride))
        return padded[:, :, padding : padding + height, padding : padding + width]


def speed_up_gradients(net: nn.Module) -> None:
    for name, layer in list(net.named_modules()):
        if has_hooks(layer):
            continue
        if type(layer) is nn.BatchNorm2d and layer.running_var is not None and not layer.training:
            net.set_submodule(name, FrozenNorm(layer))
        elif type(layer) is nn.Conv2d and ThinConv.suits(layer):
            net.set_submodule(name, ThinConv(layer))
