"""Finding out, on a few images, how a stranger's model must be called."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine import Engine, Forward, Meter, Sizes, magnitude
from harness.hardware import out_of_memory
from harness.subject import as_logits, borrowed, precision_of, seed_globally, weights_frozen

# Relative to the logits: even float32 rounds differently in batches of different sizes.
FLOAT32_NOISE = 2e-5
USUAL_SIZES = (4, 8, 10, 16, 32, 50, 64, 100, 128, 256)  # at which models are traced or exported
LARGEST_GUESS = 2**25  # values in a batch that is only tried


class _AsLeaf(torch.autograd.Function):
    """Hands the model an input of its own that requires a gradient, as a script would, even under `no_grad`."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, forward: Forward) -> Tensor:
        with torch.enable_grad():
            ctx.leaf = images.detach().requires_grad_()
            ctx.logits = forward(ctx.leaf)
        logits: Tensor = ctx.logits.detach()
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        if not ctx.logits.requires_grad:
            return None, None
        return torch.autograd.grad(ctx.logits, ctx.leaf, gradient, retain_graph=True, allow_unused=True)[0], None


@dataclass(frozen=True)
class Way:
    """The defaults suit nearly every model."""

    widened: bool = True  # its weights, to float32
    dtype: torch.dtype = torch.float32  # of its input
    leaf: bool = False  # for a model that takes gradients itself, or sets `requires_grad` on its input
    frozen: bool = True  # hand-made checkpointing asks for the weights' gradients too


def _forward(net: nn.Module, way: Way) -> Forward:
    one_at_a_time = threading.Lock()

    def call(images: Tensor) -> Tensor:
        return as_logits(net(images))

    def forward(images: Tensor) -> Tensor:
        # Copies both ways: the model may change its input in place, and write its next output over this one.
        own = images.to(way.dtype, copy=True, memory_format=torch.contiguous_format)
        with one_at_a_time:
            logits: Tensor = _AsLeaf.apply(own, call) if way.leaf else call(own)
            return logits.to(images.device, copy=True)

    return forward


@contextmanager
def engine_for(net: nn.Module, images: Tensor, guesses: Iterable[int | None] = ()) -> Iterator[Engine]:
    """Borrow the model, in the first way in which it runs forward and backward.

    `guesses` are batch sizes that it may be built for. If it runs in no way, the engine's first use says why.
    """
    meter = Meter(batch_size=1)
    fixed = [size for size in (*guesses, *USUAL_SIZES) if size and size * images[0].numel() <= LARGEST_GUESS]
    chosen = None
    for way in _ways(net):
        with _called(net, way, images.device) as forward:
            if sizes := _sizes(net, forward, images, fixed if way == Way() else [], meter):
                chosen = chosen or (way, sizes)
                if _runs_backward(Engine(sizes.fit(forward), meter, tolerant=True), images):
                    chosen = way, sizes
                    break
    way, sizes = chosen or (Way(), Sizes())
    with _called(net, way, images.device) as forward:
        engine = Engine(sizes.fit(forward), meter, tolerant=True, sizes=sizes)
        if chosen:
            logits = engine.outputs(images)
            if logits.shape[1] == 2 and not logits[:, 0].any() and _stays_a_probability(engine, images):
                engine = engine.through(lambda images: _both_probabilities(forward(images)))
                logits = _both_probabilities(logits)
            rounding = max(torch.finfo(dtype).eps for dtype in (way.dtype, precision_of(net)))
            engine = replace(engine, noise=max(FLOAT32_NOISE, rounding) * magnitude(logits))
        yield engine


def _ways(net: nn.Module) -> list[Way]:
    """A model's code may insist on its own precision, which its weights need not show."""
    own = precision_of(net)
    inputs = dict.fromkeys((torch.float32, own, torch.float64, torch.float16, torch.bfloat16))
    precisions = [Way(), *(Way(widened=False, dtype=dtype) for dtype in inputs if {dtype, own} != {torch.float32})]
    return [
        replace(way, leaf=leaf, frozen=frozen)
        for way in precisions
        for frozen in (True, False)
        for leaf in (False, True)
    ]


@contextmanager
def _called(net: nn.Module, way: Way, device: torch.device) -> Iterator[Forward]:
    with ExitStack() as stack:
        stack.enter_context(borrowed(net, device, way.widened))
        if way.frozen:
            stack.enter_context(weights_frozen(net))
        seed_globally(0, device)
        yield _forward(net, way)


def _sizes(net: nn.Module, forward: Forward, images: Tensor, guesses: list[int], meter: Meter) -> Sizes | None:
    def takes(count: int) -> bool:
        try:
            with torch.no_grad():
                logits = forward(images[[row % len(images) for row in range(count)]])
        except Exception:
            return False
        meter.forward += count
        return logits.ndim == 2 and len(logits) == count and logits.shape[1] > 1

    # Dynamic quantization takes its scale from the batch, so only alone does an image have an output of its own.
    if not any("quantized.dynamic" in type(layer).__module__ for layer in net.modules()) and takes(3):
        if takes(1):
            return Sizes()
        if takes(2):
            return Sizes(least=2)
        return Sizes(3, 3)
    return next((Sizes(size, size) for size in dict.fromkeys((1, 2, *guesses)) if takes(size)), None)


def _runs_backward(engine: Engine, images: Tensor) -> bool:
    try:
        engine.raw_gradient(images[:1], lambda logits: logits[:, 1])
    except Exception as error:
        return out_of_memory(error)  # which no other way would mend
    return True


def _stays_a_probability(engine: Engine, images: Tensor) -> bool:
    """Whether a lone output has been through a sigmoid. A logit would leave [0, 1] for some extreme image."""
    _, _, slope = engine.raw_gradient(images, lambda logits: logits[:, 1])
    extremes = [1 - images, images * 0, images * 0 + 1, (slope > 0).float(), (slope < 0).float()]
    zeros, outputs = engine.outputs(torch.cat([images, *extremes])).unbind(1)
    return bool((zeros == 0).all() and (outputs >= 0).all() and (outputs <= 1).all())


def _both_probabilities(padded: Tensor) -> Tensor:
    return torch.stack([1 - padded[:, 1], padded[:, 1]], 1)
