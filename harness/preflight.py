"""Checks on the model and data together, made before any attack starts."""

import torch
from torch import Tensor

from harness.data import Data
from harness.data.classes import ADVICE
from harness.engine import Engine, magnitude
from harness.errors import InputError, summary
from harness.hardware import out_of_memory
from harness.misfit import NHWC, channels_last, find_misfit, predictions_of
from harness.record import NEAR_CHANCE, TRAINING_IMAGES
from harness.run import Run
from harness.statistics import interval

NORMALIZATION = (
    "the likely cause is normalization: the model is given images in [0, 1] and must normalize them itself "
    "(--mean and --std add that)"
)
ENOUGH_EXAMPLES = 50
# A module's attribute of this name, if it has one, says of any data whether the module was trained on it.
TRAINING_IMAGES_TEST = "epsboard_was_trained_on"


def count_classes(engine: Engine, images: Tensor, data: Data) -> int:
    try:
        outputs = engine.outputs(images)
    except Exception as error:
        if isinstance(error, InputError) or out_of_memory(error):
            raise
        if predictions_of(engine, channels_last(images)).min() >= 0:
            raise InputError(NHWC) from error
        fails = f"the model fails on images of shape {'x'.join(map(str, data.shape))} (CHW)"
        if data.shape[0] == 1 and predictions_of(engine, images.repeat(1, 3, 1, 1)).min() >= 0:
            raise InputError(f"{fails}: the images are grey, so call images.repeat(1, 3, 1, 1) inside it") from error
        raise InputError(f"{fails}, and only image classifiers can be evaluated: {summary(error)}") from error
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
            + (f", or {ADVICE}" if data.labels_by_name else "")
        )
    if highest >= classes:
        raise InputError(f"label {highest} is out of range: the model has {classes} classes, numbered from 0")
    return classes


def check_independent(engine: Engine, images: Tensor) -> None:
    """An image's output must not depend on what else is in its batch."""
    first = images[:1]
    among, opposed = (engine.logits(torch.cat([first, others]))[0] for others in (images, 1 - images / 2))
    if (among - opposed).abs().max() > 2e-3 * magnitude(among[None]):
        raise InputError(
            "the model's output for an image depends on the rest of the batch; "
            "look for BatchNorm without running statistics, or normalization by the batch's own mean"
        )


def check_clean(run: Run, claimed: float | None, allow_chance: bool) -> None:
    """A claim that holds shows that the model is fed rightly. With `allow_chance`, a poor fit is the caller's own."""
    n, correct = len(run.data), int(run.standing.sum())
    if run.invalid.any():
        raise InputError(f"the model returns NaN or infinite logits for {int(run.invalid.sum())} of {n} clean images")
    near_chance = n >= ENOUGH_EXAMPLES and correct / n <= 1 / run.classes + 0.05
    found = f"clean accuracy is {correct / n:.1%}"
    if claimed is not None:
        low, high = interval(correct, n)
        slack = 0.01 + (high - low) / 4  # about 3 standard errors in all: the claim may be for a larger set
        if not low - slack <= claimed <= high + slack:
            raise InputError(f"{found}, far from the claimed {claimed:.1%}{_misfit(run) or f'; {NORMALIZATION}'}")
    if near_chance and not allow_chance:
        cause = _misfit(run) or f"; {NORMALIZATION}. Else check the weights and the order of the labels"
        raise InputError(f"{found}, near chance for {run.classes} classes{cause}. To go on, say --allow-chance")
    if claimed is None and not allow_chance and (misfit := _misfit(run)):
        raise InputError(f"{found}{misfit}. If all is as it should be, say --claimed-accuracy {correct / n:.0%}")
    if near_chance:
        run.flag(NEAR_CHANCE)
    tests = filter(None, (vars(module).get(TRAINING_IMAGES_TEST) for module in run.model.modules()))
    if run.data.split == "train" or any(test(run.data) for test in tests):
        run.flag(TRAINING_IMAGES)


def _misfit(run: Run) -> str | None:
    run.seed_model("misfit")
    misfit = find_misfit(
        run.data, run.predictions, lambda images: predictions_of(run.judge.engine, images.to(run.device))
    )
    return f", but about {misfit.accuracy:.0%} {misfit.remedy}" if misfit else None
