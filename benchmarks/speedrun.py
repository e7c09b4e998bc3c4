"""What each part of the speedruns contributes: a recipe with one part taken out, attacked on validation data."""

import sys
from pathlib import Path
from typing import Any

import zoo
from benchmarks.datasets import TRAIN_IMAGES
from benchmarks.report import Table
from harness import evaluate
from harness.data import Data, load_data
from harness.hardware import best_device
from zoo.training import split

WITHOUT: dict[str, dict[str, dict[str, Any]]] = {
    "speedrun-short": {
        "nothing": {},
        "mirror": {"mirror": False},
        "focus": {"focus": 0},
        "Muon": {"optimizer": "sgd", "lr": 0.3},
        "SiLU": {"activation": "relu"},
    },
    "speedrun": {
        "nothing": {},
        "eps ramp, sharpness": {"radii": (1, 1), "sharpness": 1},
        "width": {"architecture": "slim", "epochs": 8},
    },
}


def measure(name: str, scale: str, data: Data, settings: dict[str, Any], folder: Path) -> list[str]:
    card = zoo.train(name, scale, data, folder, settings={"validation": 2000} | settings, overwrite=True)
    result = evaluate(zoo.load(folder).to(best_device()), split(data, card.recipe).validation, eps=card.recipe.eps)
    return [f"{card.train_seconds:.0f}", f"{100 * result.clean_accuracy:.1f}", f"{100 * result.robust_accuracy:.1f}"]


def main(scale: str = "cpu") -> None:
    data, table = load_data(TRAIN_IMAGES, "train"), Table("Recipe", "Without", "Seconds", "Clean", "Robust")
    for name, parts in WITHOUT.items():
        for part, settings in parts.items():
            table.row(
                f"`{name}`", part, *measure(name, scale, data, settings, Path("runs/speedrun", scale, name, part))
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
