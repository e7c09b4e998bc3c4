"""The optimizer, its schedule and the all-reduce, behind the two calls that a defense makes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from harness.cluster import Cluster
from zoo.muon import Muon
from zoo.recipe import MOMENTUM, Recipe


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
    descent = torch.optim.SGD(groups, momentum=MOMENTUM, nesterov=recipe.optimizer != "sgd", **options)
    return [descent, Muon(filters, rate)] if filters else [descent]


class Updates:
    """The count of updates and the sum of losses live on the device, so that a replayed step advances them too."""

    def __init__(self, recipe: Recipe, parameters: list[nn.Parameter], total: int, cluster: Cluster) -> None:
        self.recipe, self.parameters, self.total, self.cluster = recipe, parameters, total, cluster
        device = parameters[0].device
        moments = [(update + 0.5) / total for update in range(total)]
        schedule = [(recipe.learning_rate(moment), recipe.momentum_at(moment)) for moment in moments]
        self.schedule, self.rate = torch.tensor(schedule, device=device), torch.zeros((), device=device)
        self.cycles = recipe.optimizer != "adam" and any(value != MOMENTUM for _, value in recipe.momentum)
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
        rate, momentum = self.schedule.index_select(0, self.done.clamp_max(self.total - 1).view(1))[0].unbind()
        self.rate.copy_(rate)
        with self._at_momentum(momentum, used) if self.cycles else nullcontext():
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        self.done += 1

    @contextmanager
    def _at_momentum(self, momentum: Tensor, used: list[nn.Parameter]) -> Iterator[None]:
        """SGD takes its momentum from Python, which a replayed step cannot change. So its velocities are scaled."""
        state = self.optimizers[0].state

        def moving() -> tuple[list[Tensor], list[Tensor]]:
            weights: list[Tensor] = [weight for weight in used if "momentum_buffer" in state.get(weight, ())]
            return weights, [state[weight]["momentum_buffer"] for weight in weights]

        if velocities := moving()[1]:
            torch._foreach_mul_(velocities, momentum / MOMENTUM)
        yield
        if self.recipe.optimizer != "sgd":  # Nesterov's step looks ahead by the momentum once more
            weights, velocities = moving()
            with torch.no_grad():
                torch._foreach_sub_(weights, torch._foreach_mul(velocities, self.rate * (momentum - MOMENTUM)))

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
