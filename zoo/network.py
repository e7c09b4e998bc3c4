"""A model in training: mixed precision around it, and a frozen twin for attacks to run on."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_conv_bn_weights

from harness.bounds import Statistics, norm_as_affine
from harness.engine import Engine, Forward
from harness.errors import InputError
from harness.fixed_shapes import FixedShapes, compiled, graphed
from harness.frozen_layers import speed_up_gradients
from harness.hardware import fast_dtype
from harness.subject import in_eval_mode
from zoo.architectures.convnets import Shape
from zoo.recipe import Recipe

# Parameters times epochs. A smaller run ends before compilation has paid for itself.
COMPILE_WORK = 1e9


class Twin:
    """A frozen copy in the training precision, with BatchNorm folded where it can be.

    Attacks on it compute no weight gradients and cannot disturb the running statistics.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, batch_statistics: bool) -> None:
        self.model = copy.deepcopy(model).train(batch_statistics)
        self.folds: list[tuple[nn.Conv2d, nn.Conv2d, nn.BatchNorm2d]] = []
        for live, twin in zip(model.modules(), list(self.model.modules()), strict=True):
            if isinstance(live, nn.Sequential) and isinstance(twin, nn.Sequential) and not batch_statistics:
                for place, (conv, norm) in enumerate(pairwise(live)):
                    if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                        folded = fuse_conv_bn_eval(twin[place], twin[place + 1])  # type: ignore[type-var,arg-type]
                        twin[place], twin[place + 1] = folded, nn.Identity()
                        self.folds.append((folded, conv, norm))  # type: ignore[arg-type]
        self.model.requires_grad_(False).zero_grad()
        for layer in self.model.modules():
            if dtype and isinstance(layer, nn.Conv2d | nn.Linear):
                layer.to(dtype)
        folded_ids = {id(tensor) for conv, _, _ in self.folds for tensor in conv.parameters()}
        originals = model.state_dict(keep_vars=True)
        mirrored = {
            name: tensor
            for name, tensor in self.model.state_dict(keep_vars=True).items()
            if id(tensor) not in folded_ids
        }
        # By type, since one kernel copies a whole list of one type.
        self.copies: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for name, tensor in mirrored.items():
            targets, sources = self.copies.setdefault(tensor.dtype, ([], []))
            targets.append(tensor)
            sources.append(originals[name])
        if next(model.parameters()).is_cpu:
            speed_up_gradients(self.model)

    @torch.no_grad()
    def refresh(self) -> None:
        for targets, sources in self.copies.values():
            torch._foreach_copy_(targets, sources)
        for folded, conv, norm in self.folds:
            assert norm.running_mean is not None
            assert norm.running_var is not None
            assert folded.bias is not None
            weight, bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            folded.weight.copy_(weight)
            folded.bias.copy_(bias)


def _strides_past_its_input(model: nn.Module, shape: Shape) -> bool:
    """Whether a convolution's stride exceeds its input's width: a CPU's bfloat16 weight gradient is garbage there."""
    found: list[bool] = []
    hooks = [
        layer.register_forward_pre_hook(lambda conv, args: found.append(args[0].shape[-1] < conv.stride[-1]))
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    ]
    with in_eval_mode(model), torch.no_grad():
        model(torch.zeros(1, *shape))
    for hook in hooks:
        hook.remove()
    return any(found)


def _precision(model: nn.Module, recipe: Recipe, device: torch.device, shape: Shape) -> torch.dtype | None:
    # float16 would need loss scaling inside every defense, so older cards train in float32.
    if not recipe.mixed_precision or fast_dtype(device) != torch.bfloat16:
        return None
    return None if device.type == "cpu" and _strides_past_its_input(model, shape) else torch.bfloat16


class Network(nn.Module):
    """Calling it gives float32 logits, computed as fast as the device allows."""

    def __init__(self, model: nn.Module, recipe: Recipe, device: torch.device, shape: Shape) -> None:
        super().__init__()
        self.model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.dtype = _precision(self.model, recipe, device, shape)
        self.statistics, self.graphs = recipe.attack_statistics, recipe.compile and device.type == "cuda"
        self.compiles = self.graphs and sum(p.numel() for p in model.parameters()) * recipe.epochs >= COMPILE_WORK
        self.twins: dict[str, tuple[Twin, Forward]] = {}
        self.fast = torch.compile(self.eager, dynamic=False) if self.compiles else self.eager

    def through(self, part: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Run part of the model in the training precision."""
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=bool(self.dtype), cache_enabled=False):
            return part(inputs)

    def logits_through(self, part: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        outputs = self.through(part, inputs)
        return outputs.float() if self.dtype else outputs

    def eager(self, images: Tensor) -> Tensor:
        """Uncompiled, as second derivatives and hooks need."""
        return self.logits_through(self.model, images)

    def forward(self, images: Tensor) -> Tensor:
        return self.fast(images)

    def _twin(self, statistics: str) -> tuple[Twin, Forward]:
        if statistics not in self.twins:
            twin = Twin(self.model, self.dtype, statistics == "batch")
            self.twins[statistics] = twin, partial(self.logits_through, twin.model)
        self.twins[statistics][0].refresh()
        return self.twins[statistics]

    def frozen(self, batch_size: int | None = None, statistics: str | None = None, graphs: bool = True) -> Engine:
        """The present weights, for an attack. On CUDA, passes at `batch_size` are compiled and replayed as graphs."""
        statistics = statistics or self.statistics
        twin, forward = self._twin(statistics)
        if batch_size and not isinstance(forward, FixedShapes):
            for prepare, wanted in (compiled, self.compiles), (graphed, self.graphs and graphs):
                forward = FixedShapes(forward, prepare, [batch_size]) if wanted else forward
            self.twins[statistics] = twin, forward
        return Engine(forward)

    def split(self) -> tuple[nn.Module, nn.Module, Forward]:
        """The layers up to the first convolution, the rest, and a frozen copy of the former."""
        if not isinstance(self.model, nn.Sequential):
            raise InputError("this defense needs an architecture that is an nn.Sequential")
        end = 1 + next(place for place, layer in enumerate(self.model) if isinstance(layer, nn.Conv2d))
        twin, _ = self._twin("batch")
        stem = twin.model[:end]  # type: ignore[index]
        return self.model[:end], self.model[end:], partial(self.through, stem)


@contextmanager
def recording_statistics(model: nn.Module) -> Iterator[Statistics]:
    """Collect the mean and variance, differentiably, that each BatchNorm sees in a pass."""
    statistics: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def record(layer: nn.Module, args: tuple[Tensor]) -> None:
        inputs = args[0].to(torch.promote_types(args[0].dtype, torch.float32))
        axes = [0, *range(2, inputs.ndim)]
        mean = inputs.mean(axes)
        statistics[layer] = mean, (inputs.square().mean(axes) - mean.square()).relu()

    norms = (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d))
    hooks = [layer.register_forward_pre_hook(record) for layer in norms]
    try:
        yield statistics
    finally:
        for hook in hooks:
            hook.remove()


@contextmanager
def reusing_statistics(statistics: Statistics) -> Iterator[None]:
    """BatchNorm normalizes with recorded statistics, and updates nothing."""

    def normalize(layer: nn.BatchNorm1d | nn.BatchNorm2d, inputs: Tensor) -> Tensor:
        scale, shift = norm_as_affine(layer, *statistics[layer], inputs.ndim)
        return torch.addcmul(shift.to(inputs.dtype), inputs, scale.to(inputs.dtype))

    for layer in statistics:
        layer.forward = partial(normalize, layer)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for layer in statistics:
            del layer.forward
