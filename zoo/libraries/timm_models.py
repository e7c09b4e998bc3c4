"""timm's classifiers: by name, or from the config.json that it saves beside weights."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from harness.data.classes import names_in_order
from harness.errors import InputError, unknown
from harness.resizing import Resizing
from zoo.libraries.common import LibraryModel, class_names, fine_tuned


def describe(name: str, own_weights: bool) -> LibraryModel:
    if not timm.is_model(name):
        raise unknown(name, timm.list_models(), "timm model")
    settings = (timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()
    size_known = own_weights or bool(settings["fixed_input_size"])
    return _described(name, {}, settings, size_known, _imagenet_names(settings) if own_weights else ())


def describe_saved(config: dict[str, Any]) -> LibraryModel:
    """The weights are given to `build`, and never fetched from where the file says."""
    settings = timm.models.PretrainedCfg().to_dict() | config.get("pretrained_cfg", config)
    listed = config.get("label_names") or settings.get("label_names")
    if listed:
        meanings = config.get("label_descriptions") or {}
        names = class_names(
            [f"{name}, {meanings[name]}" if name in meanings else name for name in names_in_order(listed)]
        )
    else:
        names = _imagenet_names(settings | {"num_classes": config.get("num_classes")})
    arguments = {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
    arguments |= config.get("model_args") or {}
    if ":" in config["architecture"] or any(name.startswith(("pretrained", "checkpoint")) for name in arguments):
        raise InputError("a timm config may only describe a network, but this one says where to load one from")
    if settings["fixed_input_size"]:
        arguments.setdefault("img_size", tuple(settings["input_size"][1:]))
    return _described(
        config["architecture"], {"in_chans": settings["input_size"][0]} | arguments, settings, True, names
    )


def _described(
    name: str, arguments: dict[str, Any], settings: dict[str, Any], size_known: bool, names: tuple[str, ...]
) -> LibraryModel:
    def build(weights: Path | None, key: str | None) -> nn.Module:
        create = partial(timm.create_model, name, pretrained=weights is None, **arguments)
        return fine_tuned(create, weights, key) if weights else create()

    statistics = tuple(settings["mean"]), tuple(settings["std"])
    return LibraryModel(build, statistics, _resizing(settings), size_known, names, settings["input_size"][0])


def _resizing(settings: dict[str, Any]) -> Resizing:
    height, width = settings["input_size"][1:]
    scaled = tuple(math.floor(side / (settings["crop_pct"] or timm.data.DEFAULT_CROP_PCT)) for side in (height, width))
    squash = settings["crop_mode"] == "squash"
    if not squash and (settings["crop_mode"] == "border" or height != width):
        raise InputError("this model pads its pictures or crops them oblong; bring it as FILE.py:factory")
    return Resizing(
        scaled=scaled if squash else scaled[0], size=(height, width), interpolation=settings["interpolation"]
    )


def _imagenet_names(settings: dict[str, Any]) -> tuple[str, ...]:
    if not (subset := infer_imagenet_subset(settings)):
        return ()
    info = ImageNetInfo(subset)
    return tuple(f"{info.label_name_to_description(name, detailed=False)}, {name}" for name in info.label_names())
