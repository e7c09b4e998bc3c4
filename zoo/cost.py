"""A recipe's arithmetic, which unlike its seconds is the same on every machine."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from harness.cluster import Cluster
from harness.data.arrays import from_arrays
from harness.subject import own_generators
from zoo import architectures
from zoo.architectures.convnets import Shape
from zoo.batches import Batches
from zoo.recipe import Recipe
from zoo.training import build_defense
from zoo.updates import Updates

CPU = torch.device("cpu")
SAMPLE = 2


class _Counter(TorchDispatchMode):
    """torch's own FlopCounterMode follows modules with hooks, which an attack's `autograd.grad` refuses."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs or {}, out_val=result)
        return result


def flops_per_example(recipe: Recipe, shape: Shape, classes: int) -> float:
    """Of the passes in one training step, counted. The optimizer's own arithmetic is left out."""
    small = recipe.model_copy(update={"batch_size": SAMPLE, "optimizer": "sgd", "mixed_precision": False})
    data = from_arrays(torch.linspace(0, 1, SAMPLE).view(-1, 1, 1, 1).repeat(1, *shape), torch.arange(SAMPLE))
    with own_generators(CPU), torch.enable_grad():
        parents = {name: architectures.of_recipe(recipe, shape, classes) for name in recipe.needs}
        defense = build_defense(small, data, classes, parents, None, CPU, Cluster())
        batch = next(Batches(small, data, classes, None, CPU, Cluster()).epoch(0))
        with _Counter() as counter:  # type: ignore[no-untyped-call]
            defense.step(batch, Updates(small, list(defense.parameters()), 1, Cluster()))
    return float(counter.flops) / SAMPLE
