"""Whether a new record is worse than its baseline, example by example."""

from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np

from harness.errors import InputError
from harness.record import Record
from harness.statistics import paired_p
from leaderboard.exports import markdown_rows, markdown_text
from leaderboard.table import SIGNIFICANCE

# Where many examples change both ways, the test has little power; a drop of this many tolerances fails without it.
CERTAIN = 3


@dataclass(frozen=True)
class Limits:
    tolerance: float = 0.005
    min_clean: float = 0.0
    min_robust: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value <= 1:
                raise InputError(
                    f"{name.replace('_', '-')} is a fraction from 0 to 1, such as 0.3 for 30%, but is {value}"
                )


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Report:
    record: Record
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def __str__(self) -> str:
        return "\n".join(f"{'pass' if check.passed else 'FAIL'}  {check.name}: {check.detail}" for check in self.checks)

    def markdown(self) -> str:
        rows = [
            [check.name, "pass" if check.passed else "**FAIL**", markdown_text(check.detail)] for check in self.checks
        ]
        heading = f"## Robustness check {'passed' if self.passed else 'failed'}"
        table = markdown_rows([["Check", "Outcome", "Detail"], *rows])
        return f"{heading}\n\n{markdown_text(str(self.record))}\n\n{table}"

    def junit(self) -> str:
        failures = sum(not check.passed for check in self.checks)
        suite = ElementTree.Element("testsuite", name="epsboard", tests=str(len(self.checks)), failures=str(failures))
        for check in self.checks:
            case = ElementTree.SubElement(suite, "testcase", classname="epsboard.check", name=check.name)
            ElementTree.SubElement(case, "system-out" if check.passed else "failure").text = check.detail
        return ElementTree.tostring(suite, encoding="unicode") + "\n"


def paired_check(name: str, before: np.ndarray, after: np.ndarray, tolerance: float, floor: float) -> Check:
    lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
    drop, p = (lost - gained) / len(before), float(paired_p(lost, gained))
    regressed = drop > tolerance and (p < SIGNIFICANCE or (drop >= CERTAIN * tolerance and lost - gained > 2))
    evidence = f"{lost} lost, {gained} gained, p = {p:.2g}; tolerance {100 * tolerance:g} points"
    detail = f"{before.mean():.2%} to {after.mean():.2%} ({evidence})"
    below = bool(after.mean() < floor)
    return Check(name, not (regressed or below), detail + (f", below the floor of {floor:.2%}" if below else ""))


def compare(baseline: Record, record: Record, limits: Limits) -> Report:
    new_flags = sorted(record.masking_flags - baseline.masking_flags)
    checks = [
        paired_check(
            "clean accuracy", baseline.clean_correct, record.clean_correct, limits.tolerance, limits.min_clean
        ),
        paired_check("robust accuracy", baseline.robust, record.robust, limits.tolerance, limits.min_robust),
        Check("gradient masking", not new_flags, f"new flags: {', '.join(new_flags)}" if new_flags else "no new flags"),
    ]
    return Report(record, checks)
