"""A check on the short search: a sample of its survivors is attacked far harder, with other methods."""

import math

import torch

from harness.attacks.apgd import apgd
from harness.attacks.square import square
from harness.attacks.task import each_target
from harness.engine import Engine
from harness.objectives import rival_lead
from harness.record import Audit
from harness.run import RIVALS, Run

MINIMUM = 3
SHARE = 0.01
STEPS = 40
QUERIES = 200


def audit(run: Run, engine: Engine) -> Audit:
    survivors = run.survivors
    count = max(MINIMUM, math.ceil(SHARE * len(survivors)))
    # A miss is likeliest where the search had used up most of the clean margin.
    left = run.margins[survivors] / run.clean_margins[survivors].clamp_min(1e-12)
    near = survivors[left <= left.sort().values[min(max(count, len(left) // 4), len(left)) - 1]]
    sample = run.sample(near, count, "audit").sort().values

    searched = run.margins[sample].clone()
    broken = run.attack("audit-apgd", each_target(apgd(rival_lead, STEPS), ranks=RIVALS), engine, sample)
    white_box = run.margins[sample].clone()
    # Not broken, but much nearer than the search believed it could get.
    underestimated = searched - white_box > torch.maximum(searched / 2, (run.clean_margins[sample] - searched) / 4)
    broken += run.attack("audit-square", each_target(square(QUERIES)), engine, sample)
    # Random search has no business beating gradients by a clear part of their gain.
    outdone = white_box - run.margins[sample] > 0.05 * (run.clean_margins[sample] - white_box) + engine.noise

    return Audit(
        examples=sample.tolist(),
        given_up=len(survivors),
        attacks=[f"APGD, {STEPS} steps on each of {run.rivals.shape[1]} rivals", f"Square, {QUERIES} queries"],
        broken=broken,
        widened=bool(broken or (underestimated | outdone).any()),
    )
