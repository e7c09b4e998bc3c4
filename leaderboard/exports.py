"""The table as CSV, Markdown and LaTeX. Whatever a submitter wrote stays text in each."""

import re
from collections.abc import Callable, Iterator, Sequence

import pandas as pd

from harness.threat import Threat
from leaderboard.entry import superseded
from leaderboard.study import Study
from leaderboard.table import sections
from zoo.methods import FAMILIES
from zoo.recipes import SCALES

HEADINGS = ("Method", "Standard accuracy", "Robust accuracy", "Extra data")
LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
} | {c: "\\" + c for c in "&%$#_{}"}


def percent(fraction: float | None) -> str:
    return "" if fraction is None or pd.isna(fraction) else f"{100 * fraction:.2f}"


def by_family(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """As in the review's Table 1: by family, then by robust accuracy."""
    present = set(table["family"])
    for family in [*(f for f in FAMILIES if f in present), *sorted(present - set(FAMILIES))]:
        yield (family, table[table["family"] == family].sort_values("robust_accuracy", ascending=False, kind="stable"))


def to_csv(table: pd.DataFrame) -> str:
    def inert(cell: object) -> object:
        # Spreadsheets run a cell that starts with one of these.
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    return table.map(inert).to_csv(index=False, lineterminator="\n")


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#!:@])", r"\\\1", " ".join(text.split()))


def markdown_rows(rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def _latex_text(text: str) -> str:
    return "".join(LATEX.get(character, character) for character in " ".join(text.split()))


def _cells(rows: pd.DataFrame) -> Iterator[list[str]]:
    for row in rows.to_dict("records"):
        method = row["title"] + (f" ({row['paper']})" if row["paper"] else "")
        method += f" [{row['caveat']}]" if row.get("caveat") else ""
        robust = percent(row["robust_accuracy"]) + (f" (flagged {row['flags']})" if row["flags"] else "")
        yield [method, percent(row["clean_accuracy"]), robust, row["extra_data"]]


def _markdown_table(table: pd.DataFrame) -> str:
    rows: list[Sequence[str]] = [HEADINGS]
    for family, members in by_family(table):
        rows += [
            [f"**{markdown_text(family)}**", "", "", ""],
            *([*map(markdown_text, cells)] for cells in _cells(members)),
        ]
    return markdown_rows(rows)


def _latex_table(table: pd.DataFrame) -> str:
    lines = [r"\begin{tabular}{lrrl}", r"\toprule", " & ".join(HEADINGS) + r" \\"]
    for family, members in by_family(table):
        lines += [r"\midrule", rf"\multicolumn{{4}}{{l}}{{\textsc{{{_latex_text(family)}}}}} \\"]
        lines += [" & ".join(map(_latex_text, cells)) + r" \\" for cells in _cells(members)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _caption(section: pd.DataFrame) -> str:
    first = section.iloc[0]
    scale = f"{first['scale']} scale" if first["scale"] in SCALES else first["scale"] or "submitted"
    threat = Threat(norm=first["norm"], eps=first["eps"])
    return f"{first['data']}, {threat}, n={first['n']}, {scale}, adaptive version {first['protocol_version']}"


def _each_section(table: pd.DataFrame, heading: Callable[[str], str], body: Callable[[pd.DataFrame], str]) -> str:
    parts = sections(table)
    captioned = len(parts) > 1 or any(superseded("adaptive", version) for version in table["protocol_version"])
    return "\n".join((heading(_caption(part)) if captioned else "") + body(part) for part in parts)


def to_markdown(table: pd.DataFrame) -> str:
    return _each_section(table, lambda text: f"{markdown_text(text)}:\n\n", _markdown_table)


def to_latex(table: pd.DataFrame) -> str:
    return _each_section(table, lambda text: f"% {_latex_text(text)}\n", _latex_table)


def study_to_markdown(study: Study) -> str:
    rows = [["", *study.table.columns]]
    for name, accuracies in study.accuracies.items():
        flags = ", ".join(study.flags.get(name, ()))
        rows.append([name + (f" (flagged {flags})" if flags else ""), *map(percent, accuracies.values())])
    if study.effects:
        rows = [[*study.effects[0].cells], *([*effect.cells.values()] for effect in study.effects)]
    return markdown_rows([[*map(markdown_text, row)] for row in rows])


FORMATS = {"csv": to_csv, "markdown": to_markdown, "latex": to_latex}
