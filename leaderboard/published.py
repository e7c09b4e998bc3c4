"""Figures that others published. They are shown beside measured ones, and never ranked with them."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from harness.errors import InputError, blamed_on
from harness.storage import write_text
from leaderboard.entry import Scored
from leaderboard.exports import percent
from zoo.methods import METHODS

TABLE_1_SOURCE = (
    "Table 1 of Korth, Literature Review: Adversarial Training of Deep Neural Networks, "
    "which takes its figures from RobustBench (Croce et al., 2020)"
)


def table_1() -> pd.DataFrame:
    """CIFAR-10 under AutoAttack in Linf."""
    table = pd.read_csv(Path(__file__).with_name("table1.csv"), keep_default_na=False, dtype={"eps": str})
    return table.assign(
        title=[METHODS[name].title for name in table["recipe"]],
        family=[str(METHODS[name].family) for name in table["recipe"]],
        clean_accuracy=table["clean"] / 100,
        robust_accuracy=table["robust"] / 100,
    )


def _robustbench_row(path: Path) -> dict[str, Any]:
    with blamed_on(f"{path} is not a RobustBench model_info file"):
        info = json.loads(path.read_text(encoding="utf-8-sig"))
        known = [float(info[key]) for key in ("autoattack_acc", "external") if info.get(key) not in (None, "")]
        return {
            "board": f"{info['dataset']}, {path.parent.name}",
            "title": path.stem,
            "paper": str(info["name"]),
            "url": str(info.get("link", "")),
            "architecture": str(info["architecture"]),
            "eps": str(info["eps"]),
            "clean_accuracy": float(info["clean_acc"]) / 100,
            "robust_accuracy": min(known) / 100,
            # RobustBench's flag does not count synthetic images.
            "extra_data": "real" if info.get("additional_data") else "none or synthetic",
            "note": ("Marked unreliable. " if info.get("unreliable") else "") + str(info.get("footnote") or ""),
        }


def read_robustbench(folder: Path) -> pd.DataFrame:
    """A folder of model_info files, best known figure first."""
    paths = sorted(path for path in folder.rglob("*.json") if not path.parent.name.startswith("corruptions"))
    if not paths:
        raise InputError(f"found no model_info JSON files in {folder}")
    return pd.DataFrame(map(_robustbench_row, paths)).sort_values("robust_accuracy", ascending=False, kind="stable")


def write_robustbench(scored: Scored, folder: Path) -> Path:
    details, main = scored.entry.details, scored.main
    standard = scored.records.get("reference") or scored.records.get("autoattack")
    best = percent(float(scored.robust.mean()))
    info = {
        "link": details.paper_url,
        "name": details.paper or details.title or scored.entry.name,
        "authors": details.authors,
        "additional_data": details.extra_data and details.extra_data.kind == "real",
        "number_forward_passes": 1,
        "dataset": main.data.name,
        "venue": details.venue,
        "architecture": details.architecture,
        "eps": main.threat.eps_text,
        "clean_acc": percent(main.clean_accuracy),
        "reported": best,
        # Left empty unless AutoAttack itself ran.
        "autoattack_acc": percent(standard.robust_accuracy if standard else None),
        "external": best,
        "footnote": f"Measured by epsboard on {main.n} examples, with {', '.join(scored.records)}.",
        "unreliable": bool(scored.flags),
    }
    path = folder / main.threat.norm / f"{scored.entry.name}.json"
    write_text(path, json.dumps(info, indent=2) + "\n")
    return path
