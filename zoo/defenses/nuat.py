"""NuAT (Sriramanan et al., 2021): CE(Z(X), Y) + lambda ||Z(X') - Z(X)||_* / B, with a single-step attack."""

from torch import Tensor
from torch.nn import functional as F

from harness.attacks.pgd import ascend
from zoo.batches import Batch
from zoo.defense import Defense, ramp
from zoo.polar import polar


class Nuat(Defense):
    replayable = True
    norms = ("Linf",)
    weight: float = 4.5
    ramp: float = 0.9

    def penalty(self, batch: Batch, clean: Tensor, perturbed: Tensor) -> Tensor:
        difference = perturbed - clean
        nuclear = (polar(difference.detach()) * difference).sum()
        return self.weight * ramp(batch.clock, 0, self.ramp) * nuclear / len(clean)

    def branch(self, batch: Batch) -> str:
        return "penalized" if batch.number % 2 else "plain"

    def perturb(self, batch: Batch) -> Tensor:
        engine, ball = self.frozen(), batch.ball
        clean = engine.logits(batch.images) if self.branch(batch) == "penalized" else None

        def objective(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, batch.targets) + (0 if clean is None else self.penalty(batch, clean, logits))

        start = ball.project(batch.images + ball.radius / 2 * batch.draws.signs(*batch.images.shape[1:]))
        return ascend(engine, ball, objective, start, steps=1, step_size=1)

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        clean = self.net(batch.images)
        return F.cross_entropy(clean, batch.targets) + self.penalty(batch, clean, self.net(adversarial))
