"""Rows of the table: train, attack and file each one that is missing."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from harness.cluster import Cluster
from harness.data import Data, load_data
from harness.errors import InputError
from harness.hardware import best_device
from harness.progress import console
from harness.record import PROTOCOL_VERSIONS
from leaderboard.entry import BOARD_PROTOCOLS, ENTRY_FILE, Details, Entry, Scored
from leaderboard.published import table_1
from leaderboard.submission import add_entry, portable
from zoo import methods, recipes
from zoo.card import LOG_FILE, Card, ExtraData
from zoo.defenses import defense_class
from zoo.models import load_model
from zoo.spec import ModelSpec
from zoo.splits import shuffled
from zoo.training import train

PROTOCOLS = [*BOARD_PROTOCOLS, "autoattack"]
MAX_OVERLAP = 0.01  # public data sets hold a few duplicates
HELD_OUT_TEST = 0.2


def train_and_test(source: str, test_source: str | None) -> tuple[Data, Data]:
    training, test = load_data(source, "train"), load_data(test_source or source, "test")
    if test_source is None and test.sha256 == training.sha256:
        # One file with no splits: set a share aside.
        order = shuffled(training, "test")
        cut = max(1, min(int(HELD_OUT_TEST * len(order)), 10_000))
        return training[order[cut:]], replace(training[order[:cut]], source=f"held-out share of {training.info.name}")
    if test.shape != training.shape:
        raise InputError(f"the test images have shape {test.shape}, but the training images {training.shape}")
    if (overlap := int(test.among(training).sum())) > MAX_OVERLAP * len(test):
        raise InputError(f"{overlap} of the {len(test)} test images are also training images")
    return training, test


@dataclass(frozen=True)
class Reproduction:
    scale: str
    source: str
    test_source: str | None
    out: Path
    n: int | None
    settings: Mapping[str, Any]
    overwrite: bool

    @property
    def results(self) -> Path:
        return self.out / "results"

    @property
    def models(self) -> Path:
        return self.out / "models"

    @cached_property
    def data(self) -> tuple[Data, Data]:
        return train_and_test(self.source, self.test_source)

    def run(self, names: Sequence[str], cluster: Cluster) -> None:
        """Rows are dealt out to the processes in waves, each after all that it builds on. They share `out`."""
        order: TopologicalSorter[str] = TopologicalSorter()
        overrides: dict[str, Mapping[str, Any]] = dict.fromkeys(names, self.settings)
        pending = list(overrides)
        for name in pending:
            recipe = None if name.startswith("robustbench:") else recipes.recipe(name, self.scale, overrides[name])
            order.add(name, *(recipe.needs if recipe else ()))
            if recipe:
                defense_class(recipe.defense).check(recipe)
                for parent in set(recipe.needs) - overrides.keys():
                    overrides[parent] = recipes.parent_overrides(recipe, parent, overrides[name])
                    pending.append(parent)
        order.prepare()
        while wave := sorted(order.get_ready(), key=list(overrides).index):
            for name in wave[cluster.rank :: cluster.size]:
                if name.startswith("robustbench:"):
                    self._published_row(name)
                else:
                    self._zoo_row(name, overrides[name], listed=name in names)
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
        overrides = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
        return ["epsboard", verb, name, "--scale", self.scale, *self._data_arguments(), *overrides]

    def _zoo_row(self, name: str, settings: Mapping[str, Any], listed: bool) -> None:
        method, recipe = recipes.method_of(name), recipes.recipe(name, self.scale, settings)
        folder, examples = self.models / recipe.name, self.data[1].head(self.n)
        card = self.train(name, settings, folder)
        if not listed:
            return
        details = Details(
            title=method.title,
            family=method.family or methods.OTHER,
            paper=method.citation,
            architecture=recipe.architecture,
            extra_data=card.extra_data,
            train_seconds=card.train_seconds,
        )
        facts = {
            "name": recipe.name,
            "details": details,
            "scale": self.scale,
            "recipe": recipe.name,
            "seed": recipe.seed,
            "trained_on": card.data.name,
            "hardware": card.environment["hardware"],
            "alarms": card.alarms,
            "rerun": self.command("reproduce", name, settings),
        }
        self._file(
            ModelSpec(model=str(folder)),
            facts,
            examples,
            norm=recipe.norm,
            eps=recipe.eps,
            certify=recipe.certify,
            log=folder / LOG_FILE,
        )

    def _published_row(self, name: str) -> None:
        """Measure a model whose authors published it, under the threat model of Table 1."""
        identifier = name.removeprefix("robustbench:")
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
        facts |= {"scale": "published weights", "rerun": ["epsboard", "reproduce", name, *self._data_arguments()]}
        self._file(
            ModelSpec(model=name), facts, load_data(self.test_source or self.source, "test", self.n), eps="8/255"
        )

    def _data_arguments(self) -> list[str]:
        given = {"--data": self.source, "--test-data": self.test_source, "--n": self.n}
        return [word for option, value in given.items() if value for word in (option, str(value))]

    def _file(self, spec: ModelSpec, facts: dict[str, Any], test: Data, **options: Any) -> None:
        loaded = load_model(spec, test.shape)
        stored, files = portable(spec, loaded.weights, None, limit=math.inf)
        entry = Entry(model=stored, evaluations=PROTOCOLS, **facts)
        earlier = Scored.read(self.results / entry.name) if (self.results / entry.name / ENTRY_FILE).exists() else None
        outdated = earlier and self.overwrite and earlier.main.protocol_version < PROTOCOL_VERSIONS["adaptive"]
        if earlier and not outdated and earlier.entry.model == stored and earlier.main.data.sha256 == test.sha256:
            scored = earlier
        else:
            scored = add_entry(
                self.results,
                entry,
                files,
                loaded.model.to(best_device()),
                test,
                overwrite=self.overwrite,
                cluster=Cluster(),
                allow_chance=True,
                **options,
            )
        console.print(f"{entry.name}: {scored.summary}")
