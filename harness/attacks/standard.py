"""AutoAttack's members, at their standard budgets."""

from torch import Tensor

from harness.attacks.apgd import apgd
from harness.attacks.fab import fab
from harness.attacks.square import square
from harness.attacks.task import Attack, each_target
from harness.objectives import Objective, cross_entropy, dlr
from harness.threat import Norm


def _cross_entropy(labels: Tensor, _targets: Tensor) -> Objective:
    return cross_entropy(labels)


def standard_attacks(norm: Norm, random: bool, steps: int = 100) -> dict[str, Attack]:
    if random:
        return {"apgd-ce": each_target(apgd(_cross_entropy, steps)), "apgd-dlr": each_target(apgd(dlr, steps))}
    sparse = norm == "L1"
    return {
        "apgd-ce": each_target(apgd(_cross_entropy, steps), restarts=5 if sparse else 1),
        "apgd-t": each_target(apgd(dlr, steps), ranks=5 if sparse else 9),
        "fab-t": each_target(fab(steps), ranks=9),
        "square": each_target(square()),
    }


def outdoes_gradients(broken_by_square: int, examples: int) -> bool:
    """AutoAttack warns at 0.2 points, which healthy models on small images reach."""
    return broken_by_square > max(2, 0.01 * examples)
