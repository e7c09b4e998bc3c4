"""The pyautoattack package, for those who must cite it."""

import logging
import sys

from torch import Tensor, nn

from harness.attacks.task import Attack, Task
from harness.engine import Engine
from harness.errors import InputError, blamed_on
from harness.threat import Threat

BATCH_SIZE = 250  # the package's default; its draws depend on it


class _Metered(nn.Module):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine

    def _count_backward(self, gradient: Tensor) -> None:
        self.engine.meter.backward += len(gradient)

    def forward(self, images: Tensor) -> Tensor:
        logits = self.engine.forward(images)
        self.engine.meter.forward += len(images)
        if images.requires_grad and logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits


def _rehearse_square(threat: Threat, image: Tensor) -> None:
    """It fails on some shapes, and runs last, so it is tried first on a model that nothing fools."""
    from pyautoattack import AutoAttack

    def constant(images: Tensor) -> Tensor:
        return images.new_tensor([1, 0]).expand(len(images), -1)

    square = AutoAttack(nn.Identity(), device=image.device, eps=threat.eps, norm=threat.norm).square
    square.predict, square.n_queries = constant, 2
    with blamed_on(f"pyautoattack's Square fails on images of {tuple(image.shape[1:])}; use the autoattack protocol"):
        square.perturb(image, image.new_zeros(1).long())


def reference(threat: Threat, classes: int, random: bool) -> Attack:
    if classes < 4:
        raise InputError(
            f"pyautoattack needs 4 classes or more, and the model has {classes}; use the autoattack protocol"
        )

    def attack(engine: Engine, task: Task) -> Tensor:
        from pyautoattack import AutoAttack

        logging.getLogger("auto-attack").addHandler(logging.NullHandler())
        images = task.ball.center
        if not random:
            _rehearse_square(threat, images[:1])
        version = "rand" if random else "standard"
        package = AutoAttack(
            _Metered(engine), device=images.device, eps=threat.eps, norm=threat.norm, seed=task.seed, version=version
        )
        for targeted in package.apgd_targeted, package.fab:
            targeted.n_target_classes = min(targeted.n_target_classes, classes - 1)
        tracer = sys.gettrace()
        try:
            adversarial, _ = package.run_standard_evaluation(images, task.labels, batch_size=BATCH_SIZE)
        finally:
            sys.settrace(tracer)  # the package clears it, which blinds debuggers and coverage
        return task.ball.pull_inside(adversarial.detach())

    return attack
