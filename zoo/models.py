"""From a model's name to a module that maps [0, 1] images to logits."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from harness.data import Data
from harness.errors import InputError, blamed_on, unknown
from harness.hardware import best_device
from harness.layers import Normalize
from harness.plain_function import as_module
from harness.preflight import TRAINING_IMAGES_TEST
from zoo import architectures, libraries
from zoo.adapters import ChannelsLast, RepeatGrey, Resize, ReverseChannels
from zoo.card import CARD_FILE, LOG_FILE, PRETRAINED, WEIGHTS_FILE, Card, pretrained_names, trained_folder
from zoo.downloads import check_hash, fetch
from zoo.libraries.common import LibraryModel
from zoo.methods import METHODS
from zoo.robustbench_zoo import load_robustbench
from zoo.spec import ModelSpec
from zoo.training_images import TrainingImages, card_beside
from zoo.user_code import import_object
from zoo.weights import Statistics, load_weights, stored_statistics

# Any of these makes a folder the user's own model, which a shipped one of its name must not stand in for.
SIGNS_OF_TRAINING = (
    WEIGHTS_FILE,
    LOG_FILE,
    CARD_FILE,
    "state.pt",
    "best.safetensors",
    "last.safetensors",
    "config.json",
)


@dataclass(frozen=True)
class Loaded:
    model: nn.Module
    weights: Path | None
    config: list[Path] = field(default_factory=list)  # a library's local files that describe the model
    # The same model at its library's image size, where it is not known which size the weights were trained at.
    enlarged: nn.Module | None = None


def load(name: str | Path) -> nn.Module:
    """A zoo entry such as "fast", or a folder that `train` wrote, in eval mode."""
    if not trained_folder(str(name)):
        raise _unknown(str(name))
    return load_model(ModelSpec(model=str(name))).model


def load_for(spec: ModelSpec, data: Data) -> Loaded:
    """The model as it is to be measured on this data, on the device."""
    loaded = load_model(spec, data.shape, data.classes, resized=data.resizing is not None)
    for model in (loaded.model, loaded.enlarged):
        if model is not None:
            model.to(best_device())
    return loaded


def load_model(
    spec: ModelSpec, shape: tuple[int, int, int] = (3, 32, 32), classes: int | None = None, resized: bool = False
) -> Loaded:
    """`shape` and `classes` are the data's, and size an architecture that is given by name.

    Unless the data has been `resized`, a library's model that needs another size resizes its input.
    """
    if spec.activation and not architectures.is_architecture(spec.model):
        raise InputError("--activation applies only to an architecture such as wrn-28-10")
    if (spec.mean is None) != (spec.std is None):
        raise InputError("--mean and --std go together")
    library = libraries.describe(spec)
    channels = library.channels if library and shape[0] == 1 else shape[0]
    if any(values and len(values) not in (1, channels) for values in (spec.mean, spec.std)):
        raise InputError(f"the images have {channels} channels, so --mean and --std need 1 or {channels} values each")
    weights = fetch(spec.weights, spec.sha256) if spec.weights else None
    if library:
        return _from_library(spec, library, weights, shape, resized)
    if spec.resize:
        raise InputError("--resize is for models of timm, torchvision and Hugging Face; others take --image-size")

    name, card, statistics = spec.model, None, None
    if name.startswith("robustbench:"):
        model, weights = load_robustbench(name.partition(":")[2], weights, spec.weights_key)
    else:
        if spec.runs_code:
            model = _from_factory(name)
        elif folder := trained_folder(name):
            _check_not_shadowing(name, folder)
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
            found = load_weights(model, weights, spec.weights_key)
            statistics = None if spec.mean else stored_statistics(found)
    _check_own_hash(spec, weights)
    model = _behind(_adapters(spec, statistics), model)
    if card := card or card_beside(weights):
        setattr(model, TRAINING_IMAGES_TEST, TrainingImages(card))
    return Loaded(model, weights)


def _from_library(
    spec: ModelSpec, library: LibraryModel, weights: Path | None, shape: tuple[int, int, int], resized: bool
) -> Loaded:
    place = libraries.saved_place(spec.model)
    if not weights and place and library.config:
        weights = fetch(place, spec.sha256)
    if not place:
        _check_own_hash(spec, weights)
    with blamed_on(f"cannot build {spec.model}"):
        network = library.build(weights, spec.weights_key)
    layers: list[nn.Module] = [RepeatGrey()] if (shape[0], library.channels) == (1, 3) else []
    layers += [*[ReverseChannels()] * library.reverses_channels, *_adapters(spec, library.statistics)]
    loaded = Loaded(_behind(layers, network), weights, library.config)
    if not library.resizing or resized or shape[1:] == library.resizing.size or spec.resize is False:
        return loaded
    enlarged = _behind([Resize(library.resizing, *shape[1:]), *layers], network)
    return replace(loaded, model=enlarged) if spec.resize or library.size_known else replace(loaded, enlarged=enlarged)


def _adapters(spec: ModelSpec, default: Statistics | None) -> list[nn.Module]:
    statistics = (spec.mean, spec.std) if spec.mean and spec.std else default
    layers: list[nn.Module] = []
    if statistics and (set(statistics[0]), set(statistics[1])) != ({0}, {1}):
        layers.append(Normalize(*statistics))
    return [*layers, ChannelsLast()] if spec.channels_last else layers


def _behind(layers: list[nn.Module], model: nn.Module) -> nn.Module:
    return (nn.Sequential(*layers, model) if layers else model).eval()


def _check_own_hash(spec: ModelSpec, weights: Path | None) -> None:
    """--sha256 also pins the file that a model brings by itself."""
    if spec.sha256 and not spec.weights:
        if weights is None:
            raise InputError(f"--sha256 pins a file of weights, but {spec.model} loads its own; give it with --weights")
        check_hash(weights, spec.sha256, str(weights))


def _check_not_shadowing(name: str, folder: Path) -> None:
    if folder == PRETRAINED / name != Path(name) and any(Path(name, file).exists() for file in SIGNS_OF_TRAINING):
        raise InputError(
            f"the folder {name} holds no {CARD_FILE}, so it is not one that `train` has finished; "
            f"if you mean the shipped model of that name, give {folder}"
        )


def _from_factory(name: str) -> nn.Module:
    factory = import_object(name)
    with blamed_on(f"cannot call {name} with no arguments"):
        model = factory if isinstance(factory, nn.Module) else factory()
    if isinstance(model, type) or not callable(model):
        raise InputError(f"{name} returned a {type(model).__name__}, not a torch.nn.Module or a function")
    return as_module(model)


def _unknown(name: str) -> InputError:
    if name in METHODS:
        return InputError(f"no weights are shipped for {name}; make them with `epsboard train {name}`")
    if Path(name).is_dir():
        return InputError(
            f"{name} holds no {CARD_FILE} or config.json, "
            "so it is not a folder that `train` has finished or `save_pretrained` wrote"
        )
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
            "hf:OWNER/REPO",
            "robustbench:NAME",
            "FILE.py:factory",
        ],
        "model",
    )
