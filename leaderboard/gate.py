"""The CI gate: a model against a baseline that `evaluate` wrote."""

import warnings
from pathlib import Path
from typing import Any

from torch import nn

from harness.data import Data, as_data, data_of
from harness.evaluation import evaluate
from harness.record import PERTURBATIONS_FILE
from harness.result import Result, load_perturbations
from harness.run import EOT_DRAWS
from leaderboard.baseline import Baseline
from leaderboard.regression import Limits, compare
from leaderboard.reports import Report


def check(
    model: nn.Module, folder: Path, data: Data | None, limits: Limits, seed: int | None = None, **options: Any
) -> tuple[Report, Result]:
    """Replay the baseline's adversarial examples, attack and certify as it did, and compare."""
    baseline, stored = Baseline.read(folder), folder / PERTURBATIONS_FILE
    record = baseline.record
    data = data_of(record, data)
    result = evaluate(
        model,
        data,
        norm=record.threat.norm,
        eps=record.threat.eps,
        protocol=record.protocol,
        seed=record.seed if seed is None else seed,
        replay=load_perturbations(stored, data) if stored.exists() else None,
        eot_draws=max(EOT_DRAWS, record.options.eot_draws or 0),
        certify="certified" in baseline.best or limits.floors["certified"] > 0,
        allow_chance=True,  # a ruined model is a regression, not bad input
        **options,
    )
    return compare(baseline, result.record, limits), result


def assert_no_regression(
    model: nn.Module, baseline: Path | str, images: Any = None, labels: Any = None, **limits: float | str
) -> None:
    """For pytest. Without images, the baseline's own data is loaded. `limits` are those of `Limits`."""
    __tracebackhide__ = True
    report, _ = check(model, Path(baseline), None if images is None else as_data(images, labels), Limits(**limits))
    if not report.passed:
        raise AssertionError(f"robustness regressed:\n{report}")
    for idle in (each for each in report.checks if not each.can_fail):
        warnings.warn(f"{idle.name}: {idle.detail}", stacklevel=2)
