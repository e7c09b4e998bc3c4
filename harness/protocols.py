"""Protocols: which attacks an evaluation runs, in which order."""

from collections.abc import Callable
from dataclasses import dataclass

from harness import smoothness
from harness.adaptive import adaptive
from harness.attacks.pgd import fgsm, pgd
from harness.attacks.reference import reference
from harness.attacks.standard import outdoes_gradients, standard_attacks
from harness.attacks.task import Attack, each_target
from harness.engine import Engine, Forward
from harness.record import Audit
from harness.run import Run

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
    attacks = standard_attacks(run.threat.norm, run.judge.random)
    if engine.original:
        # 16 bits weaken APGD and Square on a rough model, so they are earned by the evidence on APGD-CE's survivors.
        finished_in_float32(run, "apgd-ce", attacks["apgd-ce"], engine)
        if len(run.survivors) and smoothness.doubt(smoothness.measure(run, engine)[0]):
            engine = run.long_job_copy(run.survivors, float32=True)
        else:
            del attacks["apgd-ce"]
    for name, attack in attacks.items():
        slack = SPARSE_SLACK if (name, run.threat.norm) == ("apgd-t", "L1") else 0
        broken = finished_in_float32(run, name, attack, engine, slack)
        if name == "square" and outdoes_gradients(broken, len(run.data)):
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
