"""Classifiers of timm, torchvision and Hugging Face, with the preprocessing and class names that they come with."""

import json
import re
from dataclasses import replace
from pathlib import Path

from torch import nn

from harness.errors import InputError, blamed_on
from zoo.card import trained_folder
from zoo.downloads import fetch, find_file, split_location
from zoo.libraries.common import CONFIG_FILE, LibraryModel, require
from zoo.spec import ModelSpec

PROCESSOR_FILE = "preprocessor_config.json"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")


def saved_place(name: str) -> str | None:
    """The `save_pretrained` folder or the Hub repository that a model's name stands for."""
    name = re.sub(r"^timm:hf[-_]hub:", "hf:", name).removeprefix("timm:local-dir:")
    if name.startswith("hf:"):
        return split_location(name)[0]
    if (folder := Path(name).expanduser()).joinpath(CONFIG_FILE).is_file() and not trained_folder(name):
        return str(folder)
    return f"hf:{name}" if HUB_NAME.fullmatch(name) and not folder.parent.exists() else None


def describe(spec: ModelSpec) -> LibraryModel | None:
    """None for a model of any other kind."""
    library, _, member = spec.model.partition(":")
    with blamed_on(f"cannot build {spec.model}"):
        if place := saved_place(spec.model):
            return _saved(place, spec)
        if library == "torchvision" and member:
            from zoo.libraries import torchvision_models

            return torchvision_models.describe(member, own_weights=not spec.weights)
        if library == "timm" and member:
            require("timm", spec.model)
            from zoo.libraries import timm_models

            return _timm_config_beside(spec, member) or timm_models.describe(member, own_weights=not spec.weights)
    return None


def _timm_config_beside(spec: ModelSpec, name: str) -> LibraryModel | None:
    """What timm saved with these weights says more than the architecture's name."""
    if not spec.weights or spec.weights.startswith(("http://", "https://")):
        return None
    place = split_location(spec.weights)[0]
    file = find_file(place, [CONFIG_FILE])
    config = json.loads(file.read_bytes()) if file else {}
    fits = "pretrained_cfg" in config and config.get("architecture") == name.partition(".")[0]
    return _saved(place, spec) if fits else None


def _saved(place: str, spec: ModelSpec) -> LibraryModel:
    try:
        config_file = find_file(place, [CONFIG_FILE])
    except InputError as error:
        raise InputError(f"{spec.model} is no folder here; {error}") from error
    if not config_file:
        raise InputError(f"{place} has no {CONFIG_FILE}; name an architecture as the model, and this as its --weights")
    files, config = [config_file], json.loads(config_file.read_bytes())
    if "architecture" in config:
        require("timm", spec.model)
        from zoo.libraries import timm_models

        model = timm_models.describe_saved(config)
    elif "model_type" in config:
        require("transformers", spec.model)
        from zoo.libraries import transformers_models

        processor_file = find_file(place, [PROCESSOR_FILE])
        if not processor_file and spec.mean is None:
            raise InputError(
                f"{place} has no {PROCESSOR_FILE}, so its normalization and size are unknown; save the image "
                "processor there with save_pretrained, or give --mean and --std (0 and 1 for none)"
            )
        files += filter(None, [processor_file])
        model = transformers_models.describe(config_file, processor_file)
    else:
        raise InputError(
            f"{config_file} is neither timm's nor Hugging Face's, nor is {place} a folder that `train` wrote"
        )

    def build(weights: Path | None, key: str | None) -> nn.Module:
        return model.build(weights or fetch(place, spec.sha256), key)

    return replace(model, build=build, config=[] if place.startswith("hf:") else files)
