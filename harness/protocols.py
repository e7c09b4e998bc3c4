"""Protocols: which attacks an evaluation runs, in which order."""

from collections.abc import Callable
from dataclasses import dataclass

from harness.adaptive import adaptive
from harness.attacks.apgd import apgd
from harness.attacks.fab import fab
from harness.attacks.pgd import fgsm, pgd
from harness.attacks.reference import reference
from harness.attacks.square import square
from harness.attacks.task import Attack, each_target
from harness.engine import Engine, Forward
from harness.objectives import cross_entropy, dlr
from harness.record import Audit
from harness.run import Run

APGD_CE = apgd(lambda labels, _: cross_entropy(labels))
# In L1, runs from different starts end far apart, so more of them count as near the boundary.
SPARSE_SLACK = 0.1


def finished_in_float32(run: Run, name: str, attack: Attack, engine: Engine, slack: float = 0.0) -> int:
    """Attack on the fast copy, then again on the exact model wherever the attack ended within the copy's error.

    `slack` widens that band by a share of what the attack gained.
    """
    broken = run.attack(name, attack, engine)
    band = (engine.noise if engine.original else 0) + slack * (run.clean_margins - run.latest_margins)
    return broken + run.attack(name, attack, engine.exact, (run.latest_margins < band).nonzero().flatten())


def autoattack(run: Run, engine: Engine, _: Forward | None) -> None:
    if run.judge.random:
        run.attack("apgd-ce", each_target(APGD_CE), engine)
        run.attack("apgd-dlr", each_target(apgd(dlr)), engine)
        return
    sparse = run.threat.norm == "L1"
    finished_in_float32(run, "apgd-ce", each_target(APGD_CE, restarts=5 if sparse else 1), engine)
    finished_in_float32(run, "apgd-t", each_target(apgd(dlr), ranks=5 if sparse else 9), engine, SPARSE_SLACK * sparse)
    finished_in_float32(run, "fab-t", each_target(fab, ranks=9), engine)
    # AutoAttack warns at 0.2 points, which healthy models on small images reach.
    if finished_in_float32(run, "square", each_target(square()), engine) > max(2, 0.01 * len(run.data)):
        run.flag("black-box-wins")


def _package(run: Run, engine: Engine, _: Forward | None) -> None:
    run.attack("pyautoattack", reference(run.threat, run.classes, run.judge.random), engine)


def _alone(name: str, attack: Attack) -> Callable[[Run, Engine, Forward | None], None]:
    def protocol(run: Run, engine: Engine, _: Forward | None) -> None:
        finished_in_float32(run, name, attack, engine)

    return protocol


@dataclass(frozen=True)
class Protocol:
    run: Callable[[Run, Engine, Forward | None], Audit | None]
    # Rough passes per example, to decide which speed-ups repay their cost. 0 asks for no fast copy.
    passes: int = 0


PROTOCOLS = {
    "adaptive": Protocol(adaptive, 100),
    "autoattack": Protocol(autoattack, 8000),
    "reference": Protocol(_package),
    "pgd": Protocol(_alone("pgd", each_target(pgd())), 40),
    "fgsm": Protocol(_alone("fgsm", each_target(fgsm))),
    "replay": Protocol(lambda *_: None),
}
