"""A run's folder: whether it holds this run already, what may be replaced, and the files that a run leaves."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from safetensors.torch import save_file

from harness.data import Data
from harness.errors import InputError
from harness.storage import file_sha256, replacing, write_text
from zoo import recipes
from zoo.card import CARD_FILE, LOG_FILE, WEIGHTS_FILE, Card
from zoo.recipe import Recipe
from zoo.trainer import History, Weights

STATE_FILE, BEST_FILE, LAST_FILE = "state.pt", "best.safetensors", "last.safetensors"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def card(self) -> Card | None:
        """Of the finished model here, if it is whole."""
        with suppress(InputError, OSError):
            card = Card.read(self.path / CARD_FILE)
            if card.weights_sha256 == file_sha256(self.path / WEIGHTS_FILE):
                return card
        return None

    def finished(
        self, recipe: Recipe, data: Data, inputs: list[str], parents: Mapping[str, Path], overwrite: bool
    ) -> Card | None:
        """The card, if this very run has ended here. Other work is refused or, with `overwrite`, left until `save`."""
        if card := self.card:
            same = card.recipe.outcome == recipe.outcome
            present = {name: found for name, place in parents.items() if (found := RunFolder(place).card)}
            same &= all(card.parents.get(name, p.weights_sha256) == p.weights_sha256 for name, p in present.items())
            if same and (card.data.sha256, card.inputs) == (data.sha256, inputs):
                return card
            obstacle = "a model trained with other settings, code or data"
        else:
            # A kill can leave the others beside a state, whose owner is checked when it is read.
            others = () if (self.path / STATE_FILE).exists() else (WEIGHTS_FILE, BEST_FILE, LAST_FILE, LOG_FILE)
            if not (files := [name for name in (CARD_FILE, *others) if (self.path / name).exists()]):
                return None
            obstacle = f"{', '.join(files)}, which is no whole run of `train`"
        if not overwrite:
            raise InputError(f"{self.path} holds {obstacle}; choose another folder, or use --overwrite")
        return None

    def save(self, history: History, selected: Weights, half: bool) -> None:
        """All but the card. Any earlier card goes first, so that none describes weights other than its own."""
        if half:
            # BatchNorm's variances can pass float16's range, and the vectors are small anyway.
            selected = {name: tensor.half() if tensor.ndim > 1 else tensor for name, tensor in selected.items()}
        (self.path / CARD_FILE).unlink(missing_ok=True)
        for name, weights in {WEIGHTS_FILE: selected, BEST_FILE: history.best, LAST_FILE: history.last}.items():
            with replacing(self.path / name) as draft:
                save_file(weights, draft)
        write_text(self.path / LOG_FILE, pd.DataFrame(history.log).to_csv(index=False) if history.log else "epoch\n")


def places_of_parents(recipe: Recipe, root: Path) -> dict[str, Path]:
    return {name: root / recipes.run_name(name, recipe.seed) for name in recipe.needs}


def ancestors(parents: Mapping[str, Path]) -> set[Path]:
    """The folders of all that a recipe builds on, each once. They lie side by side."""
    found = set(parents.values())
    for place in parents.values():
        found |= ancestors(places_of_parents(Card.read(place / CARD_FILE).recipe, place.parent))
    return found
