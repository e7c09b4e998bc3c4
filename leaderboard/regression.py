"""Whether a new record is worse than its baseline, example by example."""

from dataclasses import replace

import numpy as np

from harness.errors import InputError, blamed_on
from harness.record import Record
from harness.statistics import paired_p
from leaderboard.baseline import Baseline, outcomes_of
from leaderboard.entry import superseded
from leaderboard.reports import Check, Report
from leaderboard.table import SIGNIFICANCE

# Where many examples change both ways, the test has little power; a drop of this many tolerances fails without it.
CERTAIN = 3
# A bare tolerance of this or more was most likely meant as points.
DOUBTFUL_TOLERANCE = 0.1


def _share(name: str, given: float | str) -> float:
    option, text = name.replace("_", "-"), str(given).strip()
    with blamed_on(f"{option} takes a fraction or a percentage"):
        number = float(text.removesuffix("%"))
    share = number / 100 if text.endswith("%") else number
    if name == "tolerance" and DOUBTFUL_TOLERANCE <= share == number <= 1:
        raise InputError(
            f"a tolerance of {text} is a fraction, and would let a drop of {100 * share:g} points pass; "
            f"write {text}% for {text} points, or {100 * share:g}% if you mean it"
        )
    if not 0 <= share <= 1:
        raise InputError(f"{option} is a fraction from 0 to 1 or a percentage, such as 0.03 or 3%, but is {text}")
    return share


class Limits:
    def __init__(
        self,
        tolerance: float | str = 0.005,
        min_clean: float | str = 0,
        min_robust: float | str = 0,
        min_certified: float | str = 0,
    ) -> None:
        """Each is a fraction, or text such as "40%"."""
        floors = {"clean": min_clean, "robust": min_robust, "certified": min_certified}
        self.tolerance = _share("tolerance", tolerance)
        self.floors = {kind: _share(f"min_{kind}", floor) for kind, floor in floors.items()}


def _regressed(lost: int, gained: int, n: int, tolerance: float) -> bool:
    drop = (lost - gained) / n
    certain = drop >= CERTAIN * tolerance and lost - gained > 2
    return drop > tolerance and (certain or float(paired_p(lost, gained)) < SIGNIFICANCE)


def paired_check(name: str, before: np.ndarray, after: np.ndarray, tolerance: float, floor: float) -> Check:
    lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
    evidence = f"{lost} lost, {gained} gained, p = {paired_p(lost, gained):.2g}; tolerance {100 * tolerance:g} points"
    detail = f"{before.mean():.2%} to {after.mean():.2%} ({evidence})"
    below = bool(after.mean() < floor)
    passed = not (below or _regressed(lost, gained, len(before), tolerance))
    return Check(name, passed, detail + (f", below the floor of {floor:.2%}" if below else ""))


def _against_accepted(kind: str, last: np.ndarray, best: np.ndarray, after: np.ndarray, limits: Limits) -> Check:
    """Against the best too, so that losses which pass one by one cannot add up."""
    name, floor = f"{kind} accuracy", limits.floors[kind]
    check = paired_check(name, last, after, limits.tolerance, floor)
    if best.sum() > last.sum():
        overall = paired_check(name, best, after, limits.tolerance, 0)
        check = Check(
            name, check.passed and overall.passed, f"{check.detail}; from the best accepted, {overall.detail}"
        )
    if not floor and not _regressed(int(best.sum()), 0, len(best), limits.tolerance):
        warning = f"this check can never fail: losing all of the baseline's {best.mean():.2%} would be tolerated"
        check = replace(check, detail=f"{check.detail}; {warning}", can_fail=False)
    return check


def _across_versions(
    baseline: Baseline, record: Record, limits: Limits, checks: list[Check], older: str
) -> list[Check]:
    """The attack has grown stronger, so a pass stands, but a loss of robustness need not be the model's."""
    stale = f"the baseline was measured by {older}"
    remedy = f"measure the baseline's model again, with `epsboard evaluate --out {baseline.folder} --overwrite`"
    failed = {check.name for check in checks if not check.passed}
    doubtful = failed & {"robust accuracy", "gradient masking"}
    same = (record.model, record.predictions) == (baseline.record.model, baseline.record.predictions)
    if same and failed and failed == doubtful and record.robust_accuracy >= limits.floors["robust"]:
        found = f"{record.robust_accuracy:.2%} robust, not {baseline.record.robust_accuracy:.2%}"
        raise InputError(f"no verdict: {stale}. The weights are the same, and that finds {found}; {remedy}")
    advice = f"the model may not be to blame; to find out, {remedy}" if doubtful else "--update renews it"
    return [*checks, Check("protocol version", True, f"{stale}; {advice}", can_fail=False)]


def compare(baseline: Baseline, record: Record, limits: Limits) -> Report:
    last, nothing = outcomes_of(baseline.record), np.zeros(record.n, bool)
    checks = [
        _against_accepted(kind, last.get(kind, nothing), baseline.best.get(kind, nothing), after, limits)
        for kind, after in outcomes_of(record).items()
    ]
    new_flags = sorted(record.masking_flags - baseline.record.masking_flags)
    detail = f"new flags: {', '.join(new_flags)}" if new_flags else "no new flags"
    checks.append(Check("gradient masking", not new_flags, detail))
    if older := superseded(baseline.record.protocol, baseline.record.protocol_version):
        checks = _across_versions(baseline, record, limits, checks, older)
    if baseline.record.options.surrogate:
        detail = "the baseline was also attacked through a surrogate; its examples were replayed, but no new ones made"
        checks.append(Check("surrogate", True, detail, can_fail=False))
    return Report(record, checks)
