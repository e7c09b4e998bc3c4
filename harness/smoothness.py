"""The evidence that earns the short search: is the loss nearly linear over the ball?"""

import torch
from torch import Tensor

from harness.attacks.climb import Climb
from harness.attacks.task import Task
from harness.engine import Engine
from harness.journal import Block
from harness.objectives import rival_lead
from harness.rows import TINY, cosines
from harness.run import Run

SAMPLE = 24
PLAIN = Climb(10)
DETOURS = (Climb(10, softness=0.5), Climb(10, noise=0.6, widening=1))
LIMITS = {"turning": 0.27, "detour": 0.008}
EXAMPLE_TURNING = 0.6


def turning(run: Run, engine: Engine) -> Tensor:
    """For each survivor, 1 less the cosine between the gradients at its image and one full step away."""

    def work(task: Task) -> Block:
        objective = rival_lead(task.labels, task.rivals[:, 0])
        _, _, here = engine.gradient(task.ball.center, objective)
        _, _, there = engine.gradient(task.ball.tight_step(task.ball.center, here, 1), objective)
        return {"turning": 1 - cosines(here, there)}

    return run.collect("turning", run.survivors, work)["turning"]


def detour(run: Run, engine: Engine) -> Tensor:
    """For a sample of the survivors, the share of the best gain that a plain climb misses and a detour finds."""

    def work(task: Task) -> Block:
        targets, center = task.rivals[:, 0], task.ball.center
        lead = rival_lead(task.labels, targets)
        ends = [PLAIN(engine, task, targets, center).points]
        ends += [climb(engine, task.fork("detour", turn), targets).points for turn, climb in enumerate(DETOURS)]
        clean, *leads = (lead(engine.exact.logits(points)) for points in (center, *ends))
        best = torch.stack(leads).amax(0)
        return {"detour": ((best - leads[0] - engine.exact.noise) / (best - clean).clamp_min(TINY)).clamp(0, 1)}

    return run.collect("detour", run.sample(run.survivors, SAMPLE, "detour").sort().values, work)["detour"]


def measure(run: Run, engine: Engine) -> tuple[dict[str, float], Tensor]:
    """The model's figures, and each survivor's turning."""
    turns = turning(run, engine)
    # The mean, since on a model that is only just rough a few examples hold all of the detours' gain.
    return {"turning": float(turns.median()), "detour": float(detour(run, engine).mean())}, turns


def doubt(measured: dict[str, float]) -> str | None:
    over = [f"{name} is over {limit}" for name, limit in LIMITS.items() if not measured[name] <= limit]
    return f"the loss is rough: {' and '.join(over)}" if over else None
