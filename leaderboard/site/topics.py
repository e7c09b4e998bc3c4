"""How each study is presented. Every figure in a page's words comes from the study."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from leaderboard.site.drawing import Line, Mark, Plot
from leaderboard.site.plots import ACCURACY, NEUTRAL, ROBUST, STANDARD, curve, learning_curves
from leaderboard.study import Study

Shown = tuple[str, list[Plot]]  # the outcome in a sentence, and the plots


@dataclass(frozen=True)
class Presentation:
    title: str
    question: str
    method: str
    show: Callable[[Study], Shown]


def _masking(study: Study) -> Shown:
    plots = [
        Plot(
            f"{name}, on training data",
            ("Epoch", ACCURACY),
            lines=[
                Line(label, curve(pd.DataFrame(log), f"train_{attack}"), colour)
                for colour, (attack, label) in enumerate({"clean": "clean", "pgd": "PGD-10", "fgsm": "FGSM"}.items())
            ],
        )
        for name, log in study.logs.items()
    ]
    name, row = next(iter(study.accuracies.items()))
    return (
        f"{name} scores {row['FGSM']:.1%} under the attack that it trained on, and is {row['Robust']:.1%} robust.",
        plots,
    )


def _overfitting(study: Study) -> Shown:
    best, last = study.table["Robust"]
    plots = [learning_curves(pd.DataFrame(log), error=True) for log in study.logs.values()]
    return f"The best epoch on validation data is {best:.1%} robust on test data, and the last {last:.1%}.", plots


def _path(rows: pd.DataFrame, x: str, y: str, caption: str, titles: tuple[str, str]) -> Plot:
    marks = [Mark(str(name), (100 * row[x], 100 * row[y])) for name, row in rows.iterrows()]
    return Plot(caption, titles, marks, [Line("", [mark.at for mark in marks], NEUTRAL, dashed=True)])


def _tradeoff(study: Study) -> Shown:
    rows = study.table
    first, last = rows.iloc[0], rows.iloc[-1]
    outcome = (
        f"From {first.name} to {last.name}, standard accuracy goes from {first['Standard']:.1%} to "
        f"{last['Standard']:.1%}, and robust accuracy from {first['Robust']:.1%} to {last['Robust']:.1%}."
    )
    return outcome, [_path(rows, "Standard", "Robust", "Clean against robust", (STANDARD, ROBUST))]


def _transfer(study: Study) -> Shown:
    clean, attacked = study.table.to_numpy()[0], study.table.to_numpy()[1:]
    lost, own = clean - attacked, np.eye(len(attacked), dtype=bool)
    outcome = (
        f"A model's own examples cost it a median of {100 * np.median(lost[own]):.1f} points, "
        f"and another model's {100 * np.median(lost[~own]):.1f}."
    )
    return outcome, []


def _soups(study: Study) -> Shown:
    rows, union = study.table, study.table["All norms"]
    plots = []
    for other, absent in ("L1", "L2"), ("L2", "L1"):
        pair = rows[~rows.index.str.contains(absent)]
        titles = "Robust in Linf, %", f"Robust in {other}, %"
        plots += [_path(pair, "Linf", other, f"From Linf to {other}", titles)] * (len(pair) > 1)
    single = union[~union.index.str.contains("+", regex=False)]
    mixed = union.drop(single.index)
    outcome = (
        f"Against all three norms at once, the mixtures reach {mixed.min():.1%} to {mixed.max():.1%}, "
        f"and their ingredients {single.min():.1%} to {single.max():.1%}."
    )
    return outcome, plots


def _claims(study: Study) -> Shown:
    verdicts = Counter(effect.verdict for effect in study.effects)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    ranks = study.rank_correlation
    agreement = "" if ranks is None else f" The rank correlation with Table 1 is {ranks:.2f}."
    return f"At {study.scale} scale: {counts}.{agreement}", []


PRESENTATIONS = {
    "claims": Presentation(
        "The review's claims",
        "Which of them hold when the methods share a network, data and tuning budget?",
        "An effect is the difference between two rows' robust accuracies, each a mean over its seeds. Its interval "
        "covers the choice of test images and, where rows have several seeds, the luck of training. A claim is "
        "supported if the whole interval lies above 0, and contradicted if it lies below. A cheaper method may lose "
        "2 points, and its cost is its training FLOPs as a share of the other row's. A verdict is about this scale, "
        "and not about the papers' own.",
        _claims,
    ),
    "masking": Presentation(
        "Gradient masking",
        "Can a model learn to defeat its training attack without becoming robust?",
        "One network is trained by FGSM, and one by N-FGSM, which adds noise before the same step. A model has "
        "collapsed when its FGSM accuracy climbs while its PGD accuracy falls. The checklist then asks whether "
        "attacks that follow its gradients can still be trusted.",
        _masking,
    ),
    "overfitting": Presentation(
        "Robust overfitting",
        "Does more training make a model less robust?",
        "PGD-AT runs with a learning rate that drops tenfold at half and at three quarters of the run, as in "
        "Figure 2 of the review (Rice et al., 2020). The best epoch is chosen by PGD-10 on validation data, and "
        "only then are both checkpoints attacked on test data.",
        _overfitting,
    ),
    "tradeoff": Presentation(
        "Accuracy against robustness",
        "What does robustness cost in standard accuracy?",
        "TRADES adds beta times a robustness term to the clean loss. Each row is a run that differs only in beta.",
        _tradeoff,
    ),
    "transfer": Presentation(
        "Transferability",
        "Do examples that are made on one model fool another?",
        "Each row's model makes examples by PGD-20, and each column's model classifies them. A cell is the share of "
        "the test examples that the column gets right both before and after. The diagonal is a white-box attack. "
        "These figures measure transfer, and overstate robustness.",
        _transfer,
    ),
    "soups": Presentation(
        "Soups across norms",
        "Can a mean of weights trade one norm's robustness for another's?",
        "A model that PGD-AT trained in Linf is fine-tuned in L2 and in L1. Each row is a weighted mean of the three "
        "sets of weights (Croce et al., 2023), with no further training. The last column counts the examples that "
        "withstand every norm.",
        _soups,
    ),
}
