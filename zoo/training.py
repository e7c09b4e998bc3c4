"""`train`: from a recipe and data to a folder of weights, with whatever the recipe builds on."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors.torch import save_file

from harness.cluster import Cluster
from harness.data import Data, load_data
from harness.draws import stable_hash
from harness.errors import InputError, blamed_on
from harness.hardware import autotuning, best_device, environment, keep_freed_memory
from harness.storage import claim_folder, file_sha256, replacing, write_text
from harness.subject import own_generators, seed_globally
from zoo import architectures, recipes
from zoo.batches import Batches
from zoo.card import CARD_FILE, COLLAPSED, LOG_FILE, WEIGHTS_FILE, Card, ExtraData
from zoo.checkpoint import Checkpoint
from zoo.defense import Defense, Setup
from zoo.defenses import defense_class
from zoo.models import load
from zoo.network import Network
from zoo.pools import Pool, make_pool
from zoo.recipe import Recipe
from zoo.trainer import History, Trainer, Weights


@dataclass(frozen=True)
class Splits:
    labelled: Data
    held_back: Data
    validation: Data


def shuffled(data: Data, purpose: str) -> torch.Tensor:
    """An order that no seed changes, so that all runs on the data share their splits."""
    return torch.randperm(len(data), generator=torch.Generator().manual_seed(stable_hash(purpose)))


def split(data: Data, recipe: Recipe) -> Splits:
    order, count = shuffled(data, "validation"), min(recipe.validation, len(data) // 5)
    rest = order[count:][: recipe.train_size]
    labelled = round(len(rest) * (1 - recipe.held_back))
    if not count or not labelled:
        raise InputError(f"{len(data)} examples are too few to train and validate on")
    return Splits(data[rest[:labelled]], data[rest[labelled:]], data[order[:count]])


def train(
    name: str,
    scale: str = "demo",
    data: Data | str | Path | None = None,
    out: Path | str | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    test: Data | None = None,
    parents_in: Path | None = None,
    overwrite: bool = False,
    cluster: Cluster | None = None,
) -> Card:
    """Train a recipe into the folder `out`, resuming if it was killed and returning at once if it is done.

    `settings` override the recipe's. `test` is only used to keep its images out of a pool.
    """
    recipe, cluster = recipes.recipe(name, scale, settings), cluster or Cluster.join()
    folder = Path(out or f"runs/{scale}/{recipe.name}")
    if not isinstance(data, Data):
        source = data or recipes.DEFAULT_DATA[scale]
        data = load_data(source, "train")
        if recipe.pool and test is None:
            test = load_data(source, "test")
            test = None if test.sha256 == data.sha256 else test  # a file with no splits
    recipe.threat.check_fits(data.pixels[0].numel())
    defense_class(recipe.defense).check(recipe)
    inputs = _input_hashes(recipe)
    with ExitStack() as stack:
        if done := cluster.from_leader(lambda: _claim(folder, recipe, data, inputs, overwrite, stack)):
            return done
        parents = {}
        for parent in recipe.needs:
            place = (parents_in or folder / "parents") / parent
            if not cluster.from_leader(partial(_serves, place, recipe, data, trusted=parents_in is not None)):
                inherited = recipes.parent_overrides(recipe, parent, settings or {})
                train(
                    parent,
                    scale,
                    data,
                    place,
                    settings=inherited,
                    parents_in=place.parent,
                    overwrite=overwrite,
                    cluster=cluster,
                )
            parents[parent] = place
        with own_generators(best_device()), torch.enable_grad(), autotuning(True):
            return _train(recipe, data, test, inputs, folder, parents, cluster)


def _serves(parent: Path, child: Recipe, data: Data, trusted: bool) -> bool:
    """Whether a finished row in a shared folder can be built on as it is, without taking its lock."""
    if not trusted or not (parent / CARD_FILE).exists():
        return False
    card = Card.read(parent / CARD_FILE)
    return card.data.sha256 == data.sha256 and (card.recipe.scale, card.recipe.seed) == (child.scale, child.seed)


def _input_hashes(recipe: Recipe) -> list[str]:
    names = filter(None, (recipe.defense.rpartition(":")[0], recipe.pool))
    with blamed_on("cannot read the pool"):
        return [file_sha256(Path(name).expanduser()) for name in names]


def _claim(
    folder: Path, recipe: Recipe, data: Data, inputs: list[str], overwrite: bool, stack: ExitStack
) -> Card | None:
    stack.enter_context(claim_folder(folder))
    if not (folder / CARD_FILE).exists():
        return None
    card = Card.read(folder / CARD_FILE)
    same_recipe = card.recipe.model_dump(mode="json") == recipe.model_dump(mode="json")
    if same_recipe and (card.data.sha256, card.inputs) == (data.sha256, inputs):
        return card
    if not overwrite:
        raise InputError(
            f"{folder} holds a model trained with other settings, code or data; "
            "choose another folder, or use --overwrite"
        )
    shutil.rmtree(folder / "pool", ignore_errors=True)
    (folder / CARD_FILE).unlink()
    return None


def build_defense(
    recipe: Recipe,
    data: Data,
    classes: int,
    parents: Mapping[str, torch.nn.Module],
    pool: Pool | None,
    device: torch.device,
    cluster: Cluster,
) -> Defense:
    def new_network() -> Network:
        model = architectures.of_recipe(recipe, data.shape, classes, data)
        if recipe.start_from:
            model.load_state_dict(parents[recipe.start_from].state_dict())
        return Network(model, recipe, device, data.shape)

    # By name too, so that two plain models of one seed differ.
    seed_globally(stable_hash(recipe.seed, recipe.name), device)
    frozen = {name: Network(parents[name], recipe, device, data.shape) for name in recipe.parents}
    setup = Setup(recipe, data, classes, len(data) + len(pool or ()), new_network, frozen, cluster)
    return defense_class(recipe.defense)(setup).to(device)


def _train(
    recipe: Recipe,
    data: Data,
    test: Data | None,
    inputs: list[str],
    folder: Path,
    parents: Mapping[str, Path],
    cluster: Cluster,
) -> Card:
    keep_freed_memory()
    device, splits = best_device(), split(data, recipe)
    classes = data.classes or int(data.labels.max()) + 1
    models = {name: cluster.from_leader(partial(load, place)) for name, place in parents.items()}
    pool = make_pool(
        recipe,
        splits.labelled,
        splits.held_back,
        [splits.validation, *filter(None, [test])],
        models.get(recipe.labeller or ""),
        classes,
        folder / "pool",
        cluster,
    )
    defense = build_defense(recipe, splits.labelled, classes, models, pool, device, cluster)
    batches = Batches(recipe, splits.labelled, classes, pool, device, cluster)
    trained = recipe.model_dump_json(exclude={"mirror"})  # it plays no part in training
    checkpoint = Checkpoint(folder / "state.pt", f"{trained} {data.sha256} {pool and len(pool)}" + "".join(inputs))
    history = Trainer(defense, batches, splits.validation).fit(checkpoint, folder / "tensorboard")

    def finish() -> Card:
        earlier = sum(Card.read(place / CARD_FILE).own_seconds for place in _ancestors(parents))
        best = recipe.select == "best" or (recipe.stop_on_collapse and COLLAPSED in history.alarms)
        _save(history, history.best if best else history.last, recipe, folder)
        card = Card(
            recipe=recipe,
            data=data.info,
            classes=classes,
            inputs=inputs,
            extra_data=pool.description if pool else ExtraData(),
            weights_sha256=file_sha256(folder / WEIGHTS_FILE),
            selected_epoch=history.best_epoch if best else len(history.log),
            alarms=history.alarms,
            own_seconds=round(history.seconds + (pool.seconds if pool else 0), 2),
            parent_seconds=round(earlier, 2),
            environment=environment(device) | {"processes": str(cluster.size)},
        )
        card.write(folder / CARD_FILE)
        checkpoint.path.unlink(missing_ok=True)
        return card

    return cluster.from_leader(finish)


def _ancestors(parents: Mapping[str, Path]) -> set[Path]:
    """The folders of all that a recipe builds on, each once. They lie side by side."""
    found = set(parents.values())
    for place in parents.values():
        found |= _ancestors({name: place.parent / name for name in Card.read(place / CARD_FILE).recipe.needs})
    return found


def _save(history: History, selected: Weights, recipe: Recipe, folder: Path) -> None:
    if recipe.half_weights:
        # BatchNorm's variances can pass float16's range, and the vectors are small anyway.
        selected = {name: tensor.half() if tensor.ndim > 1 else tensor for name, tensor in selected.items()}
    files = {WEIGHTS_FILE: selected, "best.safetensors": history.best, "last.safetensors": history.last}
    for name, weights in files.items():
        with replacing(folder / name) as draft:
            save_file(weights, draft)
    write_text(folder / LOG_FILE, pd.DataFrame(history.log).to_csv(index=False) if history.log else "epoch\n")
