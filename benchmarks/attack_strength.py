"""Which examples our protocols miss or gain against AutoAttack, case by case.

Arguments are a protocol, then parts of case names. The peer's outcomes are reused from earlier runs, and so are
the rows that `epsboard reproduce` has left in runs/demo.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.cases import (
    DEEP_CASE,
    FURTHER_CASES,
    IMAGENET_CASE,
    TUNING_MODELS,
    Case,
    checkpoint,
    digits,
    reference_cases,
    reference_robust,
)
from benchmarks.masks import MASKS, Masked
from benchmarks.peer import peer_outcome
from benchmarks.report import Table
from harness import evaluate
from harness.hardware import best_device
from harness.record import Record
from zoo import load
from zoo.card import pretrained_names


def rivals() -> Iterator[tuple[Case, Callable[[], np.ndarray]]]:
    """Each case, with the examples that AutoAttack leaves robust."""
    for case in reference_cases():
        yield case, partial(reference_robust, case)
    for case in *FURTHER_CASES, DEEP_CASE:
        yield case, lambda case=case: np.array(peer_outcome(case)["robust"])
    # The peer needs minutes for each survivor here, so our own `autoattack` stands in, as it does for the zoo.
    yield (
        IMAGENET_CASE,
        lambda: evaluate(*IMAGENET_CASE.load(), eps=IMAGENET_CASE.eps, protocol="autoattack").record.robust,
    )
    for name in pretrained_names():
        if (row := Path("results", name, "autoattack/result.json")).exists():
            case = Case(f"zoo-{name}", "Linf", "8/255", 1000, partial(load, name))
            yield case, lambda row=row: Record.read(row).robust
    for row in sorted(Path("runs/demo/results").glob("*/autoattack/result.json")):
        folder = row.parents[1]
        case = Case(f"demo-{folder.name}", "Linf", "0.15", 400, partial(load, folder / "model"), digits)
        yield case, lambda row=row: Record.read(row).robust
    # A masked model is held to what AutoAttack finds without the mask.
    unmasked = next(case for case in reference_cases() if case.name == "cifar_cnn_a_adv-Linf-2of255")
    for name, mask in MASKS.items():
        case = replace(
            unmasked, model=f"mask-{name}", n=50, build=lambda mask=mask: Masked(checkpoint("cifar_cnn_a_adv"), **mask)
        )
        yield case, lambda: reference_robust(unmasked)[:50]


def main(protocol: str = "adaptive", *patterns: str) -> None:
    table = Table("Case", "Held out", "n", "AutoAttack", f"`{protocol}`", "Missed", "Gained", "Flags")
    for case, rival in rivals():
        if patterns and not any(pattern in case.name for pattern in patterns):
            continue
        model, images, labels = case.load()
        record = evaluate(model, images, labels, case.norm, case.eps, protocol, device=best_device()).record
        ours, theirs = record.robust, rival()
        held_out = "" if case.model in TUNING_MODELS or case.model.startswith(("mask", "demo")) else "yes"
        table.row(
            case.name,
            held_out,
            case.n,
            theirs.sum(),
            ours.sum(),
            (ours & ~theirs).sum(),
            (theirs & ~ours).sum(),
            ", ".join(record.flags),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
