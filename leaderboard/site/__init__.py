"""The static site. It opens from disk, loads nothing from elsewhere, and reads without JavaScript."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from harness.errors import InputError, blamed_on
from harness.record import FLAGS
from harness.storage import write_text
from leaderboard import exports, table
from leaderboard.entry import Scored, superseded
from leaderboard.published import TABLE_1_SOURCE, table_1
from leaderboard.site import plots
from leaderboard.site.figures import Example
from leaderboard.site.topics import PRESENTATIONS
from leaderboard.study import STUDIES_FOLDER, Study
from zoo.card import LOG_FILE
from zoo.recipes import SCALES

MARKER = ".epsboard-site"
EXTENSIONS = {"csv": "csv", "markdown": "md", "latex": "tex"}

Examples = Mapping[str, Sequence[Example]]


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__name__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"percent": exports.percent, "shell": shlex.join, "colour": plots.colour_of}
    templates.tests |= {"known": pd.notna, "web_address": lambda url: url.startswith(("https://", "http://"))}
    templates.globals |= {"by_family": exports.by_family, "FLAGS": FLAGS, "SCALES": SCALES, "EXTENSIONS": EXTENSIONS}
    templates.globals["superseded"] = superseded
    return templates


def _entry_facts(scored: Scored) -> dict[str, Any]:
    labels, log = np.array(scored.main.labels), scored.folder / LOG_FILE
    shown = [plots.over_eps([scored])] if scored.profile else []
    with blamed_on(f"cannot read {log}"):
        if log.exists() and len(epochs := pd.read_csv(log)) > 1:
            shown.insert(0, plots.learning_curves(epochs))
            _ = shown[0].axes  # so that a bad value is blamed on this file
    classes, members = np.unique(labels, return_inverse=True)
    shares = (
        np.bincount(members, right) / np.bincount(members) for right in (scored.main.clean_correct, scored.robust)
    )
    return {
        "plots": shown,
        "classes": zip(map(scored.main.data.class_name, classes), *shares, strict=True),
        "attacks": {
            name: Counter(filter(None, record.broken_by)).most_common() for name, record in scored.records.items()
        },
    }


def _study_facts(study: Study) -> dict[str, Any]:
    presentation = PRESENTATIONS[study.topic]
    with blamed_on(f"{STUDIES_FOLDER}/{study.topic}.json is damaged"):
        outcome, shown = presentation.show(study)
    return {"study": study, "about": presentation, "outcome": outcome, "plots": shown}


def _sections(rows: pd.DataFrame, members: dict[str, Scored]) -> list[dict[str, Any]]:
    return [
        {
            "rows": part,
            "scale": part["scale"].iloc[0],
            "trained_on": sorted({members[name].entry.trained_on for name in part["name"]} - {""}),
            "plots": list(plots.of_section(part, members)),
        }
        for part in table.sections(rows)
    ]


def _boards(entries: Sequence[Scored]) -> list[dict[str, Any]]:
    """Largest first, by the entries that are a board's own."""
    boards: list[dict[str, Any]] = []
    for key, members in table.boards(entries).items():
        rows, by_name = table.board_table(members), {scored.entry.name: scored for scored in members}
        guests = {name: scored.cut_from for name, scored in by_name.items() if scored.cut_from}
        boards.append(
            {
                "key": key,
                "rows": rows,
                "members": members,
                "guests": guests,
                "record": next(scored.main for scored in members if not scored.cut_from),
                "ties": table.ties(members),
                "sections": _sections(rows, by_name),
                "own_sections": _sections(rows[~rows["name"].isin(guests)], by_name),
            }
        )
    return sorted(boards, key=lambda board: len(board["guests"]) - len(board["members"]))


def render(
    entries: Sequence[Scored], others: pd.DataFrame | None, studies: Sequence[Study], examples: Examples
) -> dict[str, str]:
    """Every file of the site, by its path."""
    templates, measured, published = _templates(), table.measured_table(entries), table_1()
    boards, phenomena = _boards(entries), list(map(_study_facts, studies))
    files = {path.name: path.read_text(encoding="utf-8") for path in Path(__file__).with_name("static").iterdir()}

    def page(path: str, template: str, **facts: Any) -> None:
        around = {"root": "../" * path.count("/"), "boards": boards, "studies": phenomena}
        files[f"{path}.html"] = templates.get_template(f"{template}.html").render(around | facts)

    for board in boards:
        key, rows = board["key"], board["rows"]
        page(f"boards/{key}", "board", board=board)
        files |= {f"boards/{key}.{EXTENSIONS[kind]}": export(rows) for kind, export in exports.FORMATS.items()}
        for scored, row in zip(board["members"], rows.to_dict("records"), strict=True):
            if scored.cut_from:
                continue
            facts = _entry_facts(scored) | {"examples": examples.get(scored.entry.name, ())}
            page(f"entries/{scored.entry.name}", "entry", scored=scored, row=row, board=board, **facts)
    for facts in phenomena:
        page(f"studies/{facts['study'].topic}", "study", **facts)
    beside = {row["recipe"]: row for row in published.to_dict("records")}
    page("index", "index", published=published, beside=beside, source=TABLE_1_SOURCE, others=others)
    files["leaderboard.csv"] = exports.to_csv(measured)
    return files


def build_site(
    entries: Sequence[Scored],
    out: Path,
    others: pd.DataFrame | None = None,
    studies: Sequence[Study] = (),
    examples: Examples | None = None,
) -> None:
    """Nothing is written until every page has rendered, so a bad record leaves the last site in place."""
    marker, files = out / MARKER, render(entries, others, studies, examples or {})
    earlier = set(marker.read_text(encoding="utf-8").splitlines()) if marker.exists() else set()
    for name in sorted(files.keys() - earlier):
        if (out / name).exists():
            raise InputError(f"{out} holds a {name} that epsboard did not write; choose another folder")
    write_text(marker, "\n".join(sorted(earlier | files.keys())))
    for name, text in files.items():
        write_text(out / name, text)
    for path in [path for folder in ("boards", "entries", "studies") for path in out.glob(f"{folder}/*")]:
        if path.relative_to(out).as_posix() in earlier - files.keys():
            path.unlink()
    write_text(marker, "\n".join(sorted(files)))
