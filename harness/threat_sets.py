"""Robustness over several radii, or against several norms at once."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from harness.data import as_data
from harness.errors import InputError
from harness.evaluation import evaluate
from harness.replay import by_position
from harness.result import Result
from harness.subject import Model
from harness.threat import Threat


@dataclass(frozen=True)
class ResultSet:
    results: list[Result]

    @property
    def table(self) -> pd.DataFrame:
        """A row per threat model."""
        return pd.DataFrame(
            result.record.threat.model_dump()
            | result.record.model_dump(include={"clean_accuracy", "robust_accuracy", "flags"})
            for result in self.results
        )

    @property
    def robust(self) -> np.ndarray:
        """Whether each example withstands every threat model."""
        return np.asarray(np.all([result.record.robust for result in self.results], axis=0))

    @property
    def robust_accuracy(self) -> float:
        return float(self.robust.mean())

    @property
    def flags(self) -> list[str]:
        return sorted({flag for result in self.results for flag in result.flags})


def evaluate_threats(model: Model, images: Any, labels: Any, threats: Sequence[Threat], **options: Any) -> ResultSet:
    """Within a norm, radii run upwards, and what fell at one is only replayed at the next.

    Takes the options of `evaluate`. With `out`, each threat model gets a folder in it.
    """
    if not threats:
        raise InputError("no eps was given")
    data, out, outside = as_data(images, labels), options.pop("out", None), options.pop("replay", None)
    for threat in threats:
        threat.check_fits(data.pixels[0].numel())
    results: list[Result] = []
    for threat in sorted(set(threats), key=lambda threat: (threat.norm, threat.eps)):
        fallen = results[-1].found if results and results[-1].record.threat.norm == threat.norm else {}
        # Not a copy, since these may be too many for memory.
        replay = ChainMap[int, Tensor](fallen, {} if outside is None else by_position(outside))  # type: ignore[arg-type]
        folder = out and Path(out) / threat.slug
        results.append(evaluate(model, data, norm=threat.norm, eps=threat.eps, replay=replay, out=folder, **options))
    return ResultSet(results)


def evaluate_curve(
    model: Model, images: Any, labels: Any = None, norm: str = "Linf", *, eps: Sequence[float | str], **options: Any
) -> ResultSet:
    """Robust accuracy at each radius, in `.table`. It never rises with eps."""
    return evaluate_threats(model, images, labels, [Threat.parse(norm, radius) for radius in eps], **options)


def evaluate_union(
    model: Model, images: Any, labels: Any = None, *, eps: Mapping[str, float | str], **options: Any
) -> ResultSet:
    """The per-example worst case over a radius for each norm, in `.robust_accuracy`."""
    return evaluate_threats(model, images, labels, [Threat.parse(*pair) for pair in eps.items()], **options)
