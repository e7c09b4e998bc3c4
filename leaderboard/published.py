"""Figures that others published. They are shown beside measured ones, and never ranked with them."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import pandas as pd

from harness.errors import InputError, blamed_on
from harness.record import DataInfo
from harness.storage import write_text
from leaderboard.entry import Scored, superseded
from leaderboard.exports import percent
from zoo.methods import METHODS

TABLE_1_SOURCE = (
    "Table 1 of Korth, Literature Review: Adversarial Training of Deep Neural Networks, "
    "which takes its figures from RobustBench (Croce et al., 2020)"
)
ROBUSTBENCH_MARK = "Measured by epsboard"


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
        # Our own `external` is already the worst case, and our AutoAttack figure may be of fewer examples.
        keys = ("external",) if "autoattack_n" in info else ("autoattack_acc", "external")
        known = [float(info[key]) for key in keys if info.get(key) not in (None, "")]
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


def _robustbench_dataset(data: DataInfo) -> str:
    """RobustBench's name for the data set if it is one of theirs, and not a lossy copy; else its own."""
    known = re.search(r"cifar-?100?|imagenet(?![-_]?[a-z]\b|te)", data.source.lower())
    if known and "jpeg" not in data.name.lower() and (data.shape == (3, 32, 32)) == (known[0] != "imagenet"):
        return known[0].replace("-", "")
    return re.sub(r"[^\w-]+", "-", PurePath(data.name).stem) or "data"


def robustbench_file(scored: Scored) -> tuple[str, str]:
    """An entry's path under model_info, and the file's text."""
    details, main = scored.entry.details, scored.main
    best, dataset = percent(float(scored.robust.mean())), _robustbench_dataset(main.data)
    run = [scored.records[name] for name in ("reference", "autoattack") if name in scored.records]
    standard = max(run, key=lambda record: record.n, default=None)
    protocols = (name + f" (the first {r.n} only)" * (r.n < main.n) for name, r in scored.records.items())
    outdated = (superseded(record.protocol, record.protocol_version) for record in scored.records.values())
    notes = [
        f"{ROBUSTBENCH_MARK} on {main.n} examples, with {', '.join(protocols)}.",
        # RobustBench's readers need a number there.
        "AutoAttack was not run: autoattack_acc is the worst case over these." * (not standard),
        *(f"It rests on {words}." for words in outdated if words),
        scored.entry.caveat,
    ]
    info = {
        "link": details.paper_url,
        "name": details.paper or details.title or scored.entry.name,
        "authors": details.authors,
        "additional_data": details.extra_data and details.extra_data.kind == "real",
        "number_forward_passes": 1,
        "dataset": dataset,
        "venue": details.venue,
        "architecture": details.architecture,
        "eps": main.threat.eps_text,
        "clean_acc": percent(main.clean_accuracy),
        "reported": best,
        "autoattack_acc": percent(standard.robust_accuracy) if standard else best,
        "autoattack_n": standard.n if standard else 0,
        "external": best,
        "footnote": " ".join(filter(None, notes)),
        "unreliable": bool(scored.flags),
    }
    return f"{dataset}/{main.threat.norm}/{scored.entry.name}.json", json.dumps(info, indent=2) + "\n"


def write_robustbench(entries: Sequence[Scored], folder: Path) -> list[Path]:
    """The folder may be RobustBench's own, whose files are never replaced."""
    files = {folder / name: text for name, text in map(robustbench_file, entries)}
    for path in files:
        if path.exists() and ROBUSTBENCH_MARK.encode() not in path.read_bytes():
            raise InputError(f"{path} is a file that epsboard did not write; choose another folder")
    for path, text in files.items():
        write_text(path, text)
    return list(files)
