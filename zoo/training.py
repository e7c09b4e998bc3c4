"""`train`: from a recipe and data to a folder of weights, with whatever the recipe builds on."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.cluster import Cluster
from harness.data import Data, load_data
from harness.draws import stable_hash
from harness.errors import blamed_on
from harness.hardware import autotuning, best_device, environment, keep_freed_memory
from harness.storage import claim_folder, file_sha256
from harness.subject import own_generators, seed_globally
from zoo import architectures, recipes
from zoo.batches import Batches
from zoo.card import CARD_FILE, COLLAPSED, WEIGHTS_FILE, Card, ExtraData
from zoo.checkpoint import Checkpoint
from zoo.defense import Defense, Setup
from zoo.defenses import defense_class
from zoo.models import load
from zoo.network import Network
from zoo.pools import Pool, make_pool
from zoo.published_pools import pool_path
from zoo.recipe import Recipe
from zoo.run_folder import STATE_FILE, RunFolder, ancestors, places_of_parents
from zoo.seen import SeenImages
from zoo.splits import split
from zoo.trainer import Trainer

COMPILED_VARIANTS = 256


def check_recipe(recipe: Recipe) -> None:
    """Refuse all that can be refused without the data, before any time is spent."""
    defense_class(recipe.defense).check(recipe)
    architectures.check_names(recipe.architecture, recipe.activation)
    if recipe.pool:
        pool_path(recipe.pool)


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

    `settings` override the recipe's. `test` is only used to keep its images out of a pool. With `overwrite`, a model
    that is in the way stays until the new one has finished.
    """
    recipe, cluster = recipes.recipe(name, scale, settings), cluster or Cluster.join()
    check_recipe(recipe)
    folder = Path(out or f"runs/{scale}/{recipe.name}")
    if not isinstance(data, Data):
        source = data or recipes.DEFAULT_DATA[scale]
        data = load_data(source, "train")
        if recipe.pool and test is None:
            test = load_data(source, "test")
            test = None if test.sha256 == data.sha256 else test  # a file with no splits
    recipe.threat.check_fits(data.pixels[0].numel())
    parents = places_of_parents(recipe, parents_in or folder / "parents")
    run = _Run(recipe, data, test, _input_hashes(recipe), RunFolder(folder), parents, overwrite, cluster)
    with ExitStack() as stack:
        cluster.from_leader(lambda: stack.enter_context(claim_folder(folder)))
        if done := cluster.from_leader(lambda: run.folder.finished(recipe, data, run.inputs, parents, overwrite)):
            return done
        for parent, place in parents.items():
            inherited = recipes.parent_overrides(recipe, parent, settings or {})
            if not (parents_in and cluster.from_leader(partial(_serves, place, parent, scale, inherited, data))):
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
        with _ready_to_train(best_device()):
            return run.train()


@contextmanager
def _ready_to_train(device: torch.device) -> Iterator[None]:
    keep_freed_memory()
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),  # where graphs are recorded
        # Rows share compiled code where their networks agree. Dynamo counts the rest against one limit, of 8.
        torch._dynamo.config.patch(recompile_limit=COMPILED_VARIANTS),
        own_generators(device),
        torch.enable_grad(),
        autotuning(True),
    ):
        yield


def _serves(place: Path, name: str, scale: str, inherited: Mapping[str, Any], data: Data) -> bool:
    """Whether a finished row in a shared folder has all that a child asks of it, and so needs no lock."""
    card, wanted = RunFolder(place).card, recipes.recipe(name, scale, inherited)
    asked = {"scale", "seed", "revision", "architecture", "activation", "normalize", *inherited}
    return (
        card is not None
        and card.data.sha256 == data.sha256
        and all(card.recipe.outcome.get(field) == wanted.outcome.get(field) for field in asked)
    )


def _input_hashes(recipe: Recipe) -> list[str]:
    code = recipe.defense.rpartition(":")[0]
    paths = filter(None, (code and Path(code).expanduser(), recipe.pool and pool_path(recipe.pool)))
    with blamed_on("cannot read the pool"):
        return [file_sha256(Path(path)) for path in paths]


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
            with blamed_on(f"cannot start from {recipe.start_from}, whose network differs"):
                model.load_state_dict(parents[recipe.start_from].state_dict())
        return Network(model, recipe, device, data.shape)

    # By name too, so that two plain models of one seed differ.
    seed_globally(stable_hash(recipe.seed, recipe.name), device)
    frozen = {name: Network(parents[name], recipe, device, data.shape) for name in recipe.parents}
    setup = Setup(recipe, data, classes, len(data) + len(pool or ()), new_network, frozen, cluster)
    return defense_class(recipe.defense)(setup).to(device)


@dataclass(frozen=True)
class _Run:
    recipe: Recipe
    data: Data
    test: Data | None
    inputs: list[str]
    folder: RunFolder
    parents: Mapping[str, Path]
    overwrite: bool
    cluster: Cluster

    def train(self) -> Card:
        recipe, data, cluster, folder = self.recipe, self.data, self.cluster, self.folder.path
        device, splits = best_device(), split(data, recipe)
        classes = data.classes or int(data.labels.max()) + 1
        models = {name: cluster.from_leader(partial(load, place)) for name, place in self.parents.items()}
        reserved, labeller = [splits.validation, *filter(None, [self.test])], models.get(recipe.labeller or "")
        pool = make_pool(recipe, splits, reserved, labeller, classes, folder / "pool", self.overwrite, cluster)
        defense = build_defense(recipe, splits.labelled, classes, models, pool, device, cluster)
        batches = Batches(recipe, splits.labelled, classes, pool, device, cluster)
        identity = f"{recipe.identity} {data.sha256} {pool and len(pool)}" + "".join(self.inputs)
        checkpoint = Checkpoint(folder / STATE_FILE, identity, self.overwrite)
        history = Trainer(defense, batches, splits.validation).fit(checkpoint, folder / "tensorboard")

        def finish() -> Card:
            earlier = sum(Card.read(place / CARD_FILE).own_seconds for place in ancestors(self.parents))
            best = recipe.select == "best" or (recipe.stop_on_collapse and COLLAPSED in history.alarms)
            self.folder.save(history, history.best if best else history.last, recipe.half_weights)
            card = Card(
                recipe=recipe,
                data=data.info,
                classes=classes,
                inputs=self.inputs,
                parents={name: Card.read(place / CARD_FILE).weights_sha256 for name, place in self.parents.items()},
                extra_data=pool.description if pool else ExtraData(),
                weights_sha256=file_sha256(folder / WEIGHTS_FILE),
                selected_epoch=history.best_epoch if best else history.epochs,
                alarms=history.alarms,
                own_seconds=round(history.seconds + (pool.seconds if pool else 0), 2),
                parent_seconds=round(earlier, 2),
                environment=environment(device) | {"processes": str(cluster.size)},
                seen=SeenImages.of(data.digests[splits.trained.numpy()]),
            )
            card.write(folder / CARD_FILE)
            checkpoint.path.unlink(missing_ok=True)
            return card

        return cluster.from_leader(finish)
