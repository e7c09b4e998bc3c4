"""The base class of defenses: min over weights of `loss`, at the points that `perturb` finds."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, get_origin, get_type_hints

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn
from torch.nn import functional as F

from harness.attacks.pgd import ascend
from harness.ball import Ball
from harness.cluster import Cluster
from harness.data import Data
from harness.engine import Engine
from harness.errors import InputError, blamed_on, lookup
from harness.objectives import Objective
from zoo.batches import Batch
from zoo.network import Network
from zoo.recipe import Recipe
from zoo.updates import Updates


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    data: Data
    classes: int
    examples: int  # how many values `Batch.index` can take
    new_network: Callable[[], Network]
    parents: Mapping[str, Network]
    cluster: Cluster


class Defense(nn.Module):
    """As it stands, plain training. Annotated class attributes with a default are settings.

    State belongs in buffers and submodules, which are saved and resumed.
    """

    norms: ClassVar[tuple[str, ...]] = ("Linf", "L2", "L1")
    # Whether a step may be recorded as a CUDA graph: given its `branch`, it must launch the same kernels every time,
    # and read nothing back. Each class says so for itself, since a subclass may add state in Python.
    replayable: ClassVar[bool] = True

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup, self.recipe = setup, setup.recipe
        vars(self).update(self.check(self.recipe))
        self.net = setup.new_network()
        self.prepare()

    @classmethod
    def check(cls, recipe: Recipe) -> dict[str, Any]:
        """The recipe's settings for this defense, validated."""
        if recipe.threat.norm not in cls.norms:
            raise InputError(f"{recipe.defense} is defined for {' and '.join(cls.norms)} only, not {recipe.norm}")
        known: dict[str, Any] = dict.fromkeys(Recipe.model_fields) | {
            name: hint
            for name, hint in get_type_hints(cls, include_extras=True).items()
            if hasattr(cls, name) and name not in nn.Module.__annotations__ and get_origin(hint) is not ClassVar
        }
        settings = {}
        for name, value in recipe.settings.items():
            with blamed_on(f"bad setting {name}"):
                settings[name] = TypeAdapter(lookup(known, name, "setting")).validate_python(value)
        return settings

    def prepare(self) -> None:
        """Create buffers and further networks."""

    def perturb(self, batch: Batch) -> Tensor:
        return batch.images

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        return F.cross_entropy(self.net(adversarial), batch.targets)

    def step(self, batch: Batch, updates: Updates) -> None:
        updates.backward(self.loss(batch, self.perturb(batch)))
        updates.update()

    def branch(self, batch: Batch) -> Hashable:
        """All that `step` decides from `batch.number` and `batch.progress`."""
        return None

    @property
    def replayed(self) -> bool:
        return bool(vars(type(self)).get("replayable")) and self.net.graphs and self.setup.cluster.size == 1

    def updates_per_batch(self) -> int:
        return 1

    def finish_epoch(self) -> None:
        """Called before the weights are checked and saved."""

    def exports(self) -> list[Network]:
        """The networks among which validation chooses."""
        return [self.net]

    def frozen(self, net: Network | None = None) -> Engine:
        return (net or self.net).frozen(self.recipe.batch_size // self.setup.cluster.size, graphs=not self.replayed)

    def attack(self, objective: Objective, ball: Ball, start: Tensor, engine: Engine | None = None) -> Tensor:
        """Maximize `objective` with the recipe's multi-step attack."""
        engine, recipe = engine or self.frozen(), self.recipe
        if not recipe.attack_adam:
            return ascend(engine, ball, objective, start, recipe.attack_steps, recipe.attack_step_size)
        points = start.clone()
        adam = torch.optim.Adam([points], maximize=True, capturable=points.is_cuda)
        for step in range(recipe.attack_steps):
            adam.param_groups[0]["lr"] = recipe.attack_adam * (
                1 if 2 * step < recipe.attack_steps else recipe.attack_adam_drop
            )
            points.grad = engine.gradient(points, objective)[2]
            adam.step()
            points.copy_(ball.project(points))
        return points.detach()

    def share(self, buffer: Tensor, index: Tensor, values: Tensor) -> None:
        """Write per-example state, so that every process has all of it."""
        cluster = self.setup.cluster
        buffer[cluster.concatenate(index)] = cluster.concatenate(values).to(buffer.dtype)


def near(batch: Batch) -> Tensor:
    """A start just off the clean image, where a divergence from the clean output has a gradient."""
    return batch.ball.project(batch.images + 0.001 * batch.draws.normal(*batch.images.shape[1:]))


def ramp(clock: Tensor, start: float, length: float) -> Tensor:
    """0 until `start`, then rising to 1 over `length`."""
    return ((clock - start) / length).clamp(0, 1) if length else (clock >= start).to(clock.dtype)
