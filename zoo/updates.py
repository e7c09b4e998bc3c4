"""The optimizer, its schedule and the all-reduce, behind the two calls that a defense makes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from harness.cluster import Cluster
from zoo.recipe import Recipe


class Updates:
    def __init__(self, recipe: Recipe, parameters: list[nn.Parameter], total: int, cluster: Cluster) -> None:
        self.recipe, self.parameters, self.total, self.cluster, self.done = (recipe, parameters, total, cluster, 0)
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": recipe.weight_decay},
            {
                "params": [p for p in parameters if p.ndim <= 1],
                "weight_decay": recipe.weight_decay * recipe.decay_norms,
            },
        ]
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.Adam(groups, foreach=True)
            if recipe.optimizer == "adam"
            else torch.optim.SGD(groups, momentum=0.9, nesterov=recipe.optimizer == "nesterov", foreach=True)
        )
        # Summed on the device, and read once an epoch.
        self.loss_sum, self.losses = torch.zeros((), device=parameters[0].device), 0

    def backward(self, loss: Tensor) -> None:
        """Add the loss's gradient to the weights'."""
        self._note(loss)
        loss.backward()

    def gradients(self, loss: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The loss's gradients over the whole batch, without adding them to anything."""
        self._note(loss)
        return self.cluster.mean(torch.autograd.grad(loss, weights))

    def update(self) -> None:
        """One optimizer step with the gradients added since the last."""
        used = [p for p in self.parameters if p.grad is not None]
        for parameter, gradient in zip(
            used, self.cluster.mean([p.grad for p in used if p.grad is not None]), strict=True
        ):
            parameter.grad = gradient
        if self.recipe.clip:
            nn.utils.clip_grad_norm_(used, self.recipe.clip)
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.learning_rate((self.done + 0.5) / self.total)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.done += 1

    def _note(self, loss: Tensor) -> None:
        self.loss_sum, self.losses = self.loss_sum + loss.detach().float(), self.losses + 1

    def take_mean_loss(self) -> float:
        mean = float(self.cluster.total(self.loss_sum)) / self.cluster.size / max(self.losses, 1)
        self.loss_sum, self.losses = torch.zeros_like(self.loss_sum), 0
        return mean
