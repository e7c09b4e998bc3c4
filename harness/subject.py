"""Borrowing the user's model, and giving it back as it was."""

import hashlib
import inspect
import operator
import random
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten, tree_unflatten

from harness.errors import InputError, blamed_on
from harness.hardware import autotuning, true_float32, working_on
from harness.plain_function import Model as Model
from harness.plain_function import as_module as as_module

BOOKKEEPING = frozenset(vars(nn.Module()))


def as_scores(output: Any) -> Tensor:
    """The scores in a tensor or array, in an output that has `logits`, or at the start of a tuple."""
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    scores = getattr(output, "logits", output)
    if isinstance(scores, tuple | list) and scores:
        return as_scores(scores[0])
    if not isinstance(scores, Tensor | np.ndarray):
        raise InputError(
            f"the model returned a {type(scores).__name__}, not logits, a tuple that begins with them, "
            "or an object with .logits"
        )
    return torch.as_tensor(scores)


def two_sided(scores: Tensor) -> Tensor:
    """A binary classifier's one logit z, as the logits (0, z) of its two classes."""
    if scores.ndim == 0 or scores.shape[1:] not in ((), (1,)):
        return scores
    return F.pad(scores.reshape(-1, 1), (1, 0))


def as_logits(output: Any) -> Tensor:
    scores = as_scores(output)
    if scores.ndim > 2 and scores.shape[2:].numel() == 1:  # from a convolution as the head
        scores = scores.flatten(1)
    if scores.ndim == 1 and not scores.is_floating_point():
        raise InputError("the model returned a class for each image; it must return a score for each class")
    return two_sided(scores.dequantize() if scores.is_quantized else scores.float())


def device_of(model: nn.Module, otherwise: torch.device | str = "cpu") -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device(otherwise))


def values_of(tensor: Tensor) -> bytes:
    """In float32, on whichever device and in whichever layout it lies."""
    tensor = tensor.detach().cpu()
    if tensor.layout not in (torch.strided, torch._mkldnn):  # type: ignore[attr-defined]
        sparse = tensor.to_sparse_coo().coalesce()
        return bytes(sparse.indices().numpy().tobytes()) + values_of(sparse.values())
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.float().contiguous().numpy().tobytes()


def weights_sha256(model: nn.Module) -> str:
    """A hash of the values in the state dict, whatever file, layout or precision they came from."""
    digest = hashlib.sha256()
    for value in model.state_dict().values():
        if isinstance(value, Tensor):
            digest.update(repr(tuple(value.shape)).encode())
            digest.update(values_of(value))
    return digest.hexdigest()


def seed_globally(seed: int, device: torch.device) -> None:
    """Fix the draws of a random model, whichever generator it uses."""
    seed %= 2**32
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def own_generators(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _set_mode(module: nn.Module, training: bool) -> None:
    """Through `train` and `eval`, which some layers override to merge and unmerge their weights."""
    # Others make `train` their training loop. A module from torch.export has its mode built in, and refuses both.
    with suppress(NotImplementedError):
        if "mode" in inspect.signature(module.train).parameters:
            module.train() if training else module.eval()
            return
    module.training = training
    for child in module.children():
        _set_mode(child, training)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    # A frozen TorchScript module has no mode.
    modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
    try:
        if modes:
            _set_mode(model, False)
        yield
    finally:
        for module, training in modes:
            if module.training != training:
                _set_mode(module, training)
                module.training = training


@contextmanager
def weights_frozen(model: nn.Module) -> Iterator[None]:
    """Backward passes then compute no gradients for them."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_()


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    kept = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, value in kept:
            # Through .data, so that graphs which the caller has built on the buffer stay valid.
            buffer.data.copy_(value)
            setattr(module, name, buffer)


def reentrant_checkpoints_allowed() -> AbstractContextManager[Any]:
    """They refuse `autograd.grad`, since it would not reach the weights inside them. It does reach their inputs."""
    return mock.patch.object(torch.autograd, "_is_checkpoint_valid", return_value=True)


@contextmanager
def _stand_ins(model: nn.Module, device: torch.device, widen: bool) -> Iterator[None]:
    """Copies take the place of the buffers, and of whatever tensor is of the wrong precision or on the wrong device.

    The model itself is not copied: many cannot be, and hooks and closures would go on using the original.
    """
    move, copies = device_of(model) != device, dict[int, Tensor]()

    def stand_in(value: Any, always: bool = False) -> Any:
        if type(value) in (list, tuple, dict):
            items, layout = tree_flatten(value)
            others = [stand_in(item) if isinstance(item, Tensor) else item for item in items]
            return value if all(map(operator.is_, items, others)) else tree_unflatten(others, layout)
        if not isinstance(value, Tensor):
            return value
        dtype = torch.float32 if widen and value.is_floating_point() else value.dtype
        if not (always or move or dtype != value.dtype or value.is_inference()):
            return value
        if id(value) not in copies:
            copy = value.detach().to(device if move else value.device, dtype, copy=True)
            copies[id(value)] = nn.Parameter(copy, value.requires_grad) if isinstance(value, nn.Parameter) else copy
        return copies[id(value)]

    with ExitStack() as stack:
        with blamed_on(f"the model cannot be put on {device}; convert it yourself"):
            for module in model.modules():
                # A weight's gradient is the user's too, and the reference package would add to it.
                for weight in module.parameters(recurse=False):
                    stack.callback(setattr, weight, "grad", weight.grad)
                    weight.grad = None
                if move or widen:  # what the model caches meanwhile is of no use to it afterwards
                    stack.callback(_reset, vars(module), dict(vars(module)))
                tables: list[dict[str, Any]] = [module._buffers, module._parameters, vars(module)]
                for table in tables:
                    for name, value in list(table.items()):
                        if (
                            name not in BOOKKEEPING
                            and (other := stand_in(value, table is module._buffers)) is not value
                        ):
                            stack.callback(table.__setitem__, name, value)
                            table[name] = other
        yield


def _reset(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(before)


def precision_of(model: nn.Module) -> torch.dtype:
    """That of the first weight that is not in float32, if there is one."""
    dtypes = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    return next((dtype for dtype in dtypes if dtype != torch.float32), torch.float32)


@contextmanager
def borrowed(model: Model, device: torch.device, widen: bool = True) -> Iterator[nn.Module]:
    """The model on the device, in eval mode and, if `widen`, in float32."""
    net = as_module(model)
    with (
        torch.inference_mode(False),
        working_on(device),
        own_generators(device),
        true_float32(device),
        autotuning(False),
        reentrant_checkpoints_allowed(),
        in_eval_mode(net),
        _stand_ins(net, device, widen and precision_of(net) != torch.float32),
    ):
        yield net
