"""The float model inside an int8 one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.engine import Forward
from harness.views.watching import Call, watched

HIGHEST_LEVEL = 255


def _convolve(inputs: Tensor, packed: Any) -> Tensor:
    weight, bias = packed.unpack()
    geometry = packed.stride(), packed.padding(), packed.dilation(), packed.groups()
    return F.conv2d(inputs, weight.dequantize(), bias, *geometry)


def _linear(inputs: Tensor, packed: Any) -> Tensor:
    weight, bias = torch.ops.quantized.linear_unpack(packed)
    return F.linear(inputs, weight.dequantize(), bias)


def _normalize(inputs: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return F.batch_norm(inputs, mean, variance, weight, bias, eps=eps)


IN_FLOAT: dict[str, Callable[..., Tensor]] = {
    "conv2d": _convolve,
    "linear": _linear,
    "batch_norm2d": _normalize,
    "add": torch.add,
    "mul": torch.mul,
    "cat": torch.cat,
    "hardswish": F.hardswish,
}


def _in_range(values: Tensor, scale: Any, zero: Any) -> Tensor:
    return values.clamp(-float(zero) * float(scale), (HIGHEST_LEVEL - float(zero)) * float(scale))


def dequantized(forward: Forward) -> Forward:
    """Each quantized operation runs in float32, within its range but without rounding."""

    def handler(call: Call) -> Any:
        if call.name == "quantize_per_tensor":
            return _in_range(*call.args[:3])
        operation = IN_FLOAT.get(call.name.removesuffix("_dynamic").removesuffix("_relu"))
        if not operation or not str(call.function).startswith("quantized."):
            return call.input if call.name == "dequantize" and not call.input.is_quantized else call()
        args = [*call.args, *call.kwargs.values()]
        # A static operation's last two arguments are its output's scale and zero point.
        outputs = operation(*args[:2]) if "dynamic" in call.name else _in_range(operation(*args[:-2]), *args[-2:])
        return outputs.relu() if "relu" in call.name else outputs

    return watched(forward, handler)
