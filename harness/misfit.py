"""Usual ways in which a model is fed wrongly, found by trying them on a few clean images."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from harness.data import Data
from harness.data.classes import ADVICE
from harness.engine import Engine
from harness.hardware import out_of_memory

Classify = Callable[[Tensor], Tensor]  # from a batch of images, on the CPU, to predictions
LEAST_EXAMPLES = 20
LEAST_GAIN = 0.05
STANDARD_ERRORS = 3.5
RARE = 4  # times fewer examples than the commonest class has
ROUNDS = (8, 16, 32, 64, 128, 256)  # images tried so far, of the wrong ones and of the right ones each
USUAL = {
    "MNIST": ((0.1307,), (0.3081,)),
    "CIFAR-10": ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "ImageNet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
INSIDE = "The model is given images in [0, 1], and its normalization must be inside it"
NHWC = "the model takes NHWC images, but is given NCHW; say --channels-last, or permute them inside the model"


@dataclass(frozen=True, order=True)
class Misfit:
    accuracy: float  # as estimated with the remedy
    remedy: str


def find_misfit(data: Data, predictions: Tensor, classify: Classify) -> Misfit | None:
    """The remedy that helps most, if one clearly helps."""
    found = list(_class_orders(data, predictions))
    for remedy, change in _changes(data):
        accuracy = accuracy_if_better(data, predictions, lambda images: classify(change(images)))  # noqa: B023
        found += [Misfit(accuracy, remedy)] if accuracy else []
    return max(found, default=None)


def _changes(data: Data) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    channels = data.shape[0]
    twice = "so it looks normalized twice; leave out --mean and --std, or for a library's model give 0 and 1"
    for name in ("CIFAR-10", "ImageNet") if channels == 3 else ("MNIST",):
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in USUAL[name])
        options = "--mean {} --std {}".format(*(",".join(map(str, values)) for values in USUAL[name]))
        yield f"with {name}'s normalization ({options}). {INSIDE}", partial(_scaled, 1 / std, -mean / std)
        yield f"with {name}'s normalization undone, {twice}", partial(_scaled, std, mean)
    yield f"with normalization to [-1, 1] (--mean 0.5 --std 0.5). {INSIDE}", lambda x: 2 * x - 1
    yield f"on values up to 255 (--mean 0 --std 0.003921569). {INSIDE}", lambda x: 255 * x
    yield f"with normalization to [-1, 1] undone, {twice}", lambda x: (x + 1) / 2
    yield "at half the contrast, so the std of its normalization looks too small", lambda x: x / 2 + 0.25
    yield "at twice the contrast, so the std of its normalization looks too large", lambda x: 2 * x - 0.5
    if channels == 3:
        yield "with red and blue exchanged, so it takes BGR; flip the channels inside the model", lambda x: x.flip(1)
    if channels > 1:
        yield f"with the channels last: {NHWC}", channels_last


def _scaled(factor: Tensor, shift: Tensor, images: Tensor) -> Tensor:
    return factor * images + shift


def predictions_of(engine: Engine, images: Tensor) -> Tensor:
    """On images that the model need not take. Where it does not, it names no class."""
    try:
        return engine.outputs(images).argmax(1).cpu().reshape(len(images))
    except Exception as error:
        if out_of_memory(error):
            raise
        return torch.full((len(images),), -1)


def channels_last(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).contiguous()


def accuracy_if_better(data: Data, predictions: Tensor, classify: Classify) -> float | None:
    """Another classifier's accuracy, if it is clearly above that of `predictions`.

    It is tried on ever more images, and only while it still could be: most lose within the first sixteen.
    """
    order = data.keys.argsort(stable=True)
    correct = (predictions == data.labels)[order]
    groups = [rows for rows in (order[~correct], order[correct]) if len(rows)]
    before, outcomes = float(correct.float().mean()), [torch.zeros(0, dtype=torch.bool) for _ in groups]
    if len(data) < LEAST_EXAMPLES or before > 1 - LEAST_GAIN:
        return None
    bar = _by_luck(data.labels, predictions)
    for size in ROUNDS:
        accuracy = variance = 0.0
        for place, rows in enumerate(groups):
            if len(new := rows[len(outcomes[place]) : size]):
                outcomes[place] = torch.cat([outcomes[place], classify(data.images(new)) == data.labels[new]])
            share, hits, tried = len(rows) / len(data), int(outcomes[place].sum()), len(outcomes[place])
            smoothed = (hits + 1) / (tried + 2)
            accuracy += share * hits / tried
            variance += share**2 * smoothed * (1 - smoothed) / tried
        if accuracy - bar + math.sqrt(variance) < LEAST_GAIN:
            return None
    return accuracy if accuracy - bar > max(LEAST_GAIN, STANDARD_ERRORS * math.sqrt(variance)) else None


def _by_luck(labels: Tensor, predictions: Tensor) -> float:
    """The accuracy reached by merely pulling the answers towards the classes that are common in the data."""
    classes, counts = labels.unique(return_counts=True)
    correct, commonest = predictions == labels, _commonest_share(labels)
    elsewhere = ~correct & ~torch.isin(predictions, classes[RARE * counts > counts.max()])
    return max(commonest, float(correct.float().mean() + commonest * elsewhere.float().mean()))


def _commonest_share(labels: Tensor) -> float:
    return int(labels.bincount().max()) / len(labels)


def _class_orders(data: Data, predictions: Tensor) -> Iterator[Misfit]:
    """Other numberings of the classes, which cost no pass."""
    labels, before = data.labels, predictions == data.labels
    if data.labels_by_name and all(map(str.isdecimal, data.names)):
        after = predictions == torch.tensor(list(map(int, data.names)))[labels]
        if clearly_more(before, after, errors=2):
            remedy = "if each folder's name were its label, and not its place among the sorted names"
            yield Misfit(float(after.float().mean()), f"{remedy}; say --class-names numbers")
            return
    # Each half is renumbered by what the other half suggests, since any few examples fit some numbering.
    after, moved = before.clone(), {}
    halves = [labels.argsort(stable=True)[start::2] for start in (0, 1)]
    for fitted, tried in halves, halves[::-1]:
        moved = _partners(labels[fitted], predictions[fitted])
        renumbered = [moved.get(label, -2 if label in moved.values() else label) for label in labels[tried].tolist()]
        after[tried] = predictions[tried] == torch.tensor(renumbered, dtype=torch.long)
    if moved and clearly_more(before, after, STANDARD_ERRORS) and after.float().mean() > _commonest_share(labels):
        label, output = min(moved.items())
        name = repr(data.names[label]) if label < len(data.names) else f"label {label}"
        cause = "" if data.names else ", so the cause is not normalization"
        remedy = f"with the classes in another order{cause}: the model takes {name} for its class {output}; {ADVICE}"
        yield Misfit(float(after.float().mean()), remedy)


def _partners(labels: Tensor, predictions: Tensor) -> dict[int, int]:
    """Labels that are paired with another output than their own, when the commonest pairs are taken first.

    A class that the data lacks must take most of a label's examples, since weak models have favourite mistakes.
    """
    width = int(predictions.max()) + 1 if len(labels) else 1
    pairs, counts = (labels * width + predictions)[predictions >= 0].unique(return_counts=True)
    partners: dict[int, int] = {}
    taken: set[int] = set()
    sizes = Counter(labels.tolist())
    for pair, count in torch.stack([pairs, counts], 1)[counts.argsort(descending=True, stable=True)].tolist():
        label, output = divmod(pair, width)
        if label not in partners and output not in taken and (output in sizes or 2 * count > sizes[label]):
            partners[label] = output
            taken.add(output)
    return {label: output for label, output in partners.items() if label != output}


def clearly_more(before: Tensor, after: Tensor, errors: float) -> bool:
    """McNemar's test."""
    gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
    return gained - lost > max(LEAST_GAIN * len(before), errors * math.sqrt(gained + lost))
