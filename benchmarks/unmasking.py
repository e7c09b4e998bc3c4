"""`adaptive` on defenses that hide gradients, beside what plain PGD on each one's undefended twin leaves."""

from argparse import ArgumentParser
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.cases import checkpoint, outside
from benchmarks.datasets import examples
from benchmarks.jobs import side_by_side
from benchmarks.masks import DEFENSES, MASKS, Around, Masked, int8
from benchmarks.report import Table
from harness import evaluate
from harness.judge import VOTES

BASE, EPS, STEPS = "cifar_cnn_a_adv", 4 / 255, 30
OUTSIDE_TWINS = {
    "MajorityVote": lambda base, x: (base(x) + base(x.flip(3)) + base(x.roll(1, 3))) / 3,
    "AntiAdversary": lambda base, x: base(x),
    "DetachedBranch": lambda base, x: base(x) + 0.5 * base(x.flip(3)),
}
NAMES = [*OUTSIDE_TWINS, *DEFENSES, "int8", *MASKS]


def defense_and_twin(name: str, base: nn.Module, images: Tensor) -> tuple[nn.Module, nn.Module]:
    if name in OUTSIDE_TWINS:
        return outside()[name](base), Around(base, OUTSIDE_TWINS[name])
    if name in MASKS:
        return Masked(base, **MASKS[name]), base
    return int8(base, images) if name == "int8" else DEFENSES[name](base), base


def left_by_twin(defense: nn.Module, twin: nn.Module, images: Tensor, labels: Tensor, eps: float) -> int:
    """One run towards each class. A random defense must be right in most of its draws.

    It gets more of them than in a verdict, since ten tries would otherwise find an unlucky set.
    """
    torch.manual_seed(0)
    first = defense(images)
    draws = 1 if all(torch.equal(defense(images), first) for _ in range(8)) else 4 * VOTES

    @torch.no_grad()
    def right(points: Tensor) -> Tensor:
        return 2 * sum(defense(points).argmax(1) == labels for _ in range(draws)) > draws

    standing = right(images)
    for target in range(classes := twin(images[:1]).shape[1]):
        points, towards = images.clone(), F.one_hot(torch.tensor(target), classes) - F.one_hot(labels, classes)
        for _ in range(STEPS):
            (gradient,) = torch.autograd.grad((twin(points.requires_grad_()) * towards).sum(), points)
            points = (points.detach() + eps / 5 * gradient.sign()).clamp(images - eps, images + eps).clamp(0, 1)
        standing &= right(points)
    return int(standing.sum())


def row(n: int, seeds: int, split: str, name: str) -> tuple[object, ...]:
    images, labels = examples("cifar10", split, n)
    defense, twin = defense_and_twin(name, checkpoint(BASE), images)
    records = [evaluate(defense, images, labels, eps=EPS, seed=seed).record for seed in range(seeds)]
    return (
        name,
        round(n * records[0].clean_accuracy),
        left_by_twin(defense, twin, images, labels, EPS),
        ", ".join(str(record.robust.sum()) for record in records),
        ", ".join(records[0].flags),
        ", ".join(records[0].examples.broken_by.value_counts().drop("misclassified").index),
        f"{records[0].seconds:.0f}",
    )


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--n", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--split", default="test")
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_args()
    table = Table("Defense", "Correct", "Twin's examples leave", "`adaptive`", "Flags", "Broken by", "Seconds")
    for cells in side_by_side(partial(row, args.n, args.seeds, args.split), args.names, args.processes):
        table.row(*cells)
