"""The experiments behind the studies. Each trains what it needs beside the rows of `reproduce`, and resumes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from harness.cluster import Cluster
from harness.data import Data
from harness.diagnosis import SAMPLE, diagnose
from harness.errors import InputError
from harness.evaluation import evaluate
from harness.hardware import best_device, environment
from harness.record import Record
from harness.threat import Threat
from harness.transfer import transfer_matrix
from leaderboard import store
from leaderboard.claims import judge_claims
from leaderboard.reproduction import Reproduction
from leaderboard.study import Study, study_path
from zoo import methods, recipes
from zoo.card import CARD_FILE, LOG_FILE, Card
from zoo.models import load_model
from zoo.spec import ModelSpec

BETAS = 0.5, 1.5, 6, 18
# Shares of the Linf, L2 and L1 models.
SOUPS = (1, 0, 0), (0.75, 0, 0.25), (0.5, 0, 0.5), (0.25, 0, 0.75), (0, 0, 1), (0.6, 0.2, 0.2), (0.5, 0.5, 0), (0, 1, 0)
# By topic and scale. A small network overfits only on a subset, and collapses only at a large radius under Muon.
# Both phenomena were reported for ReLU networks.
_RELU = {"architecture": "small", "activation": "relu", "validation": 500}
_COLLAPSING = _RELU | {"eps": "16/255", "lr": 0.025, "schedule": [[0, 0], [0.3, 1], [1, 0]], "batch_size": 128}
_OVERFITTING = {
    "optimizer": "sgd",
    "lr": 0.05,
    "batch_size": 64,
    "crop": 1,
    "attack_steps": 4,
    "attack_step_size": 0.45,
}
SETTINGS: dict[tuple[str, str], methods.Settings] = {
    ("masking", "demo"): {"architecture": "small", "eps": 0.25},
    ("masking", "cpu"): _COLLAPSING | {"epochs": 24, "epoch_size": 10_240},
    ("overfitting", "demo"): {"train_size": 200, "epochs": 200},
    ("overfitting", "cpu"): _RELU | _OVERFITTING | {"train_size": 2500, "epochs": 80},
    ("overfitting", "gpu"): {"epochs": 200},
    ("tradeoff", "cpu"): {"epochs": 3},
}


@dataclass
class Lab:
    """Gathers the parts of one study."""

    job: Reproduction
    topic: str
    parts: dict[str, dict[Any, Any]] = field(
        default_factory=lambda: {"accuracies": {}, "flags": {}, "logs": {}, "findings": {}}
    )
    threats: dict[Threat, None] = field(default_factory=dict)

    @property
    def settings(self) -> methods.Settings:
        return SETTINGS.get((self.topic, self.job.scale), {}) | dict(self.job.settings)

    @property
    def test(self) -> Data:
        return self.job.examples

    def row(self, name: str) -> Path:
        """Where `reproduce` trains a recipe."""
        return self.job.models / recipes.run_name(name, self.settings.get("seed", 0))

    def train(self, name: str, label: str, **settings: Any) -> tuple[Path, Card]:
        folder = self.job.out / "studies" / self.topic / label
        return folder, self.job.train(name, self.settings | settings, folder)

    def attack(self, row: str, model: nn.Module, threat: Threat, protocol: str = "adaptive") -> Record:
        options: dict[str, Any] = {"allow_chance": True, "cluster": Cluster()}
        record = evaluate(model, self.test, None, threat.norm, threat.eps, protocol, **options).record
        self.threats[threat] = None
        self.parts["accuracies"].setdefault(row, {"Standard": record.clean_accuracy})
        self.flag(row, record.flags)
        return record

    def measure(self, row: str, model: nn.Module, threat: Threat, weak: Mapping[str, str]) -> None:
        """Columns for the weak protocols, then the worst case over them and `adaptive`."""
        records = {column: self.attack(row, model, threat, protocol) for column, protocol in weak.items()}
        self.note(row, records, "Robust", [*records.values(), self.attack(row, model, threat)])

    def note(self, row: str, columns: Mapping[str, Record], title: str, worst_of: Sequence[Record]) -> None:
        worst = pd.DataFrame([record.robust for record in worst_of]).all().mean()
        self.parts["accuracies"][row] |= {name: r.robust_accuracy for name, r in columns.items()} | {title: worst}

    def flag(self, row: str, flags: Sequence[str]) -> None:
        self.parts["flags"][row] = sorted({*self.parts["flags"].get(row, ()), *flags})

    def keep_log(self, row: str, folder: Path) -> None:
        self.parts["logs"][row] = pd.read_csv(folder / LOG_FILE).to_dict("records")


def _model(folder: Path, weights: str | None = None) -> nn.Module:
    spec = ModelSpec(model=str(folder), weights=weights and str(folder / f"{weights}.safetensors"))
    return load_model(spec).model.to(best_device())


def masking(lab: Lab) -> None:
    """FGSM training beside N-FGSM, which differs only by its noise."""
    for name in "fgsm", "n-fgsm":
        folder, card = lab.train(name, name, select="last")
        row, model, threat = methods.METHODS[name].title, _model(folder), card.recipe.threat
        lab.measure(row, model, threat, {"FGSM": "fgsm", "PGD-20": "pgd"})
        lab.flag(row, card.alarms)
        lab.keep_log(row, folder)
        lab.parts["findings"][row] = diagnose(
            model, lab.test.head(min(SAMPLE, len(lab.test))), None, threat.norm, threat.eps, allow_chance=True
        )


def overfitting(lab: Lab) -> None:
    folder, card = lab.train("early-stopping", "pgd-at")
    lab.keep_log("PGD-AT", folder)
    for weights, epoch in ("best", card.selected_epoch), ("last", card.recipe.epochs):
        lab.measure(f"{weights}, epoch {epoch}", _model(folder, weights), card.recipe.threat, {"PGD-20": "pgd"})


def tradeoff(lab: Lab) -> None:
    for beta in BETAS:
        folder, card = lab.train("trades", f"beta-{beta}", beta=beta)
        lab.measure(f"beta {beta}", _model(folder), card.recipe.threat, {"PGD-20": "pgd"})


def transfer(lab: Lab) -> None:
    """Across the rows that `reproduce` has trained."""
    cards = {name: lab.row(name) / CARD_FILE for name in methods.ROWS}
    folders = {
        name: path.parent
        for name, path in cards.items()
        if path.exists() and Card.read(path).data.sha256 == lab.job.data[0].sha256
    }
    if len(folders) < 2:
        raise InputError(f"transfer needs two trained rows in {lab.job.models}; make them with `epsboard reproduce`")
    threat = recipes.recipe("pgd-at", lab.job.scale, lab.settings).threat
    matrix = transfer_matrix({name: _model(folder) for name, folder in folders.items()}, lab.test, threat)
    lab.threats[threat], lab.parts["accuracies"] = None, matrix.to_dict("index")


def soups(lab: Lab) -> None:
    for shares in SOUPS:
        folder, card = lab.train("soup", "-".join(map(str, shares)), weights=shares)
        threats = [Card.read(lab.row(name) / CARD_FILE).recipe.threat for name in card.recipe.parents]
        row = " + ".join(f"{share:g} {t.norm}" for share, t in zip(shares, threats, strict=True) if share)
        records = {str(threat.norm): lab.attack(row, _model(folder), threat) for threat in threats}
        lab.note(row, records, "All norms", list(records.values()))


EXPERIMENTS: dict[str, Callable[[Lab], None]] = {
    f.__name__: f for f in (masking, overfitting, tradeoff, transfer, soups)
}


def run_study(topic: str, job: Reproduction) -> Study:
    """Measure it and file it among the job's results."""
    path = study_path(job.results, topic)
    if topic == "claims":
        study = judge_claims(store.read_entries(job.results), job.scale)
    else:
        study = _measured(Lab(job, topic), path)
    study.write(path)
    return study


def _measured(lab: Lab, path: Path) -> Study:
    job, topic = lab.job, lab.topic
    if path.exists() and not job.overwrite and Study.read(path).data.sha256 != lab.test.sha256:
        raise InputError(f"{path} was measured on other test examples; choose another folder, or use --overwrite")
    EXPERIMENTS[topic](lab)
    facts = {
        "topic": topic,
        "scale": job.scale,
        "settings": lab.settings,
        "trained_on": job.data[0].info.name,
        "data": lab.test.info,
        "n": len(lab.test),
        "threats": list(lab.threats),
        "environment": environment(best_device()),
        "rerun": job.command("study", topic, job.settings),
    }
    return Study.model_validate(facts | lab.parts)
