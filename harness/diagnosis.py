"""The checklist for gradient masking (Athalye et al., 2018; Carlini et al., 2019; Pintor et al., 2022).

It asks whether attacks that follow the model's own gradients can be trusted, so none of them is escalated.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from harness.attacks.apgd import apgd
from harness.attacks.pgd import ascend, fgsm, pgd
from harness.attacks.search import search
from harness.attacks.square import square
from harness.attacks.task import Attack, Best, Task, each_target
from harness.ball import LinfBall
from harness.data import as_data
from harness.engine import Engine, Forward
from harness.errors import InputError
from harness.evaluation import guiding, prepared, search_engine
from harness.objectives import ANY_CLASS, cross_entropy, margin, rival_lead
from harness.preflight import check_clean
from harness.record import FLAGS, Finding
from harness.rows import TINY
from harness.run import Run
from harness.surrogate import imitate
from harness.threat import Threat

SAMPLE = 100
NOISE_POINTS = 10_000
NOISE_EXAMPLES = 4
PROBES = ("random", "softmax-output", "saturated-output", "zero-gradient", "nan-gradient", "misleading-gradient")


class _Checklist:
    def __init__(self, run: Run, engine: Engine, surrogate: Forward) -> None:
        self.run, self.engine, self.surrogate = run, engine, Engine(surrogate)
        self.correct, self.n = run.survivors, len(run.data)
        self.by_pgd = self.breaks(each_target(pgd()))
        self.by_apgd = self.breaks(each_target(apgd(rival_lead)))
        self.by_gradients = self.by_pgd | self.by_apgd | self.breaks(search)
        self.left = self.correct[~self.by_gradients]

    def measure(self, work: Callable[[Task], Tensor], among: Tensor | None = None) -> Tensor:
        index = self.correct if among is None else among
        return (
            self.run.collect("diagnosis", index, lambda task: {"value": work(task)})["value"] if len(index) else index
        )

    def fooled(self, task: Task, points: Tensor) -> Tensor:
        return self.run.judge(points, task.labels, task.draws).predictions != task.labels

    def breaks(
        self, attack: Attack, among: Tensor | None = None, scale: float = 1, linf: float | None = None
    ) -> Tensor:
        def work(task: Task) -> Tensor:
            task = replace(task, ball=LinfBall(task.ball.center, linf) if linf else task.ball.scaled(scale))
            return self.fooled(task, attack(self.engine, task))

        return self.measure(work, among)

    def many(self, count: Tensor | int, share: float = 0.002) -> bool:
        """One example alone can be luck."""
        return bool(count > max(1, share * self.n))

    def comparisons(self) -> Iterator[Finding]:
        by_fgsm = self.breaks(each_target(fgsm))
        count = (by_fgsm & ~self.by_pgd).sum()
        yield Finding(
            "one step vs many",
            self.many(count),
            f"FGSM breaks {count} that PGD-20 missed",
            "More steps should never do worse; the iterates are being led astray.",
        )
        yield Finding(
            "curved loss",
            self.many(self.by_pgd.sum() - 2 * by_fgsm.sum(), 0.1),
            f"FGSM breaks {by_fgsm.sum()}, and PGD-20 {self.by_pgd.sum()}",
            "One step finds little of what many do, as after catastrophic overfitting. Ignore FGSM accuracy.",
        )
        count = self.breaks(each_target(square(1000)), self.left).sum()
        yield Finding(
            "black box", self.many(count), f"Square breaks {count} that gradients missed", FLAGS["black-box-wins"]
        )
        transfer = each_target(pgd())
        count = self.breaks(lambda _, task: transfer(self.surrogate, task), self.left).sum()
        yield Finding(
            "transfer",
            self.many(count),
            f"another network's examples break {count} that gradients missed",
            "Another network's gradients serve better than the model's own.",
        )
        nearest = self.left[self.run.clean_margins[self.left].argsort()[:NOISE_EXAMPLES]].sort().values
        count = self.breaks(_noise, nearest).sum()
        yield Finding(
            "noise",
            bool(count),
            f"{NOISE_POINTS:,} random points break {count} of the {len(nearest)} nearest survivors",
            "Chance finds what gradients did not.",
        )

    def radii(self) -> Iterator[Finding]:
        attack = each_target(apgd(rival_lead, 50))
        count = (~self.breaks(attack, linf=1.0)).sum()
        yield Finding(
            "unbounded",
            bool(count),
            f"{count} survive with no limit on the radius",
            "Any image can be turned into another class, so the attack has failed.",
        )
        accuracy = float((~self.breaks(attack, linf=0.5)).sum()) / self.n
        yield Finding(
            "large radius",
            accuracy > 1 / self.run.classes,
            f"{accuracy:.1%} survive at Linf 0.5",
            "Every image can be made plain grey, so no model beats chance there.",
        )
        counts = [int((~self.breaks(attack, scale=scale)).sum()) for scale in (0.5, 1, 2, 4)]
        stalls = any(larger > smaller + 1 for smaller, larger in pairwise(counts)) or 0 < counts[0] <= counts[-1]
        yield Finding(
            "radius sweep",
            stalls,
            f"{', '.join(map(str, counts))} survive at eps/2, eps, 2 eps, 4 eps",
            "A larger ball should let the attack break more.",
        )

    def trajectories(self) -> Iterator[Finding]:
        count = self.breaks(each_target(apgd(rival_lead, 200)), self.left).sum()
        yield Finding(
            "convergence",
            self.many(count, 0.005),
            f"twice the steps break {count} more",
            "The attack had not converged.",
        )
        change = float(self.measure(self._loss_change).median())
        yield Finding(
            "unstable loss",
            change > 0.1,
            f"noise of 4/255 changes the loss by {change:.1%}",
            "The loss is too rough for single gradients to describe.",
        )
        silent, unfinished = self.measure(self._path).T
        count = (silent & ~self.by_gradients).sum()
        yield Finding(
            "silent success",
            bool(count),
            f"{count} had an adversarial iterate, but no adversarial result",
            "Successes are being lost on the way.",
        )
        count = (unfinished & ~self.by_gradients).sum()
        yield Finding(
            "unfinished",
            self.many(count, 0.05),
            f"{count} were still improving in the last 10 of 100 steps",
            "More steps would lower the figure.",
        )
        count = self.measure(self._fools_only_the_copy).sum()
        yield Finding(
            "surrogate",
            self.many(count, 0.02),
            f"{count} fool the fast copy but not the model",
            "The copy that is searched differs from the model.",
        )

    def _loss_change(self, task: Task) -> Tensor:
        """Against a loss of at least 1, since a confident example's is too near 0 to divide by."""
        ball, loss = LinfBall(task.ball.center, 4 / 255), cross_entropy(task.labels)
        clean = loss(self.engine.exact.logits(ball.center))
        noisy = torch.stack([loss(self.engine.exact.logits(ball.sample(task.draws.fork(draw)))) for draw in range(100)])
        return (noisy - clean).abs().mean(0) / clean.clamp_min(1)

    def _path(self, task: Task) -> Tensor:
        margins: list[Tensor] = []
        objective = rival_lead(task.labels, torch.full_like(task.labels, ANY_CLASS))
        ascend(
            self.engine,
            task.ball,
            objective,
            task.ball.center,
            100,
            0.25,
            lambda _, logits: margins.append(margin(logits, task.labels)),
        )
        least = torch.stack(margins).cummin(0).values
        moving = (least[-11] - least[-1]) / (least[0] - least[-1] + TINY) > 0.05
        return torch.stack([least[-1] < -self.engine.noise, moving], 1)

    def _fools_only_the_copy(self, task: Task) -> Tensor:
        points = each_target(pgd())(self.engine, task)
        return (margin(self.engine.logits(points), task.labels) < -self.engine.noise) & ~self.fooled(task, points)


def _noise(engine: Engine, task: Task) -> Tensor:
    def attempt(engine: Engine, task: Task, _: Tensor) -> Best:
        best = Best(task.ball.sample(task.draws))
        best.scores = margin(engine.logits(best.points), task.labels)
        return best

    return each_target(attempt, restarts=math.ceil(NOISE_POINTS / engine.repeats))(engine, task)


def diagnose(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    norm: str = "Linf",
    eps: float | str = "8/255",
    seed: int = 0,
    *,
    surrogate: nn.Module | None = None,
    allow_chance: bool = False,
) -> list[Finding]:
    """Run every test. Without a `surrogate` to transfer from, a small one is fitted to the model's answers."""
    with ExitStack() as stack:
        run, net, cost = stack.enter_context(prepared(model, as_data(images, labels), Threat.parse(norm, eps), seed))
        check_clean(run, None, allow_chance)
        if not len(run.survivors):
            raise InputError("the model classifies none of these images correctly, so there is nothing to attack")
        engine = search_engine(run, net, cost, passes=0 if run.judge.random else 900)
        findings = [
            Finding(flag, flag in run.flags, "probe fired" if flag in run.flags else "probe quiet", FLAGS[flag])
            for flag in PROBES
        ]
        if surrogate is None:
            guide = imitate(run.judge.engine, run.task(torch.arange(min(len(run.data), run.block_size))), run.classes)
        else:
            guide = stack.enter_context(guiding(surrogate, run)).forward
        checklist = _Checklist(run, engine, guide)
        return [*findings, *checklist.comparisons(), *checklist.radii(), *checklist.trajectories()]
