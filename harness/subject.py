"""Borrowing the user's model, and giving it back as it was."""

import copy
import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from harness.errors import InputError, blamed_on
from harness.hardware import autotuning, true_float32


def as_logits(output: Any) -> Tensor:
    """Logits from a tensor, or from an output that wraps them."""
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    logits = getattr(output, "logits", output)
    if not hasattr(logits, "float"):
        raise InputError(f"the model returned a {type(logits).__name__}, not logits or an object with .logits")
    floats: Tensor = logits.float()
    return floats


def device_of(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


def weights_sha256(model: nn.Module) -> str:
    """A hash of the values in the state dict, whatever file, layout or precision they came from."""
    digest = hashlib.sha256()
    for value in model.state_dict().values():
        if isinstance(value, Tensor):
            value = value.dequantize() if value.is_quantized else value.detach()
            digest.update(repr(tuple(value.shape)).encode())
            digest.update(value.cpu().float().contiguous().numpy().tobytes())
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


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def weights_frozen(model: nn.Module) -> Iterator[None]:
    """No attack, the reference package's included, can leave gradients in the model."""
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
def borrowed(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """The model in eval mode and float32: itself where it can be, else a copy."""
    with torch.inference_mode(False), own_generators(device), true_float32(device), autotuning(False):
        tensors = list(chain(model.parameters(), model.buffers()))
        narrow = any(p.is_floating_point() and p.dtype != torch.float32 for p in model.parameters())
        if narrow or any(t.is_inference() for t in tensors) or (tensors and device_of(model) != device):
            with blamed_on(f"the model cannot be copied to float32 on {device}; convert it yourself"):
                model = copy.deepcopy(model).to(device, torch.float32)
        with in_eval_mode(model), weights_frozen(model), buffers_kept(model), reentrant_checkpoints_allowed():
            yield model
