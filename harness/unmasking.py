"""Which views of a model to attack. All are tried on a sample, and those that gain little are dropped."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from harness.attacks.climb import Climb
from harness.attacks.task import Task
from harness.draws import Draws
from harness.engine import Engine, Forward
from harness.journal import Block
from harness.objectives import margin
from harness.probes import SAME, agreement, gradient_through
from harness.run import Run
from harness.surrogate import imitate
from harness.views.bypassing import bypassed, secant
from harness.views.dequantizing import dequantized
from harness.views.members import Inside
from harness.views.reconnecting import attached, guided_by, smoothed, straight_through

SAMPLE = 32
MAX_MEMBERS = 4
MAX_VIEWS = 3
TIE, CLEARLY = 0.02, 0.1  # shares of a gain
SMOOTHING = 2 / 255
SECANT_STEPS = (1 / 32, 1 / 4)


def useful_views(run: Run, surrogate: Forward | None, among: Tensor) -> tuple[Engine, dict[str, Engine]]:
    """The engine that scores points without gradients, and the views by name, the best first."""
    exact, sample = run.judge.engine, run.sample(among, SAMPLE, "views").sort().values
    images = run.task(run.sample(torch.arange(len(run.data)), SAMPLE, "inside")).ball.center
    run.seed_model("views")
    inside = Inside.of(exact.forward, images)
    run.meter.forward += len(images)
    if run.masked:
        scores = run.averaged(exact.through(inside.logits(exact.forward), noise=1e-4), images)
        run.measure_with(scores)
    else:
        scores = run.long_job_copy(among)

    views = {"eot" if run.judge.random else "logits": scores}
    task, tried = run.task(sample), list[Tensor]()
    for name, forward in _candidates(run, inside, surrogate):
        run.seed_model("views")
        gradient = gradient_through(exact, forward, task)
        if gradient is not None and all(agreement(gradient, earlier) < SAME for earlier in tried):
            tried.append(gradient)
            views.setdefault(name, (scores if run.masked else exact).through(forward, scores.exact.noise))
    return scores, _best(run, views, sample) if len(views) > 1 else views


def _candidates(run: Run, inside: Inside, surrogate: Forward | None) -> Iterator[tuple[str, Forward]]:
    model = run.judge.engine.forward
    stepless = straight_through(model)
    uncut, logits = attached(stepless), inside.logits(model)
    yield "eot" if run.judge.random else "logits", logits
    yield "straight-through", inside.logits(stepless)
    yield "attached", inside.logits(uncut)
    yield "bypass", inside.logits(bypassed(uncut))
    yield "float", guided_by(logits, inside.logits(dequantized(stepless)))
    if surrogate:
        yield "transfer", guided_by(logits, surrogate)
    if not run.masked:
        return
    for step in SECANT_STEPS:
        yield f"secant-{round(1 / step)}", inside.logits(secant(uncut, step))
    if len(inside.members) > 1:
        yield "members", inside.mean(uncut, inside.members)
        for number, member in enumerate(inside.members[:MAX_MEMBERS], 1):
            yield f"member-{number}", inside.mean(uncut, [member])
    if not run.judge.random:
        yield "smoothed", smoothed(inside.logits(uncut), _noise)
        everything = run.task(run.sample(torch.arange(len(run.data)), run.block_size, "surrogate"))
        yield "imitation", guided_by(logits, imitate(run.judge.engine.through(logits), everything, run.classes))


def _noise(images: Tensor) -> Tensor:
    # Keyed by the pixels, so that it is new at every step and yet the same in any batch.
    keys = images.detach().contiguous().view(torch.int32).flatten(1).sum(1).int()
    return SMOOTHING * Draws(keys).normal(*images.shape[1:])


def _best(run: Run, views: dict[str, Engine], sample: Tensor) -> dict[str, Engine]:
    """The view that gains the most in a short climb, and those that do clearly better on some example."""
    gauge = run.gauge or run.judge.engine
    climb = Climb(10, draws=1 if run.judge.random else None)

    def work(view: Engine, task: Task) -> Block:
        points = climb(view, task, task.rivals[:, 0], task.ball.center).points
        return {"margins": margin(gauge.logits(points), task.labels)}

    clean = run.clean_margins[sample]
    gains = {
        name: clean - run.collect("contest", sample, partial(work, view))["margins"] for name, view in views.items()
    }
    means = {name: float(gain.mean()) for name, gain in gains.items()}
    # The earlier views are the cheaper ones, so they win a near tie.
    leader = next(name for name, mean in means.items() if mean >= max(means.values()) - TIE * abs(mean))
    chosen, reached = [leader], gains[leader]
    for name in sorted(means, key=means.__getitem__, reverse=True):
        further = gains[name] > reached + CLEARLY * reached.abs() + gauge.noise
        if (further | ((gains[name] > clean) & (reached <= clean))).any() and len(chosen) < MAX_VIEWS:
            chosen.append(name)
            reached = torch.maximum(reached, gains[name])
    return {name: views[name] for name in chosen}
