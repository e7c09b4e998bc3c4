"""What the site's plots show."""

from collections.abc import Iterator, Sequence

import pandas as pd

from leaderboard.entry import OURS, Scored
from leaderboard.site.drawing import Line, Mark, Plot, Point
from zoo.methods import FAMILIES

ROBUST, STANDARD, ACCURACY = "Robust accuracy, %", "Standard accuracy, %", "Accuracy, %"
NEUTRAL = len(FAMILIES)
CROWD = 12  # with more marks than this, those far behind are left out so that the rest can be told apart
MAX_COST_PLOTS = 2
MAX_CURVES = 7


def colour_of(family: str) -> int:
    return FAMILIES.index(family) if family in FAMILIES else NEUTRAL


def _label(name: str, caveat: str) -> str:
    return f"{name} (ours)" if OURS in caveat else name


def _scatter(rows: pd.DataFrame, xs: "pd.Series[float]") -> tuple[list[Mark], str]:
    floor = 0.8 * rows["robust_accuracy"].median() if len(rows) > CROWD else 0
    shown = rows[rows["robust_accuracy"] >= floor]
    marks = [
        Mark(_label(name, caveat), (x, 100 * robust), colour_of(family))
        for name, caveat, family, robust, x in zip(
            shown["name"], shown["caveat"], shown["family"], shown["robust_accuracy"], xs[shown.index], strict=True
        )
    ]
    return marks, f"Not shown: {len(rows) - len(shown)} below {floor:.0%} robust." if len(shown) < len(rows) else ""


def _frontier(points: Sequence[Point]) -> list[Point]:
    """The best accuracy that each budget buys, as steps."""
    steps: list[Point] = []
    for cost, accuracy in sorted(points):
        if not steps or accuracy > steps[-1][1]:
            steps += [*([(cost, steps[-1][1])] if steps else []), (cost, accuracy)]
    return steps


def of_section(rows: pd.DataFrame, entries: dict[str, Scored]) -> Iterator[Plot]:
    marks, note = _scatter(rows, 100 * rows["clean_accuracy"])
    yield Plot("Clean against robust", (STANDARD, ROBUST), marks, note=note)
    timed = rows[rows["train_seconds"] > 0]
    # Seconds on different machines are not one scale.
    for hardware in timed["hardware"].value_counts().index[:MAX_COST_PLOTS]:
        marks, note = _scatter(timed[timed["hardware"] == hardware], timed["train_seconds"])
        frontier = Line("frontier", _frontier([mark.at for mark in marks]), NEUTRAL, dashed=True)
        note = f"Trained on {hardware or 'hardware that is not stated'}. {note}"
        yield Plot("Robustness against cost", ("Training, seconds", ROBUST), marks, [frontier], note, logarithmic=True)
    profiled = rows[[bool(entries[name].profile) for name in rows["name"]]]
    leaders = profiled.drop_duplicates("family") if len(profiled) > MAX_CURVES else profiled
    if len(leaders):
        note = "The leader of each family." if len(leaders) < len(profiled) else ""
        yield over_eps([entries[name] for name in leaders["name"][:MAX_CURVES]], note)


def over_eps(entries: Sequence[Scored], note: str = "") -> Plot:
    unit = 255 if entries[0].main.threat.eps_text.endswith("/255") else 1
    colours = [colour_of(scored.entry.details.family) for scored in entries]
    lines = [
        Line(_label(scored.entry.name, scored.entry.caveat), [(unit * eps, 100 * a) for eps, a in scored.curve], colour)
        for scored, colour in zip(
            entries, colours if len(set(colours)) == len(colours) else range(MAX_CURVES), strict=False
        )
    ]
    return Plot("Accuracy over eps", ("eps, in 255ths" if unit > 1 else "eps", ROBUST), lines=lines, note=note)


def curve(log: pd.DataFrame, column: str, error: bool = False) -> list[Point]:
    return list(zip(log["epoch"], 100 * (1 - log[column] if error else log[column]), strict=True))


def learning_curves(log: pd.DataFrame, error: bool = False) -> Plot:
    lines = [
        Line(f"{split}, {label}", curve(log, f"{split}_{attack}", error), colour, dashed=split == "train")
        for split in ("validation", "train")
        for colour, (attack, label) in enumerate({"clean": "clean", "pgd": "PGD-10"}.items())
    ]
    return Plot("Learning curves", ("Epoch", "Error, %" if error else ACCURACY), lines=lines)
