"""The one training loop. It never asks which defense it runs."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.data import Data
from harness.draws import stable_hash
from harness.progress import console, progress
from harness.subject import seed_globally
from zoo.averaging import Average
from zoo.batches import Batch, Batches
from zoo.card import COLLAPSED, DIVERGED
from zoo.checkpoint import Checkpoint
from zoo.defense import Defense
from zoo.forecast import Forecast
from zoo.monitor import Row, accuracies, collapsed, tensorboard
from zoo.network import Network
from zoo.replay import Replayed
from zoo.updates import Updates

Weights = dict[str, Tensor]


@dataclass
class History:
    """What a run has to show so far. `last` is the last good epoch."""

    last: Weights
    best: Weights
    best_epoch: int = 0
    log: list[Row] = field(default_factory=list)
    alarms: list[str] = field(default_factory=list)
    seconds: float = 0.0
    stopped: bool = False

    @property
    def epochs(self) -> int:
        return int(self.log[-1]["epoch"]) if self.log else 0


def weights_of(net: Network) -> Weights:
    return {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in net.model.state_dict().items()
    }


class Trainer:
    def __init__(self, defense: Defense, batches: Batches, validation: Data) -> None:
        self.defense, self.batches, self.recipe, self.cluster = (
            defense,
            batches,
            defense.recipe,
            defense.setup.cluster,
        )
        self.validation, self.watched = validation, defense.setup.data[: self.recipe.monitor]
        total = self.recipe.epochs * batches.per_epoch * defense.updates_per_batch()
        self.updates = Updates(self.recipe, [p for p in defense.parameters() if p.requires_grad], total, self.cluster)
        averaged = defense.exports() if self.recipe.averaging else []
        self.averages = [
            Average(net, defense.setup.new_network(), self.recipe.averaging, self.recipe.average_statistics)
            for net in averaged
        ]
        self.candidates = [average.net for average in self.averages] or defense.exports()
        self.modules = nn.ModuleList([defense, *self.averages])
        self.history = History(weights_of(self.candidates[0]), weights_of(self.candidates[0]))
        self.step: Callable[[Batch], None] = Replayed(self._step, defense.branch) if defense.replayed else self._step

    def fit(self, checkpoint: Checkpoint, log_folder: Path) -> History:
        if saved := self.cluster.from_leader(checkpoint.read):
            self._restore(saved)
        recipe, history = self.recipe, self.history
        steps = (recipe.epochs - history.epochs) * self.batches.per_epoch
        forecast = Forecast(f"training {recipe.name}", steps * self.cluster.leads, self.batches.device)
        with tensorboard(log_folder if self.cluster.leads else None) as log:
            while history.epochs < recipe.epochs and not history.stopped:
                epochs = range(history.epochs, min(history.epochs + recipe.check_every, recipe.epochs))
                losses = [self._train_epoch(epoch, forecast) for epoch in epochs]
                if row := self._review(epochs.stop, sum(losses) / len(losses)):
                    log(row)
                if self.cluster.leads:
                    checkpoint.write(self._state())
        return self.history

    def _step(self, batch: Batch) -> None:
        self.defense.step(batch, self.updates)
        for average in self.averages:
            average.update(self.updates.done)

    def _train_epoch(self, epoch: int, forecast: Forecast) -> float:
        started = time.perf_counter()
        # For defenses that draw from the global generators.
        seed_globally(stable_hash(self.recipe.seed, epoch, self.cluster.rank), self.batches.device)
        self.defense.train()
        with progress(
            f"{self.recipe.name}, epoch {epoch + 1} of {self.recipe.epochs}", self.batches.per_epoch
        ) as advance:
            for batch in self.batches.epoch(epoch):
                with forecast.step():
                    self.step(batch)
                advance(1)
        self.defense.finish_epoch()
        # Each process has seen its own share of every batch.
        statistics = [b for name, b in self.defense.named_buffers() if name.endswith(("running_mean", "running_var"))]
        for buffer, mean in zip(statistics, self.cluster.mean(statistics), strict=True):
            buffer.copy_(mean)
        for average in self.averages:
            average.finish_epoch()
        loss = self.updates.take_mean_loss()
        self.history.seconds += time.perf_counter() - started
        return loss

    def _review(self, epoch: int, loss: float) -> Row | None:
        """Measure the epoch, keep its weights if they are good, and raise any alarm."""
        history, threat = self.history, self.recipe.threat
        if (
            not math.isfinite(loss)
            or not torch.stack([t.isfinite().all() for t in self.defense.state_dict().values()]).all()
        ):
            self._alarm(DIVERGED, stop=True)
            return None

        def measure() -> tuple[int, Row]:
            scores = [accuracies(net, self.validation, threat) for net in self.candidates]
            choice = max(range(len(scores)), key=lambda place: (scores[place]["pgd"], scores[place]["clean"]))
            splits = {"train": accuracies(self.candidates[choice], self.watched, threat), "validation": scores[choice]}
            return choice, {
                f"{split}_{attack}": value for split, row in splits.items() for attack, value in row.items()
            }

        choice, measured = self.cluster.from_leader(measure)
        row = {"epoch": epoch, "seconds": round(history.seconds, 2), "loss": round(loss, 5)} | measured
        history.last = weights_of(self.candidates[choice])
        if all(row["validation_pgd"] >= earlier["validation_pgd"] for earlier in history.log):
            history.best, history.best_epoch = history.last, epoch
        history.log.append(row)
        if COLLAPSED not in history.alarms and collapsed(history.log):
            self._alarm(COLLAPSED, stop=self.recipe.stop_on_collapse)
        return row

    def _alarm(self, alarm: str, stop: bool) -> None:
        self.history.alarms.append(alarm)
        self.history.stopped = stop
        if self.cluster.leads:
            console.print(
                f"{self.recipe.name}: {alarm}" + (f"; stopped after {self.history.epochs} good epochs" if stop else "")
            )

    def _state(self) -> dict[str, Any]:
        return {"modules": self.modules.state_dict(), "history": vars(self.history)} | self.updates.state()

    def _restore(self, state: dict[str, Any]) -> None:
        self.modules.load_state_dict(state["modules"])
        self.updates.restore(state)
        self.history = History(**state["history"])
