"""`python -m leaderboard.adopt runs/cpu` files finished rows and studies in the checkout, and renews its tables."""

import re
import shutil
import sys
from pathlib import Path

from harness.record import PERTURBATIONS_FILE
from harness.storage import write_text
from leaderboard import exports, store, table
from leaderboard.entry import ENTRY_FILE, Scored
from leaderboard.study import read_studies, study_path
from leaderboard.submission import BUNDLE
from zoo.card import PRETRAINED
from zoo.spec import ModelSpec

RESULTS, README = Path("results"), Path("README.md")


def adopt(scored: Scored) -> None:
    """A `cpu` row's weights move into the package. Adversarial examples stay out of git."""
    entry = scored.entry
    name = entry.name + f"-{entry.scale}" * (entry.scale != "cpu") + f"-seed{entry.seed}" * bool(entry.seed)
    with store.drafting(RESULTS, name, overwrite=True) as draft:
        shutil.copytree(
            scored.folder, draft, ignore=shutil.ignore_patterns(BUNDLE, PERTURBATIONS_FILE), dirs_exist_ok=True
        )
        if entry.scale == "cpu":
            shutil.copytree(scored.folder / BUNDLE, PRETRAINED / name, dirs_exist_ok=True)
        entry.model_copy(update={"name": name, "model": ModelSpec(model=name, sha256=entry.model.sha256)}).write(
            draft / ENTRY_FILE
        )


def main(runs: list[str]) -> None:
    for run in runs:
        for scored in store.read_entries(Path(run, "results")):
            adopt(scored)
        for study in read_studies(Path(run, "results")):
            study.write(study_path(RESULTS, study.topic))
    store.write_table(RESULTS, RESULTS / store.TABLE_FILE)
    measured = table.measured_table(store.read_entries(RESULTS))
    rows = exports.to_markdown(measured[measured["scale"] != ""])
    text = README.read_text(encoding="utf-8")
    write_text(
        README, re.sub(r"(?s)(<!-- table -->\n).*(<!-- /table -->)", lambda found: found[1] + rows + found[2], text)
    )


if __name__ == "__main__":
    main(sys.argv[1:])
