"""The optimizer, its schedule and the all-reduce, behind the two calls that a defense makes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness.cluster import Cluster
from zoo.muon import Muon
from zoo.recipe import Recipe


def _optimizers(recipe: Recipe, parameters: list[nn.Parameter], rate: Tensor) -> list[torch.optim.Optimizer]:
    filters = [p for p in parameters if p.ndim == 4] if recipe.optimizer == "muon" else []
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim > 1 and not (filters and p.ndim == 4)]},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": recipe.weight_decay * recipe.decay_norms},
    ]
    # Only the fused kernels read the rate on the device, as a CUDA graph needs.
    options: dict[str, Any] = {"lr": rate, "weight_decay": recipe.weight_decay, "fused": rate.is_cuda}
    if recipe.optimizer == "adam":
        return [torch.optim.Adam(groups, capturable=rate.is_cuda, **options)]
    descent = torch.optim.SGD(groups, momentum=0.9, nesterov=recipe.optimizer != "sgd", **options)
    return [descent, Muon(filters, rate)] if filters else [descent]


class Updates:
    """The count of updates and the sum of losses live on the device, so that a replayed step advances them too."""

    def __init__(self, recipe: Recipe, parameters: list[nn.Parameter], total: int, cluster: Cluster) -> None:
        self.recipe, self.parameters, self.total, self.cluster = recipe, parameters, total, cluster
        device = parameters[0].device
        rates = [recipe.learning_rate((update + 0.5) / total) for update in range(total)]
        self.rates, self.rate = torch.tensor(rates, device=device), torch.zeros((), device=device)
        self.done = torch.zeros((), dtype=torch.long, device=device)
        self.optimizers = _optimizers(recipe, parameters, self.rate)
        self.loss_sum, self.losses = torch.zeros((), device=device), torch.zeros((), device=device)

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
        self.rate.copy_(self.rates.take(self.done.clamp_max(self.total - 1)))
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.done += 1

    def _note(self, loss: Tensor) -> None:
        self.loss_sum += loss.detach().float()
        self.losses += 1

    def take_mean_loss(self) -> float:
        mean = float(self.cluster.total(self.loss_sum) / self.losses.clamp_min(1)) / self.cluster.size
        self.loss_sum.zero_()
        self.losses.zero_()
        return mean

    def state(self) -> dict[str, Any]:
        names = "optimizer", "muon"
        return {"updates": int(self.done)} | {
            name: o.state_dict() for name, o in zip(names, self.optimizers, strict=False)
        }

    def restore(self, state: dict[str, Any]) -> None:
        """The options stay this device's own, so a run may resume on another."""
        self.done.fill_(state["updates"])
        for name, optimizer in zip(("optimizer", "muon"), self.optimizers, strict=False):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state[name]["state"]})
            for group in optimizer.param_groups:
                group["lr"] = self.rate
