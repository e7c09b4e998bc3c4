"""Plots as coordinates. A template draws them as inline SVG, which follows the page's colours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

LEFT, RIGHT, TOP, BOTTOM = 48, 488, 14, 290
MAX_LABELS = 40
MAX_LABEL_LENGTH = 16
LETTER_WIDTH, LINE_HEIGHT, DOT = 5.6, 10, 4

Point = tuple[float, float]
Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    start: float
    end: float
    logarithmic: bool = False

    @classmethod
    def spanning(cls, values: Sequence[float], start: float, end: float, logarithmic: bool = False) -> "Axis":
        low, high = min(values), max(values)
        if logarithmic:
            powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 2)
            ticks = [factor * 10.0**power for power in powers for factor in ((1, 2, 5) if len(powers) < 5 else (1,))]
            first, last = max(t for t in ticks if t <= low), min(t for t in ticks if t > high)
            return cls([tick for tick in ticks if first <= tick <= last], start, end, True)
        high += high == low
        power = 10 ** math.floor(math.log10((high - low) / 6))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 6 >= high - low)
        return cls([step * tick for tick in range(math.floor(low / step), math.ceil(high / step) + 1)], start, end)

    def place(self, value: float) -> float:
        first, last, at = map(math.log if self.logarithmic else float, (self.ticks[0], self.ticks[-1], value))
        return round(self.start + (self.end - self.start) * (at - first) / (last - first), 1)


@dataclass(frozen=True)
class Mark:
    name: str
    at: Point
    colour: int = 0


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[Point]
    colour: int = 0
    dashed: bool = False


def _overlap(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


@dataclass(frozen=True)
class Plot:
    caption: str
    titles: tuple[str, str]
    marks: Sequence[Mark] = ()
    lines: Sequence[Line] = ()
    note: str = ""
    logarithmic: bool = False  # in x

    @cached_property
    def axes(self) -> tuple[Axis, Axis]:
        xs, ys = zip(*(m.at for m in self.marks), *(point for line in self.lines for point in line.points), strict=True)
        return Axis.spanning(xs, LEFT, RIGHT, self.logarithmic), Axis.spanning(ys, BOTTOM, TOP)

    def place(self, point: Point) -> Point:
        return self.axes[0].place(point[0]), self.axes[1].place(point[1])

    @property
    def labels(self) -> list[tuple[str, float, float]]:
        """Text, left and baseline, for each mark whose name fits beside it without covering anything."""
        dots = [self.place(mark.at) for mark in self.marks]
        taken: list[Box] = [(x - DOT, y - DOT, x + DOT, y + DOT) for x, y in dots]
        labels = []
        for mark, (x, y) in zip(self.marks[:MAX_LABELS], dots, strict=False):
            text = mark.name if len(mark.name) <= MAX_LABEL_LENGTH else mark.name[: MAX_LABEL_LENGTH - 1] + "…"
            width, gap = LETTER_WIDTH * len(text), DOT + 2
            beside = [(left, y + rise) for rise in (5, -2, 12) for left in (x + gap, x - gap - width)]
            for left, bottom in [
                *beside[:2],
                (x - width / 2, y - gap),
                (x - width / 2, y + gap + LINE_HEIGHT),
                *beside[2:],
            ]:
                box = left, bottom - LINE_HEIGHT, left + width, bottom
                if left > LEFT and box[2] < RIGHT + 12 and bottom < BOTTOM and not any(_overlap(box, b) for b in taken):
                    taken.append(box)
                    labels.append((text, round(left, 1), round(bottom - 1.5, 1)))
                    break
        return labels
