"""Collaborative adversarial training (Liu et al., 2023): two networks, each taught by the other on its own attack.

f trains by TRADES on u, and g by logit pairing on v. alpha (L_f + L_g) + (1 - alpha) L_c, where
L_c = KL(sg p_g(u) || p_f(u)) + KL(sg p_f(v) || p_g(v)).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.objectives import cross_entropy, kl
from zoo.batches import Batch
from zoo.defense import Defense
from zoo.defenses.trades import trades_attack, trades_loss
from zoo.network import Network


class Cat(Defense):
    replayable = True
    alpha: float = 0.05
    beta: float = 6.0

    def prepare(self) -> None:
        self.peer = self.setup.new_network()

    def perturb(self, batch: Batch) -> Tensor:
        u = trades_attack(self, self.net, batch)
        v = self.attack(
            cross_entropy(batch.targets), batch.ball, batch.ball.sample(batch.draws), self.frozen(self.peer)
        )
        return torch.stack([u, v])

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        (u, v), f, g = adversarial, self.net, self.peer
        f_x, f_u, g_x, g_v = f(batch.images), f(u), g(batch.images), g(v)
        with torch.no_grad():
            g_u, f_v = g(u), f(v)
        loss_f = trades_loss(f_x, f_u, batch.targets, self.beta)
        loss_g = (F.cross_entropy(g_x, batch.targets) + F.cross_entropy(g_v, batch.targets)) / 2 + F.mse_loss(g_v, g_x)
        collaboration = (kl(g_u, f_u) + kl(f_v, g_v)).mean()
        return self.alpha * (loss_f + loss_g) + (1 - self.alpha) * collaboration

    def exports(self) -> list[Network]:
        return [self.net, self.peer]
