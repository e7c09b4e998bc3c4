"""How training data is divided. No seed changes that, so all runs on the same data share their splits."""

from dataclasses import dataclass

import torch

from harness.data import Data
from harness.draws import stable_hash
from harness.errors import InputError
from zoo.recipe import Recipe


@dataclass(frozen=True)
class Splits:
    labelled: Data
    held_back: Data
    validation: Data
    trained: torch.Tensor  # the positions of the examples that training sees, with their labels or without


def shuffled(data: Data, purpose: str) -> torch.Tensor:
    return torch.randperm(len(data), generator=torch.Generator().manual_seed(stable_hash(purpose)))


def split(data: Data, recipe: Recipe) -> Splits:
    order, count = shuffled(data, "validation"), min(recipe.validation, len(data) // 5)
    rest = order[count:][: recipe.train_size]
    labelled = recipe.labelled or round(len(rest) * (1 - recipe.held_back))
    if not count or not labelled:
        raise InputError(f"{len(data)} examples are too few to train and validate on")
    if labelled > len(rest):
        raise InputError(f"labelled={labelled} is more than the {len(rest)} examples that are left to train on")
    pooled = recipe.pool_share and not (recipe.pool or recipe.generator)
    return Splits(
        data[rest[:labelled]], data[rest[labelled:]], data[order[:count]], rest if pooled else rest[:labelled]
    )
