"""Checks on the model and data together, made before any attack starts."""

import torch
from torch import Tensor

from harness.data import Data
from harness.engine import Engine
from harness.errors import InputError, summary
from harness.hardware import out_of_memory
from harness.record import NEAR_CHANCE
from harness.run import Run
from harness.statistics import interval

NORMALIZATION = (
    "the likely cause is normalization: the model is given images in [0, 1] and must normalize them itself "
    "(--mean and --std add that)"
)
ENOUGH_EXAMPLES = 50


def count_classes(engine: Engine, images: Tensor, data: Data) -> int:
    try:
        outputs = engine.outputs(images)
    except Exception as error:
        if isinstance(error, InputError) or out_of_memory(error):
            raise
        shape = "x".join(map(str, data.shape))
        raise InputError(f"the model fails on images of shape {shape} (CHW): {summary(error)}") from error
    if outputs.ndim != 2 or len(outputs) != len(images) or outputs.shape[1] < 2:
        raise InputError(
            f"the model must return logits shaped (images, classes), with 2 classes or more, "
            f"but gave {tuple(outputs.shape)} for {len(images)} images"
        )
    classes, highest = outputs.shape[1], int(data.labels.max())
    if data.classes not in (None, classes):
        raise InputError(
            f"the model has {classes} classes, but {data.source} has {data.classes}; "
            f"if the data holds only some of the classes, say --classes {classes}"
        )
    if highest >= classes:
        raise InputError(f"label {highest} is out of range: the model has {classes} classes, numbered from 0")
    return classes


def check_independent(engine: Engine, images: Tensor) -> None:
    """An image's output must not depend on what else is in its batch."""
    first = images[:1]
    among, opposed = (engine.logits(torch.cat([first, others]))[0] for others in (images, 1 - images / 2))
    if (among - opposed).abs().max() > 1e-3 * among.abs().max():
        raise InputError(
            "the model's output for an image depends on the rest of the batch; "
            "look for BatchNorm without running statistics, or normalization by the batch's own mean"
        )


def check_clean(run: Run, claimed: float | None, allow_chance: bool) -> None:
    n, correct = len(run.data), int(run.standing.sum())
    if run.invalid.any():
        raise InputError(f"the model returns NaN or infinite logits for {int(run.invalid.sum())} of {n} clean images")
    if claimed is not None:
        low, high = interval(correct, n)
        slack = 0.01 + (high - low) / 4  # about 3 standard errors in all: the claim may be for a larger set
        if not low - slack <= claimed <= high + slack:
            raise InputError(
                f"clean accuracy is {correct / n:.1%}, far from the claimed {claimed:.1%}; {NORMALIZATION}"
            )
    if n >= ENOUGH_EXAMPLES and correct / n <= 1 / run.classes + 0.05:
        if not allow_chance:
            raise InputError(
                f"clean accuracy is {correct / n:.1%}, near chance for {run.classes} classes; {NORMALIZATION}. "
                "Else check the weights and the order of the labels, or go on with --allow-chance"
            )
        run.flag(NEAR_CHANCE)
