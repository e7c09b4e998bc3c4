"""The adaptive protocol. A short search must be earned by evidence; whatever is not shown to be smooth is escalated."""

import torch
from torch import Tensor

from harness import smoothness
from harness.attacks.search import deep_search, search
from harness.audit import audit
from harness.engine import Engine, Forward
from harness.escalation import escalate
from harness.evidence import Evidence
from harness.record import Audit, masking
from harness.run import Run
from harness.views.reconnecting import guided_by


def adaptive(run: Run, engine: Engine, surrogate: Forward | None) -> Audit | None:
    if run.masked:
        reason = f"the probes flagged {', '.join(sorted(masking(run.flags)))}"
        run.evidence = Evidence(path="unmasking", reason=reason, measured={})
        escalate(run, surrogate, run.survivors)
        return None

    run.attack("search", search, engine)
    if not len(run.survivors):
        run.evidence = Evidence(path="short", reason="the short search broke every example", measured={})
        return None

    measured, turning = smoothness.measure(run, engine)
    doubt = smoothness.doubt(measured) or _doubt_from_odd_examples(run, engine, surrogate, turning)
    checked = None
    if not doubt and surrogate:
        guided = engine.exact.through(guided_by(engine.exact.forward, surrogate))
        doubt = "the surrogate's gradients broke survivors" if run.attack("transfer", search, guided) else None
    if not doubt and len(run.survivors):
        checked = audit(run, engine)
        doubt = "the audit did better than the short search" if checked.widened else None
    run.evidence = Evidence(
        path="full" if doubt else "short",
        reason=doubt or "the loss is nearly linear over the ball",
        measured={name: round(value, 4) for name, value in measured.items()},
    )
    if doubt:
        escalate(run, surrogate, run.survivors)
    return checked


def _doubt_from_odd_examples(run: Run, engine: Engine, surrogate: Forward | None, turning: Tensor) -> str | None:
    """A smooth model may be rough, or masked, around a few examples."""
    survivors = run.survivors
    stuck = survivors[(run.margins >= run.clean_margins - engine.exact.noise)[survivors]]
    if len(stuck) and escalate(run, surrogate, stuck):
        run.flag("zero-gradient")
        return "examples fell on which the model's gradient had gained nothing"
    rough = survivors[(turning > smoothness.EXAMPLE_TURNING) & ~torch.isin(survivors, stuck)]
    if run.attack("deep-search", deep_search, engine, rough):
        return "examples fell around which the loss is rough"
    return None
