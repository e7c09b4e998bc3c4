"""The adaptive protocol: search, audit, and escalate when gradients cannot be trusted."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from harness import unmasking
from harness.attacks.apgd import apgd
from harness.attacks.search import search, wide_search
from harness.attacks.square import square
from harness.attacks.task import each_target
from harness.draws import Draws
from harness.engine import Engine, Forward
from harness.objectives import rival_lead
from harness.probes import agreement
from harness.record import Audit
from harness.run import RIVALS, Run
from harness.surrogate import imitate

AUDIT_MINIMUM = 3
AUDIT_SHARE = 0.01
AUDIT_STEPS = 40
AUDIT_QUERIES = 200
SMOOTHING = 2 / 255
VIEW_SAMPLE = 64


def adaptive(run: Run, engine: Engine, surrogate: Forward | None) -> Audit | None:
    if run.masked:
        escalate(run, surrogate, run.survivors)
    else:
        run.attack("search", search, engine)
        # Masking may be local: an example whose margin never moved has shown no gradient that works.
        stuck = run.survivors[(run.margins >= run.clean_margins - engine.exact.noise)[run.survivors]]
        if len(stuck) and escalate(run, surrogate, stuck):
            run.flag("zero-gradient")
            escalate(run, surrogate, run.survivors[~torch.isin(run.survivors, stuck)])
        elif surrogate:
            guided = engine.exact.through(unmasking.guided_by(engine.exact.forward, surrogate))
            run.attack("transfer", search, guided)
    return audit(run, engine, surrogate) if len(run.survivors) else None


def audit(run: Run, engine: Engine, surrogate: Forward | None) -> Audit:
    """Attack a sample of the survivors far harder, with other methods. If the search was wrong, widen it for all."""
    survivors, masked = run.survivors, run.masked
    count = max(AUDIT_MINIMUM, math.ceil(AUDIT_SHARE * len(survivors)))
    # A miss is likeliest where the search had used up most of the clean margin.
    left = run.margins[survivors] / run.clean_margins[survivors].clamp_min(1e-12)
    near = survivors[left <= left.sort().values[min(max(count, len(left) // 4), len(left)) - 1]]
    sample = run.sample(near, count, "audit").sort().values
    if masked:
        engine = _unsquashed(run)

    searched = run.margins[sample].clone()
    broken = run.attack("audit-apgd", each_target(apgd(rival_lead, AUDIT_STEPS), ranks=RIVALS), engine, sample)
    white_box = run.margins[sample].clone()
    # Not broken, but much nearer than the search believed it could get.
    underestimated = searched - white_box > torch.maximum(searched / 2, (run.clean_margins[sample] - searched) / 4)
    broken += run.attack("audit-square", each_target(square(AUDIT_QUERIES)), engine, sample)
    # Random search has no business beating gradients by a clear part of their gain.
    outdone = white_box - run.margins[sample] > 0.05 * (run.clean_margins[sample] - white_box) + engine.noise

    widened = bool(broken or (not masked and (underestimated | outdone).any()))
    if not masked and 2 * outdone.sum() > len(sample):
        run.flag("black-box-wins")
        escalate(run, surrogate, run.survivors)
    elif widened:
        run.attack("wide-search", wide_search, engine)
        if broken:
            run.attack("apgd-t", each_target(apgd(rival_lead), ranks=RIVALS), engine, near)
    attacks = [f"APGD, {AUDIT_STEPS} steps on each of {run.rivals.shape[1]} rivals", f"Square, {AUDIT_QUERIES} queries"]
    return Audit(examples=sample.tolist(), given_up=len(survivors), attacks=attacks, broken=broken, widened=widened)


def escalate(run: Run, surrogate: Forward | None, among: Tensor) -> int:
    """Search through every view that gives new gradients, then without gradients. Returns how many fell."""
    base, broken = _unsquashed(run), 0
    for name, view in _views(run, base, surrogate):
        broken += run.attack(name, wide_search, view, among)
    if not run.judge.random:
        broken += run.attack("square", each_target(square()), base, among)
    return broken


def _view_sample(run: Run) -> Tensor:
    return run.sample(torch.arange(len(run.data)), VIEW_SAMPLE, "views")


def _unsquashed(run: Run) -> Engine:
    exact, images = run.judge.engine, run.task(_view_sample(run)).ball.center
    run.seed_model("views")
    run.meter.forward += 2 * len(images)
    view = exact.through(unmasking.unsquashed(exact.forward, images), noise=1e-4)
    return run.averaged(view, images)


def _views(run: Run, base: Engine, surrogate: Forward | None) -> Iterator[tuple[str, Engine]]:
    task = run.task(_view_sample(run))
    objective = rival_lead(task.labels, task.rivals[:, 0])
    stepless = unmasking.straight_through(base.forward)
    candidates = {
        "eot" if run.judge.random else "logits": base.forward,
        "straight-through": stepless,
        "attached": unmasking.attached(stepless),
        "bypass": unmasking.bypassed(unmasking.attached(stepless)),
    }
    tried: list[Tensor] = []
    usable = None
    for name, forward in candidates.items():
        view = base.through(forward, base.noise)
        run.seed_model("views")
        try:
            _, _, gradient = replace(view, repeats=1).gradient(task.ball.center, objective)
        except (RuntimeError, TypeError, ValueError):
            continue  # the model's code does not run under this view
        if gradient.any() and all(agreement(gradient, earlier) < 0.999 for earlier in tried):
            tried.append(gradient)
            usable = forward
            yield name, view

    if usable and not run.judge.random:

        def noise(images: Tensor) -> Tensor:
            # Keyed by the pixels, so that it is new at every step and yet the same in any batch.
            keys = images.detach().contiguous().view(torch.int32).flatten(1).sum(1).int()
            return SMOOTHING * Draws(keys).normal(*images.shape[1:])

        yield "smoothed", base.through(unmasking.smoothed(usable, noise), base.noise)
    if surrogate or not run.judge.random:
        everything = run.sample(torch.arange(len(run.data)), run.block_size, "surrogate")
        guide = surrogate or imitate(base, run.task(everything), run.classes)
        yield "transfer", base.through(unmasking.guided_by(base.forward, guide), base.noise)
