"""How well examples that are made on one model fool others."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import pandas as pd
import torch
from torch import nn

from harness.attacks.pgd import ascend
from harness.attacks.task import Task
from harness.data import Data
from harness.engine import Engine
from harness.evaluation import prepared
from harness.journal import Block
from harness.objectives import cross_entropy
from harness.run import Run
from harness.threat import Threat

STEPS = 20


def _still_right(source: Engine, targets: Mapping[str, Run], task: Task) -> Block:
    # All steps are taken, since a point that only just fools its source seldom fools another model.
    points = ascend(source, task.ball, cross_entropy(task.labels), task.ball.sample(task.draws), STEPS, 0.25)
    verdicts = {name: run.judge(points, task.labels, task.draws) for name, run in targets.items()}
    return {"right": torch.stack([verdict.predictions == task.labels for verdict in verdicts.values()], 1)}


def transfer_matrix(models: Mapping[str, nn.Module], data: Data, threat: Threat, seed: int = 0) -> pd.DataFrame:
    """The accuracy of each target (column) on the PGD examples of each source (row), after a row for no attack."""
    with ExitStack() as stack:
        runs = {name: stack.enter_context(prepared(model, data, threat, seed))[0] for name, model in models.items()}
        correct = torch.stack([run.standing for run in runs.values()], 1)
        rows = {"no attack": correct}
        for name, run in runs.items():
            work = partial(_still_right, run.judge.engine, runs)
            rows[name] = correct & run.collect("transfer", torch.arange(len(data)), work)["right"]
    return pd.DataFrame([right.double().mean(0).tolist() for right in rows.values()], list(rows), list(models))
