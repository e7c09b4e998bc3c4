"""Rows of the table: train, attack and file each one that is missing."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from filelock import FileLock

from harness.cluster import Cluster
from harness.data import Data, load_data
from harness.data.classes import numbered_like
from harness.errors import InputError
from harness.hardware import best_device
from harness.progress import console
from leaderboard.entry import BOARD_PROTOCOLS, Details, Entry
from leaderboard.fidelity import standing
from leaderboard.published import table_1
from leaderboard.store import TABLE_FILE
from leaderboard.submission import add_entry, portable
from zoo import methods, recipes
from zoo.card import LOG_FILE, Card, ExtraData
from zoo.models import load_model
from zoo.spec import ModelSpec
from zoo.splits import shuffled
from zoo.training import check_recipe, train

CONFIRMATION = {"autoattack": 1000}  # of Table 1's rows, on the first so many examples
MAX_OVERLAP = 0.01  # public data sets hold a few duplicates
HELD_OUT_TEST = 0.2
CIFAR10 = "cifar10"
CIFAR10_SHA256 = {
    "train": "eacbcbe4bef9855c4045b7b4e70d120b55b65f23e8d9bb20dfa3b02cba4f147a",
    "test": "28ad31e790e045b4603665081196213d5ab765ffe209ab3c14860dda6180bdcf",
}
PUBLISHED = "robustbench:"


def _named(data: Data, split: str) -> Data:
    """An exact copy of CIFAR-10 goes by that name, under which readers can get it, and not by its path."""
    return replace(data, source=CIFAR10) if data.source != CIFAR10 and data.sha256 == CIFAR10_SHA256[split] else data


def train_and_test(source: str, test_source: str | None) -> tuple[Data, Data]:
    training = _named(load_data(source, "train"), "train")
    test = _named(load_data(test_source or source, "test"), "test")
    if test_source is None and test.sha256 == training.sha256:
        # One file with no splits: set a share aside.
        order = shuffled(training, "test")
        cut = max(1, min(int(HELD_OUT_TEST * len(order)), 10_000))
        return training[order[cut:]], replace(training[order[:cut]], source=f"held-out share of {training.info.name}")
    if test.shape != training.shape:
        raise InputError(f"the test images have shape {test.shape}, but the training images {training.shape}")
    if (overlap := int(test.among(training).sum())) > MAX_OVERLAP * len(test):
        raise InputError(f"{overlap} of the {len(test)} test images are also training images")
    return training, numbered_like(test, training.names, training.classes)


@dataclass(frozen=True)
class Row:
    name: str
    seed: int = 0


@dataclass(frozen=True)
class Reproduction:
    scale: str
    source: str
    test_source: str | None
    out: Path
    n: int | None
    settings: Mapping[str, Any]
    overwrite: bool
    confirm: bool = True
    attack: bool = True

    def __post_init__(self) -> None:
        if (self.out / TABLE_FILE).exists() and not self.results.is_dir() and not self.overwrite:
            raise InputError(f"{self.out} holds a {TABLE_FILE} that epsboard did not write; choose another folder")

    @property
    def results(self) -> Path:
        return self.out / "results"

    @property
    def models(self) -> Path:
        return self.out / "models"

    @cached_property
    def data(self) -> tuple[Data, Data]:
        return train_and_test(self.source, self.test_source)

    @cached_property
    def examples(self) -> Data:
        """Those that are attacked."""
        return self.data[1].head(self.n)

    def turn(self, work: str) -> FileLock:
        """Commands may share `out`. Where two need the same work, one waits and then finds it done."""
        return FileLock(self.out / ".locks" / work)

    def run(self, names: Sequence[str], seeds: Sequence[int], cluster: Cluster) -> None:
        """Rows are dealt out to the processes in waves, each after all that it builds on. They share `out`."""
        listed = [Row(name, 0 if name.startswith(PUBLISHED) else seed) for seed in seeds for name in names]
        overrides = {row: {**self.settings, "seed": row.seed} for row in listed}
        order: TopologicalSorter[Row] = TopologicalSorter()
        pending = list(overrides)
        for row in pending:
            order.add(row)
            if not row.name.startswith(PUBLISHED):
                recipe = recipes.recipe(row.name, self.scale, overrides[row])
                check_recipe(recipe)
                for parent in (Row(name, row.seed) for name in recipe.needs):
                    order.add(row, parent)
                    if parent not in overrides:
                        overrides[parent] = recipes.parent_overrides(recipe, parent.name, overrides[row])
                        pending.append(parent)
        order.prepare()
        while wave := sorted(order.get_ready(), key=pending.index):
            for row in wave[cluster.rank :: cluster.size]:
                if not row.name.startswith(PUBLISHED):
                    self._zoo_row(row.name, overrides[row], filed=self.attack and row in listed)
                elif self.attack:
                    self._published_row(row.name)
            cluster.gather(None)
            order.done(*wave)

    def train(self, name: str, settings: Mapping[str, Any], folder: Path) -> Card:
        training, test = self.data
        return train(
            name,
            self.scale,
            training,
            folder,
            settings=settings,
            test=test,
            parents_in=self.models,
            overwrite=self.overwrite,
            cluster=Cluster(),
        )

    def command(self, verb: str, name: str, settings: Mapping[str, Any]) -> list[str]:
        training, test = self.data
        source = CIFAR10 if training.source == CIFAR10 else self.source
        held_out = self.test_source is None and test.source not in (CIFAR10, self.source)
        test_source = None if held_out or test.source == source else test.source
        given = {"--data": source, "--test-data": test_source, "--n": self.n != len(test) and self.n}
        words = _options({"--scale": self.scale} | given | {"--seed": settings.get("seed")})
        changes = (("--set", f"{key}={json.dumps(value)}") for key, value in settings.items() if key != "seed")
        return ["epsboard", verb, name, *words, *(word for change in changes for word in change)]

    def _zoo_row(self, name: str, settings: Mapping[str, Any], filed: bool) -> None:
        method, recipe = recipes.method_of(name), recipes.recipe(name, self.scale, settings)
        folder, examples = self.models / recipes.run_name(recipe.name, recipe.seed), self.examples
        with self.turn(f"train-{folder.name}"):
            card = self.train(name, settings, folder)
        if not filed:
            return
        stands = standing(name, recipe, settings)
        details = Details(
            title=method.title,
            family=method.family or methods.OTHER,
            paper=method.citation,
            paper_url=stands.paper_url,
            architecture=recipe.architecture,
            extra_data=card.extra_data,
            train_seconds=card.train_seconds,
            notes=stands.notes,
        )
        facts = {
            "name": folder.name,
            "details": details,
            "scale": self.scale,
            "recipe": recipe.name,
            "seed": recipe.seed,
            "trained_on": card.data.name,
            "hardware": card.environment["hardware"],
            "alarms": card.alarms,
            "caveat": stands.caveat,
            "rerun": self.command("reproduce", name, settings),
        }
        self._file(
            ModelSpec(model=str(folder)),
            facts,
            examples,
            norm=recipe.norm,
            eps=stands.eps,
            certify=recipe.certify,
            log=folder / LOG_FILE,
        )

    def _published_row(self, name: str) -> None:
        """Measure a model whose authors published it, under the threat model of Table 1."""
        identifier = name.removeprefix(PUBLISHED)
        facts: dict[str, Any] = {"name": identifier, "details": Details(family=methods.OTHER)}
        for row in table_1().query("robustbench == @identifier").to_dict("records"):
            details = Details(
                title=row["title"],
                family=row["family"],
                paper=row["paper"],
                paper_url=row["url"],
                architecture=row["architecture"],
                extra_data=ExtraData(kind=row["extra_data"]),
            )
            facts |= {"details": details, "recipe": row["recipe"]}
        test = _named(load_data(self.test_source or self.source, "test"), "test")
        rerun = ["epsboard", "reproduce", name, *_options({"--data": test.source, "--n": self.n})]
        facts |= {"scale": "published weights", "rerun": rerun}
        self._file(ModelSpec(model=name), facts, test.head(self.n), eps="8/255")

    def _file(self, spec: ModelSpec, facts: dict[str, Any], test: Data, **options: Any) -> None:
        loaded = load_model(spec, test.shape)
        stored, files = portable(spec, loaded.weights, None, limit=math.inf)
        confirmation = CONFIRMATION if self.confirm and facts.get("recipe") in methods.TABLE_1 else {}
        entry = Entry(model=stored, evaluations=[*BOARD_PROTOCOLS, *confirmation], **facts)
        with self.turn(f"attack-{entry.name}"):
            scored = add_entry(
                self.results,
                entry,
                files,
                loaded.model.to(best_device()),
                test,
                first=confirmation,
                reuse=True,
                overwrite=self.overwrite,
                cluster=Cluster(),
                allow_chance=True,
                **options,
            )
        console.print(f"{entry.name}: {scored.summary}")


def _options(given: Mapping[str, object]) -> list[str]:
    return [word for option, value in given.items() if value for word in (option, str(value))]
