"""Interval bound propagation: margins that no point of an Linf ball can undercut."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.ball import LinfBall
from harness.errors import InputError
from harness.layers import Normalize, has_hooks
from harness.subject import two_sided

MONOTONE = (nn.ReLU, nn.Sigmoid, nn.Tanh, nn.Softplus, nn.MaxPool2d)
# Linear maps with no negative coefficient, which act on the centre and the radius alike.
NON_NEGATIVE = (nn.Flatten, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.PixelUnshuffle, nn.Identity)
# The identity, in eval mode.
DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout, nn.FeatureAlphaDropout)

Statistics = Mapping[nn.Module, tuple[Tensor, Tensor]]


def layers_of(model: nn.Module) -> Iterator[nn.Module]:
    if has_hooks(model):
        raise InputError("cannot certify a model that has hooks, which bounds cannot see into")
    if type(model).forward is nn.Sequential.forward:
        for child in model._modules.values():
            yield from layers_of(child or nn.Identity())
    elif type(model) not in DROPOUT or model.training:
        yield model


def norm_as_affine(
    layer: nn.BatchNorm1d | nn.BatchNorm2d, mean: Tensor, variance: Tensor, ndim: int
) -> tuple[Tensor, Tensor]:
    """BatchNorm with fixed statistics, as a scale and a shift for inputs of `ndim` axes."""
    shape = (-1, *[1] * (ndim - 2))
    scale = layer.weight * (variance + layer.eps).rsqrt()
    return scale.view(shape), (layer.bias - mean * scale).view(shape)


def _through(layer: nn.Module, center: Tensor, radius: Tensor, statistics: Statistics) -> tuple[Tensor, Tensor]:
    # By exact type: a subclass may compute anything.
    kind = type(layer)
    if kind in MONOTONE:
        low, high = layer(center - radius), layer(center + radius)
        return (high + low) / 2, (high - low) / 2
    if kind in NON_NEGATIVE:
        return layer(center), layer(radius)
    if type(layer) is nn.Linear:
        return layer(center), F.linear(radius, layer.weight.abs())
    if type(layer) is nn.Conv2d:
        return layer(center), layer._conv_forward(radius, layer.weight.abs(), None)
    if type(layer) is Normalize:
        return layer(center), radius / layer.std.abs()
    if type(layer) is nn.BatchNorm1d or type(layer) is nn.BatchNorm2d:
        mean, variance = statistics.get(layer, (layer.running_mean, layer.running_var))
        if mean is not None and variance is not None and layer.affine:
            scale, shift = norm_as_affine(layer, mean, variance, center.ndim)
            return center * scale + shift, radius * scale.abs()
    raise InputError(f"cannot certify a model with a {kind.__name__}: it must be an nn.Sequential of known layers")


def margin_bounds(
    model: nn.Module,
    ball: LinfBall,
    labels: Tensor,
    statistics: Statistics | None = None,
    at_relu: Callable[[Tensor, Tensor], None] = lambda center, radius: None,
) -> Tensor:
    """Lower bounds on z_label - z_k for every class k; 0 at the label.

    BatchNorm uses its running statistics, unless `statistics` has a mean and a variance for it.
    """
    *hidden, last = [layer for layer in layers_of(model) if type(layer) is not nn.Identity] or [model]
    if type(last) is not nn.Linear:
        raise InputError(
            f"cannot certify a {type(last).__name__}: the model must be an nn.Sequential that ends in nn.Linear"
        )
    center, radius = (ball.high + ball.low) / 2, (ball.high - ball.low) / 2
    for layer in hidden:
        if isinstance(layer, nn.ReLU):
            at_relu(center, radius)
        center, radius = _through(layer, center, radius, statistics or {})
    logits, weight = two_sided(last(center)), two_sided(last.weight.T).T
    # Folding the differences into the last layer is tighter than subtracting two bounds.
    spread = torch.einsum("bkf,bf->bk", (weight[labels, None] - weight).abs(), radius)
    return logits.gather(1, labels[:, None]) - logits - spread
