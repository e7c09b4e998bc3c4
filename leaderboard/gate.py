"""The CI gate: a model against a baseline that `evaluate` wrote."""

from pathlib import Path
from typing import Any

from torch import nn

from harness.data import Data, as_data, data_of
from harness.errors import InputError
from harness.evaluation import evaluate
from harness.record import PERTURBATIONS_FILE, RECORD_FILE, Record
from harness.result import Result, load_perturbations
from leaderboard.regression import Limits, Report, compare


def read_baseline(folder: Path) -> Record:
    if not (folder / RECORD_FILE).is_file():
        raise InputError(f"{folder} holds no {RECORD_FILE}; make a baseline with `epsboard evaluate --out {folder}`")
    baseline = Record.read(folder / RECORD_FILE)
    if not baseline.known_protocol:
        raise InputError(
            f"{folder} was measured by version {baseline.protocol_version} of {baseline.protocol}; upgrade epsboard"
        )
    return baseline


def check(
    model: nn.Module, folder: Path, data: Data | None, limits: Limits, seed: int | None = None
) -> tuple[Report, Result]:
    """Replay the baseline's adversarial examples, attack as it did, and compare."""
    baseline, stored = read_baseline(folder), folder / PERTURBATIONS_FILE
    data = data_of(baseline, data)
    result = evaluate(
        model,
        data,
        norm=baseline.threat.norm,
        eps=baseline.threat.eps,
        protocol=baseline.protocol,
        seed=baseline.seed if seed is None else seed,
        replay=load_perturbations(stored, data) if stored.exists() else None,
        allow_chance=True,  # a ruined model is a regression, not bad input
    )
    return compare(baseline, result.record, limits), result


def assert_no_regression(
    model: nn.Module, baseline: Path | str, images: Any = None, labels: Any = None, **limits: float
) -> None:
    """For pytest. Without images, the baseline's own data is loaded. `limits` are those of `Limits`."""
    __tracebackhide__ = True
    report, _ = check(model, Path(baseline), None if images is None else as_data(images, labels), Limits(**limits))
    if not report.passed:
        raise AssertionError(f"robustness regressed:\n{report}")
