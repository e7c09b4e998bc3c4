"""The `scarce` scale's learning rates. Every method tries the same ones, and validation data alone chooses."""

import csv
from functools import cache
from pathlib import Path

RATES = 0.05, 0.1, 0.2
SEED = 100  # which no row has, so that no row is the luckiest of its trials
TRIALS = Path(__file__).with_name("trials.csv")
COLUMNS = "recipe", "lr", "validation_clean", "validation_pgd"


@cache
def tuned_rates(trials: Path = TRIALS) -> dict[str, float]:
    """Of the recipes that have been tuned."""
    with trials.open(encoding="utf-8", newline="") as file:
        ranked = sorted(
            csv.DictReader(file), key=lambda trial: (float(trial["validation_pgd"]), float(trial["validation_clean"]))
        )
    return {trial["recipe"]: float(trial["lr"]) for trial in ranked}
