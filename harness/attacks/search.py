"""The adaptive protocol's searches, as schedules of rounds over (example, rival class) pairs."""

import math
from dataclasses import replace

from torch import Tensor

from harness.attacks.apgd import apgd
from harness.attacks.climb import Climb
from harness.attacks.fab import fab
from harness.attacks.pairs import Corner, Pairs, Round
from harness.attacks.task import Attack, Task, each_target
from harness.ball import L1Ball
from harness.engine import Engine
from harness.objectives import chance_of_error, dlr, rival_lead

OPENING = Climb(2, 1.5)
MAX_SPREAD = 8


def _spread(task: Task) -> float:
    """How much further apart local optima lie than on 32x32 colour images: fewer pixels average less away."""
    return min(max(math.sqrt(3 * 32 * 32 / task.ball.center[0].numel()), 1), MAX_SPREAD)


def _schedule(*rounds: Round, opening: Climb = OPENING, spreads: bool = False) -> Attack:
    def attack(engine: Engine, task: Task) -> Tensor:
        pairs = Pairs(engine, task, opening)
        for round_ in rounds:
            pairs.play(replace(round_, slack=round_.slack * _spread(task)) if spreads else round_)
        return task.ball.pull_inside(pairs.best.points)

    return attack


_dense = _schedule(
    Round(Corner),
    Round(Climb(3, 2), slack=0.5, trend=0.6, start="best"),
    Round(Climb(8, 1), slack=0.1, trend=1.0, start="best"),
    Round(Climb(25, 2), slack=0.07, trend=1.0),
    # Another loss has other optima, which restarts on the lead seldom find.
    Round(apgd(dlr), slack=0.03, trend=1.0),
    Round(Climb(50, 2), slack=0.015, trend=1.0),
    Round(Climb(40, 0.3), slack=0.004, trend=0.5, start="best", exact=True),
    spreads=True,
)
# In L1, runs from different starts end far apart, so pairs get more slack and more restarts.
_sparse = _schedule(
    Round(apgd(rival_lead, 5)),
    Round(apgd(rival_lead, 12), slack=2.0),
    Round(apgd(rival_lead, 40), slack=0.8),
    *(Round(apgd(rival_lead), slack) for slack in (0.4, 0.3, 0.2, 0.15, 0.1, 0.1, 0.05, 0.05)),
    Round(Climb(40, 0.1), slack=0.02, start="best", exact=True),
)


def search(engine: Engine, task: Task) -> Tensor:
    """The short search, which prunes as if the loss were nearly linear over the ball."""
    return (_sparse if isinstance(task.ball, L1Ball) else _dense)(engine, task)


SOFT = Round(Climb(30, momentum=0, softness=0.3))
SHAKEN = Round(Climb(30, noise=0.6))
WIDE = Round(Climb(30, softness=1, widening=2))
HOP = Round(Climb(20, 0.5, softness=0.1, noise=0.3), start="hop")
RESTARTS = (SOFT, HOP, SHAKEN, HOP, WIDE, HOP) * 5

deep_search = _schedule(
    Round(Climb(12, softness=0.5)),
    Round(Climb(14, noise=0.6, widening=1)),
    *(replace(round_, slack=0.7, leaders=2) for round_ in (SOFT, WIDE, SHAKEN)),
    Round(fab(30), slack=0.3, leaders=1),
    Round(apgd(dlr), slack=0.3, leaders=1),
    *(replace(round_, slack=0.4 * 0.93**turn) for turn, round_ in enumerate(RESTARTS)),
    Round(Climb(40, 0.2), slack=0.03, start="best", exact=True),
)

# For a random model. Momentum averages its draws over the steps, so only the closest pairs need many in each.
noisy_search = _schedule(
    Round(Climb(6, 1.5, draws=1)),
    Round(Climb(30, momentum=0.8, draws=2), slack=0.5, leaders=1, start="best"),
    Round(Climb(20, 0.3, momentum=0.8), slack=0.1, start="best"),
    opening=Climb(10, 1.5, draws=1),
)


def outvote(engine: Engine, task: Task) -> Tensor:
    """A random model is judged by a majority, so spend nothing on draws that are already wrong, or far from it."""
    climb = Climb(40, momentum=0.8, draws=4, loss=lambda labels, _: chance_of_error(labels, engine.noise))
    return each_target(climb)(engine, task)
