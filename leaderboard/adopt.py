"""`python -m leaderboard.adopt runs/cpu` files finished rows and studies in the checkout, and renews its tables."""

import re
import shutil
import sys
from pathlib import Path

from harness.errors import InputError
from harness.storage import file_sha256, write_text
from leaderboard import exports, store, table
from leaderboard.claims import comparable_rows, judge_claims
from leaderboard.entry import BUNDLE, Scored
from leaderboard.study import read_studies, study_path
from zoo.card import CARD_FILE, PRETRAINED, WEIGHTS_FILE, Card
from zoo.recipes import SCALES, run_name
from zoo.spec import ModelSpec

RESULTS, README = Path("results"), Path("README.md")
CLAIMS_SCALE = "scarce"


def _ships_weights(scored: Scored) -> bool:
    return scored.entry.scale == "cpu" and not scored.entry.seed


def _check_weights(scored: Scored) -> None:
    weights = scored.folder / BUNDLE / WEIGHTS_FILE
    if not (weights.is_file() and weights.with_name(CARD_FILE).is_file()):
        raise InputError(f"the weights of {scored.entry.name} are to be shipped, but {weights.parent} lacks them")
    if file_sha256(weights) != scored.entry.model.sha256:
        raise InputError(f"{weights} is not the file that was measured")


def adopt(scored: Scored) -> None:
    """The weights of a recipe's first `cpu` seed move into the package. Adversarial examples stay out of git."""
    entry = scored.entry
    if entry.scale not in SCALES:  # a published model, which is fetched by its name
        store.file_lean(scored, RESULTS, entry)
        return
    name = run_name(entry.recipe, entry.seed or 0, entry.scale)
    model, shipped = ModelSpec(model=name, sha256=entry.model.sha256), PRETRAINED / name
    store.file_lean(scored, RESULTS, entry.model_copy(update={"name": name, "model": model}))
    if _ships_weights(scored):
        shutil.copytree(scored.folder / BUNDLE, shipped, dirs_exist_ok=True, copy_function=shutil.copyfile)
    elif shipped.exists() and Card.read(shipped / CARD_FILE).weights_sha256 != model.sha256:
        shutil.rmtree(shipped)  # those of the row that this one replaces


def main(runs: list[str]) -> None:
    rows = [scored for run in runs for scored in store.read_entries(Path(run, "results"))]
    for scored in filter(_ships_weights, rows):
        _check_weights(scored)
    for scored in rows:
        adopt(scored)
    for study in (study for run in runs for study in read_studies(Path(run, "results"))):
        study.write(study_path(RESULTS, study.topic))
    entries = store.read_entries(RESULTS)
    if {"trades", "pgd-at"} <= comparable_rows(entries, CLAIMS_SCALE).keys():
        judge_claims(entries, CLAIMS_SCALE).write(study_path(RESULTS, "claims"))
    store.write_table(RESULTS, RESULTS / store.TABLE_FILE)
    measured = table.measured_table(entries)
    markdown = exports.to_markdown(measured[measured["scale"] != ""])
    text = README.read_text(encoding="utf-8")
    write_text(
        README, re.sub(r"(?s)(<!-- table -->\n).*(<!-- /table -->)", lambda found: found[1] + markdown + found[2], text)
    )


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except InputError as error:
        sys.exit(f"error: {error}")
