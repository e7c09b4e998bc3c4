"""Plots as coordinates. A template draws them as inline SVG, which follows the page's colours."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import pandas as pd

LEFT, RIGHT, TOP, BOTTOM = 48, 470, 14, 270
MAX_LABELS = 30

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]
    start: float
    end: float

    @classmethod
    def spanning(cls, title: str, values: Iterable[float], start: float, end: float) -> "Axis":
        values = list(values)
        low, high = min(values), max(max(values), min(values) + 1)
        power = 10 ** math.floor(math.log10((high - low) / 6))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= high - low)
        return cls(
            title, [step * tick for tick in range(math.floor(low / step), math.ceil(high / step) + 1)], start, end
        )

    def place(self, value: float) -> float:
        return round(
            self.start + (self.end - self.start) * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1
        )


@dataclass(frozen=True)
class Plot:
    caption: str
    x: Axis
    y: Axis
    marks: dict[str, Point] = field(default_factory=dict)
    lines: dict[str, list[Point]] = field(default_factory=dict)

    @property
    def labelled(self) -> set[str]:
        """The marks whose names fit without covering another."""
        taken: dict[str, Point] = {}
        for name, (x, y) in list(self.marks.items())[:MAX_LABELS]:
            at = self.x.place(x), self.y.place(y)
            if all(abs(at[1] - other[1]) > 11 or abs(at[0] - other[0]) > 65 for other in taken.values()):
                taken[name] = at
        return set(taken)


def _plot(caption: str, titles: tuple[str, str], marks: dict[str, Point], lines: dict[str, list[Point]]) -> Plot:
    xs, ys = zip(*marks.values(), *(point for line in lines.values() for point in line), strict=True)
    return Plot(
        caption, Axis.spanning(titles[0], xs, LEFT, RIGHT), Axis.spanning(titles[1], ys, BOTTOM, TOP), marks, lines
    )


def of_board(rows: pd.DataFrame) -> list[Plot]:
    def marks(rows: pd.DataFrame, xs: "pd.Series[float]") -> dict[str, Point]:
        return dict(zip(rows["name"], zip(xs, 100 * rows["robust_accuracy"], strict=True), strict=True))

    robust = "Robust accuracy, %"
    plots = [
        _plot("Clean against robust", ("Standard accuracy, %", robust), marks(rows, 100 * rows["clean_accuracy"]), {})
    ]
    if len(timed := rows.dropna(subset="train_seconds")):
        costs = marks(timed, timed["train_seconds"])
        frontier: list[Point] = []
        for point in sorted(costs.values()):
            frontier += [point] if not frontier or point[1] > frontier[-1][1] else []
        plots.append(_plot("Robustness against cost", ("Training, seconds", robust), costs, {"frontier": frontier}))
    return plots


def learning_curves(log: pd.DataFrame) -> Plot | None:
    if len(log) < 2:
        return None
    lines = {
        f"{split}, {label}": list(zip(log["epoch"], 100 * log[f"{split}_{attack}"], strict=True))
        for split in ("validation", "train")
        for attack, label in (("clean", "clean"), ("pgd", "PGD-10"))
    }
    return _plot("Learning curves", ("Epoch", "Accuracy, %"), {}, lines)
