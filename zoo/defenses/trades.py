"""TRADES (Zhang et al., 2019): CE(z(x), y) + beta KL(p(x) || p(x')), with x' maximizing that KL."""

from contextlib import nullcontext
from typing import Literal

from torch import Tensor
from torch.nn import functional as F

from harness.objectives import cross_entropy, kl
from harness.subject import buffers_kept
from zoo.batches import Batch
from zoo.defense import Defense, near
from zoo.network import Network

Start = Literal["near", "uniform", "fgsm"]


def _noisy(batch: Batch, start: Start) -> Tensor:
    return batch.ball.sample(batch.draws) if start == "uniform" else near(batch)


def trades_attack(defense: Defense, net: Network, batch: Batch, start: Start = "near") -> Tensor:
    engine = defense.frozen(net)
    if start == "fgsm":  # half a step, from the pass that also gives the clean logits
        clean, _, gradient = engine.gradient(batch.images, cross_entropy(batch.targets))
        points = batch.ball.step(batch.images, gradient, 0.5)
    else:
        clean, points = engine.logits(batch.images), _noisy(batch, start)
    return defense.attack(lambda logits: kl(clean, logits), batch.ball, points, engine)


def trades_loss(clean: Tensor, perturbed: Tensor, targets: Tensor, beta: float) -> Tensor:
    return F.cross_entropy(clean, targets) + beta * kl(clean, perturbed).mean()


class Trades(Defense):
    replayable = True
    beta: float = 6.0
    start: Start = "near"
    # Rebuffi et al. attack KL(mixed label || p(x')), which has cross-entropy's gradient.
    attack_labels: bool = False
    # Their BatchNorm keeps running statistics of the adversarial images alone.
    clean_statistics: bool = True

    def perturb(self, batch: Batch) -> Tensor:
        if self.attack_labels:
            return self.attack(cross_entropy(batch.targets), batch.ball, _noisy(batch, self.start))
        return trades_attack(self, self.net, batch, self.start)

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        with nullcontext() if self.clean_statistics else buffers_kept(self.net):
            clean = self.net(batch.images)
        return trades_loss(clean, self.net(adversarial), batch.targets, self.beta)
