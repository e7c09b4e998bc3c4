"""From a model's name to a module that maps [0, 1] images to logits."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from harness.errors import InputError, blamed_on, unknown
from harness.layers import Normalize
from zoo import architectures
from zoo.card import CARD_FILE, WEIGHTS_FILE, Card, pretrained_names, trained_folder
from zoo.downloads import fetch
from zoo.methods import METHODS
from zoo.robustbench_zoo import load_robustbench
from zoo.spec import ModelSpec
from zoo.user_code import import_object
from zoo.weights import load_weights

Statistics = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class Loaded:
    model: nn.Module
    weights: Path | None


def load(name: str | Path) -> nn.Module:
    """A zoo entry such as "fast", or a folder that `train` wrote, in eval mode."""
    if not trained_folder(str(name)):
        raise _unknown(str(name))
    return load_model(ModelSpec(model=str(name))).model


def load_model(spec: ModelSpec, shape: tuple[int, int, int] = (3, 32, 32), classes: int | None = None) -> Loaded:
    """`shape` and `classes` are the data's, and size an architecture that is given by name."""
    name, weights = spec.model, fetch(spec.weights, spec.sha256) if spec.weights else None
    library, _, member = name.partition(":")
    statistics: Statistics | None = None
    if spec.activation and not architectures.is_architecture(name):
        raise InputError("--activation applies only to an architecture such as wrn-28-10")
    if library == "robustbench":
        model, weights = load_robustbench(member, weights, spec.weights_key)
    else:
        if spec.runs_code:
            model = _from_factory(name)
        elif library in ("timm", "torchvision") and member:
            model, statistics = _from_library(library, member, classes, pretrained=weights is None)
        elif folder := trained_folder(name):
            card = Card.read(folder / CARD_FILE)
            model = architectures.of_card(card)
            weights = weights or fetch(str(folder / WEIGHTS_FILE), card.weights_sha256)
        elif not architectures.is_architecture(name):
            raise _unknown(name)
        elif weights is None:
            raise InputError(f"{name} is an architecture, and needs --weights")
        else:
            model = architectures.build(name, shape, classes or 10, spec.activation or "relu")
        if weights:
            load_weights(model, weights, spec.weights_key)
    return Loaded(_normalized(model, spec, statistics, shape[0]).eval(), weights)


def _normalized(model: nn.Module, spec: ModelSpec, default: Statistics | None, channels: int) -> nn.Module:
    if (spec.mean is None) != (spec.std is None):
        raise InputError("--mean and --std go together")
    statistics = (spec.mean, spec.std) if spec.mean and spec.std else default
    if statistics and any(len(values) not in (1, channels) for values in statistics):
        raise InputError(f"the images have {channels} channels, so --mean and --std need 1 or {channels} values each")
    return nn.Sequential(Normalize(*statistics), model) if statistics else model


def _from_factory(name: str) -> nn.Module:
    factory = import_object(name)
    with blamed_on(f"cannot call {name} with no arguments"):
        model = factory if isinstance(factory, nn.Module) else factory()
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}, not a torch.nn.Module")
    return model


def _from_library(
    library: str, name: str, classes: int | None, pretrained: bool
) -> tuple[nn.Module, Statistics | None]:
    """The library's own weights come with its normalization. The user's do not, since theirs is unknown."""
    if not find_spec(library):
        raise InputError(f'{library}:NAME needs the {library} package: pip install ".[{library}]"')
    sizes = {} if pretrained or not classes else {"num_classes": classes}
    with blamed_on(f"cannot build {library}:{name}"):
        if library == "timm":
            import timm

            model = timm.create_model(name, pretrained=pretrained, **sizes)
            return model, (model.pretrained_cfg["mean"], model.pretrained_cfg["std"]) if pretrained else None
        from torchvision import models

        weights = models.get_model_weights(name).DEFAULT if pretrained else None
        transforms = weights and weights.transforms()
        return models.get_model(name, weights=weights, **sizes), transforms and (transforms.mean, transforms.std)


def _unknown(name: str) -> InputError:
    if name in METHODS:
        return InputError(f"no weights are shipped for {name}; make them with `epsboard train {name}`")
    if Path(name).is_dir():
        return InputError(f"{name} holds no {CARD_FILE}, so it is not a folder that `train` has finished")
    if Path(name).is_file():
        return InputError(
            f"{name} is a file: give a model as FILE.py:factory or an architecture, and its weights with --weights"
        )
    return unknown(
        name,
        [
            *pretrained_names(),
            *architectures.ARCHITECTURES,
            "timm:NAME",
            "torchvision:NAME",
            "robustbench:NAME",
            "FILE.py:factory",
        ],
        "model",
    )
