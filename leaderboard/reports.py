"""The gate's verdict, as text, Markdown and JUnit XML."""

import re
from dataclasses import dataclass
from xml.etree import ElementTree

from harness.record import Record
from leaderboard.exports import markdown_rows, markdown_text


def _junit(cases: list[tuple[str, str, str]]) -> str:
    """Each case is its name, the tag of its outcome, and the detail."""
    tags = [tag for _, tag, _ in cases]
    counts = {"tests": len(tags), "failures": tags.count("failure"), "errors": tags.count("error"), "skipped": 0}
    suite = ElementTree.Element("testsuite", {"name": "epsboard"} | {key: str(n) for key, n in counts.items()})
    for name, tag, detail in cases:
        case = ElementTree.SubElement(suite, "testcase", classname="epsboard.check", name=name)
        ElementTree.SubElement(case, tag).text = re.sub(r"[\x00-\x1f]", " ", detail)  # XML has no control characters
    return ElementTree.tostring(suite, encoding="unicode") + "\n"


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    can_fail: bool = True

    @property
    def outcome(self) -> str:
        return "FAIL" if not self.passed else "pass" if self.can_fail else "note"


@dataclass(frozen=True)
class Report:
    record: Record
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def __str__(self) -> str:
        return "\n".join(f"{check.outcome}  {check.name}: {check.detail}" for check in self.checks)

    def markdown(self) -> str:
        rows = [
            [check.name, check.outcome if check.passed else "**FAIL**", markdown_text(check.detail)]
            for check in self.checks
        ]
        heading = f"## Robustness check {'passed' if self.passed else 'failed'}"
        table = markdown_rows([["Check", "Outcome", "Detail"], *rows])
        return f"{heading}\n\n{markdown_text(str(self.record))}\n\n{table}"

    def junit(self) -> str:
        return _junit(
            [(check.name, "system-out" if check.passed else "failure", check.detail) for check in self.checks]
        )


@dataclass(frozen=True)
class NoVerdict:
    """What the reports say while the check runs, and if it ends in an error."""

    cause: str = "It was stopped, or its options were refused."

    def markdown(self) -> str:
        return f"## Robustness check did not finish\n\n{markdown_text(self.cause)}\n"

    def junit(self) -> str:
        return _junit([("the check finishes", "error", self.cause)])
