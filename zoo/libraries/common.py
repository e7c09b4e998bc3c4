"""What every library says about its models."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from harness.errors import InputError
from harness.resizing import Resizing
from zoo.weights import Statistics, find_weights, load_strictly, read_checkpoint

CONFIG_FILE = "config.json"
IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class LibraryModel:
    """Known before the model is built, since it decides how the data is read."""

    build: Callable[[Path | None, str | None], nn.Module]  # from a file of weights and its key, or with its own
    statistics: Statistics | None
    resizing: Resizing | None
    # False for bare weights of a network that takes any size: they may have been trained at another.
    size_known: bool = True
    names: tuple[str, ...] = ()
    channels: int = 3
    reverses_channels: bool = False
    config: list[Path] = field(default_factory=list)  # the local files that say all this


def require(package: str, name: str) -> None:
    if not find_spec(package):
        raise InputError(f'{name} needs the {package} package: pip install ".[{package}]"')


def fine_tuned(build: Callable[..., nn.Module], weights: Path, key: str | None, optional: str = "") -> nn.Module:
    """With a head of the size that the weights have. A head's last tensor ends the state dict."""
    model = build()
    wanted = model.state_dict()
    state, head = find_weights(read_checkpoint(weights), wanted, key, weights).state, next(reversed(wanted))
    if head in state and state[head].shape[:1] != wanted[head].shape[:1]:
        model = build(num_classes=len(state[head]))
    load_strictly(model, state, weights, optional)
    return model


def class_names(names: Sequence[str]) -> tuple[str, ...]:
    """Without Hugging Face's placeholders. ImageNet's get their synsets, by which its folders are named."""
    if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return ()
    if len(names) != IMAGENET_CLASSES or not names[0].startswith("tench") or not find_spec("timm"):
        return tuple(names)
    from timm.data import ImageNetInfo

    return tuple(f"{name}, {synset}" for name, synset in zip(names, ImageNetInfo().label_names(), strict=True))
