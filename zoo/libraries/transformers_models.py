"""Hugging Face's image classifiers. No code from a repository is run."""

import re
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn

from harness.data.classes import names_in_order
from harness.data.pictures import resized
from harness.errors import InputError
from harness.resizing import Resizing
from zoo.libraries.common import LibraryModel, class_names
from zoo.weights import Statistics, largest_state, read_checkpoint

MEAN_ERROR = 1 / 255  # rounding in another implementation of the same steps
PROBE_SIZES = ((301, 406), (413, 298), (260, 263))

Size = tuple[int, int]  # height and width


def describe(config_file: Path, processor_file: Path | None) -> LibraryModel:
    config = transformers.AutoConfig.from_pretrained(config_file, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(f"{config_file} describes a {config.model_type} model, which is no image classifier")
    names = class_names(names_in_order({str(number): name for number, name in config.id2label.items()}))
    channels = getattr(config, "num_channels", 3)

    def build(weights: Path | None, key: str | None) -> nn.Module:
        assert weights
        return _build(config, weights, key)

    if processor_file is None:
        return LibraryModel(build, None, None, names=names, channels=channels)
    processor = transformers.AutoImageProcessor.from_pretrained(processor_file.parent, trust_remote_code=False)
    mode = "L" if channels == 1 else "RGB"
    statistics, reverses = _normalization(processor, mode)
    resizing = _resizing(processor, mode, statistics, reverses)
    return LibraryModel(build, statistics, resizing, names=names, channels=channels, reverses_channels=reverses)


def _build(config: Any, weights: Path, key: str | None) -> nn.Module:
    """Through the library, which renames the tensors of its older checkpoints."""
    kinds = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    kind = next((kind for kind in kinds if kind.__name__ in (config.architectures or ())), kinds[0])
    state = largest_state(read_checkpoint(weights), key, weights)
    transformers.logging.disable_progress_bar()
    model, report = kind.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    for what, problem in ("missing_keys", "it lacks"), ("unexpected_keys", "the model has no"):
        if names := sorted(name for name in report[what] if not re.search(r"num_batches_tracked|pooler\.", name)):
            raise InputError(f"{weights} is not a whole {kind.__name__}: {problem} {', '.join(names[:3])}")
    assert isinstance(model, nn.Module)
    return model


# Each family of models reads its processor's settings in its own way, so the processor is watched at work.
def _processed(processor: Any, image: Image.Image) -> np.ndarray:
    return np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0], dtype=np.float64)


def _normalization(processor: Any, mode: str) -> tuple[Statistics, bool]:
    """Also whether red and blue change places, before it."""

    def answer(colour: str) -> np.ndarray:
        values = _processed(processor, Image.new(mode, PROBE_SIZES[0], colour))
        return np.asarray(values[:, values.shape[1] // 2, values.shape[2] // 2])

    black, white, red = map(answer, ("black", "white", "red"))
    std = 1 / (white - black)
    mean, std = (tuple(abs(float(f"{value:.6g}")) for value in values) for values in (-black * std, std))
    return (mean, std), mode == "RGB" and bool(red[0] < white[0])


def _resizing(processor: Any, mode: str, statistics: Statistics, reverses: bool) -> Resizing | None:
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 48, 3), dtype=np.uint8)).convert(mode)
    mean, std = (np.array(values)[:, None, None] for values in statistics)

    def probe(size: Size) -> Image.Image:
        return noise.resize(size[::-1], Image.Resampling.NEAREST)

    @cache
    def theirs(size: Size) -> np.ndarray:
        return np.asarray(_processed(processor, probe(size)) * std + mean)[:: -1 if reverses else 1]

    def ours(size: Size, resizing: Resizing) -> np.ndarray:
        return np.atleast_3d(np.asarray(resized(probe(size), resizing)) / 255).transpose(2, 0, 1)

    def error(resizing: Resizing) -> float:
        sizes = [*PROBE_SIZES, *_sizes_that_show_rounding(resizing)]
        return max(float(np.abs(ours(size, resizing) - theirs(size)).mean()) for size in sizes)

    if all(theirs(size).shape[1:] == size for size in PROBE_SIZES):
        return None
    if len(shapes := {theirs(size).shape for size in PROBE_SIZES}) == 1:
        _, height, width = shapes.pop()
        best = min(_possible_resizings(processor, (height, width)), key=error)
        if error(best) < MEAN_ERROR:
            return best
    raise InputError(
        f"{type(processor).__name__} does more than scale and crop to one size; bring the model as FILE.py:factory"
    )


def _sizes_that_show_rounding(resizing: Resizing) -> list[Size]:
    """Half of a margin of 3, 7, 11, ... pixels is rounded up by some libraries and down by others."""
    side = resizing.scaled
    return [(side, side + (resizing.size[1] + 3 - side) % 4)] if isinstance(side, int) else []


def _possible_resizings(processor: Any, size: Size) -> list[Resizing]:
    stated = {name: value for name, value in dict(processor.size).items() if value}
    height, width = (stated.get(name) or stated.get("shortest_edge") or size[0] for name in ("height", "width"))
    shares = {1, 224 / 256, getattr(processor, "crop_pct", None) or 1}
    sides = [(int(height / share), int(width / share)) for share in sorted(shares)]
    scalings: list[int | Size] = [*sides, *(side for side, _ in sides)]
    resample = processor.resample
    interpolation: Any = Image.Resampling(resample).name.lower() if isinstance(resample, int) else resample.value
    return [
        Resizing(scaled=scaled, size=size, interpolation=interpolation, crop_rounds_down=down)
        for scaled, down in product(scalings, (False, True))
    ]
