"""Entries as a pandas table, with ranks and ties."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import pandas as pd

from harness.statistics import interval, paired_p
from leaderboard.entry import Scored

SIGNIFICANCE = 0.05
COLUMNS = [
    "name", "title", "family", "paper", "scale", "board", "rank", "data", "norm", "eps", "n",
    "clean_accuracy", "robust_accuracy", "robust_low", "robust_high",
    "pgd_accuracy", "autoattack_accuracy", "adaptive_accuracy", "certified_accuracy",
    "flags", "extra_data", "architecture", "parameters", "train_seconds", "recipe", "seed", "hardware",
    "autoattack_n", "reference_accuracy", "reference_n", "protocol_version", "weights", "caveat",
    "autoattack_version",
]  # fmt: skip


def boards(entries: Sequence[Scored]) -> dict[str, list[Scored]]:
    """The members of each board, best first: its own entries, and larger ones that begin with its examples."""
    sizes = {(scored.board, scored.main.n) for scored in entries}
    guests = [s.head(n) for s in entries for n, sha256 in s.entry.heads.items() if (s.board_on(sha256), n) in sizes]
    ordered = sorted(
        [*entries, *guests], key=lambda s: (s.board, -int(s.robust.sum()), -s.main.clean_accuracy, s.entry.name)
    )
    return {board: list(members) for board, members in groupby(ordered, lambda scored: scored.board)}


def ranks(members: Sequence[Scored]) -> list[int]:
    return [int(rank) for rank in pd.Series([int(s.robust.sum()) for s in members]).rank(method="min", ascending=False)]


def ties(members: Sequence[Scored]) -> dict[str, list[str]]:
    """For each entry of a board, those that a two-sided paired test cannot tell from it."""
    robust = np.array([scored.robust for scored in members], dtype=np.float32)
    only_first = (robust @ (1 - robust).T).astype(int)
    tied = 2 * paired_p(np.maximum(only_first, only_first.T), np.minimum(only_first, only_first.T)) >= SIGNIFICANCE
    np.fill_diagonal(tied, False)
    names = np.array([scored.entry.name for scored in members])
    return {str(name): names[row].tolist() for name, row in zip(names, tied, strict=True)}


def _row(scored: Scored, rank: int) -> dict[str, object]:
    entry, details, main = scored.entry, scored.entry.details, scored.main
    low, high = interval(int(scored.robust.sum()), main.n)
    return {
        **entry.model_dump(include={"name", "scale", "recipe", "seed", "hardware", "caveat"}),
        **details.model_dump(include={"family", "paper", "architecture", "train_seconds"}),
        **main.model_dump(include={"n", "clean_accuracy", "certified_accuracy", "protocol_version"}),
        **{f"{name}_accuracy": record.robust_accuracy for name, record in scored.records.items()},
        **{f"{name}_n": record.n for name, record in scored.records.items()},
        **{f"{name}_version": record.protocol_version for name, record in scored.records.items()},
        "title": details.title or entry.name,
        "board": scored.board,
        "rank": rank,
        "data": main.data.name,
        "norm": main.threat.norm,
        "eps": main.threat.eps,
        "robust_accuracy": int(scored.robust.sum()) / main.n,
        "robust_low": round(low, 5),
        "robust_high": round(high, 5),
        "flags": " ".join(scored.flags),
        "extra_data": str(details.extra_data or "not stated"),
        "parameters": main.model.parameters,
        "weights": "available" if entry.has_weights else "none",
    }


def _table(rows: list[dict[str, object]]) -> pd.DataFrame:
    whole_numbers = dict.fromkeys(("seed", "autoattack_n", "reference_n", "autoattack_version"), "Int64")
    return pd.DataFrame(rows, columns=COLUMNS).astype(whole_numbers).astype({"train_seconds": float})


def _ranked(members: Sequence[Scored]) -> Iterator[tuple[Scored, int]]:
    return zip(members, ranks(members), strict=True)


def board_table(members: Sequence[Scored]) -> pd.DataFrame:
    return _table([_row(scored, rank) for scored, rank in _ranked(members)])


def measured_table(entries: Sequence[Scored]) -> pd.DataFrame:
    """A row for each entry, on all its examples."""
    ranked = (pair for members in boards(entries).values() for pair in _ranked(members))
    return _table([_row(scored, rank) for scored, rank in ranked if not scored.cut_from])


def sections(table: pd.DataFrame) -> list[pd.DataFrame]:
    """A Table 1 for each board and scale, largest first.

    Of a recipe's seeds the first stands for all, not the best. `seeds` lists their robust accuracies.
    """
    found = []
    for _, rows in table.groupby(["board", "scale"]):
        rows = rows.sort_values("seed", kind="stable")
        runs = rows["recipe"].where(rows["seed"].notna(), "entry " + rows["name"])
        seeds = runs.map(rows.groupby(runs)["robust_accuracy"].agg(list))
        found.append(rows.assign(seeds=seeds)[~runs.duplicated()].sort_index())
    return sorted(found, key=len, reverse=True)
