"""The static site. It opens from disk, loads nothing from elsewhere, and reads without JavaScript."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from harness.errors import InputError, blamed_on
from harness.record import FLAGS
from harness.storage import write_text
from leaderboard import exports, table
from leaderboard.entry import Scored
from leaderboard.published import TABLE_1_SOURCE, table_1
from leaderboard.site import plots
from zoo.card import LOG_FILE

MARKER = ".epsboard-site"
EXTENSIONS = {"csv": "csv", "markdown": "md", "latex": "tex"}


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__name__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"percent": exports.percent, "shell": shlex.join}
    templates.tests |= {"known": pd.notna, "web_address": lambda url: url.startswith(("https://", "http://"))}
    templates.globals |= {"by_family": exports.by_family, "FLAGS": FLAGS, "EXTENSIONS": EXTENSIONS}
    return templates


def _entry_facts(scored: Scored) -> dict[str, Any]:
    outcomes = pd.DataFrame({"label": scored.main.labels, "clean": scored.main.clean_correct, "robust": scored.robust})
    log = scored.folder / LOG_FILE
    with blamed_on(f"cannot read {log}"):
        curves = plots.learning_curves(pd.read_csv(log)) if log.exists() else None
    return {
        "curves": curves,
        "classes": list(outcomes.groupby("label").mean().itertuples()),
        "attacks": {
            name: Counter(filter(None, record.broken_by)).most_common() for name, record in scored.records.items()
        },
    }


def render(entries: Sequence[Scored], others: pd.DataFrame | None = None) -> dict[str, str]:
    """Every file of the site, by its path."""
    templates, measured, published = _templates(), table.measured_table(entries), table_1()
    files = {path.name: path.read_text(encoding="utf-8") for path in Path(__file__).with_name("static").iterdir()}
    boards = []
    for key, members in sorted(table.boards(entries).items(), key=lambda board: -len(board[1])):
        rows, ties = measured[measured["board"] == key], table.ties(members)
        board = {"key": key, "rows": rows, "record": members[0].main, "ties": ties}
        board["trained_on"] = sorted({scored.entry.trained_on for scored in members} - {""})
        boards.append(board)
        files[f"boards/{key}.html"] = templates.get_template("board.html").render(
            root="../", board=board, plots=plots.of_board(rows)
        )
        files |= {f"boards/{key}.{EXTENSIONS[kind]}": export(rows) for kind, export in exports.FORMATS.items()}
        for scored, row in zip(members, rows.to_dict("records"), strict=True):
            page = templates.get_template("entry.html").render(
                root="../", scored=scored, row=row, board=board, **_entry_facts(scored)
            )
            files[f"entries/{scored.entry.name}.html"] = page
    beside = {row["recipe"]: row for row in published.to_dict("records")}
    files["index.html"] = templates.get_template("index.html").render(
        root="", boards=boards, published=published, beside=beside, source=TABLE_1_SOURCE, others=others
    )
    files["leaderboard.csv"] = exports.to_csv(measured)
    return files


def build_site(entries: Sequence[Scored], out: Path, others: pd.DataFrame | None = None) -> None:
    """Nothing is written until every page has rendered, so a bad record leaves the last site in place."""
    marker = out / MARKER
    if (out / "index.html").exists() and not marker.exists():
        raise InputError(f"{out} holds an index.html that epsboard did not write; choose another folder")
    files = render(entries, others)
    earlier = set(marker.read_text(encoding="utf-8").splitlines()) if marker.exists() else set()
    write_text(marker, "\n".join(sorted(earlier | files.keys())))
    for name, text in files.items():
        write_text(out / name, text)
    for path in [*out.glob("boards/*"), *out.glob("entries/*")]:
        if path.relative_to(out).as_posix() in earlier - files.keys():
            path.unlink()
