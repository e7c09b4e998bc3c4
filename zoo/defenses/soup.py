"""Model soups (Croce et al., 2023).

theta = sum_i w_i theta_i, over fine-tunings of one ancestor for different norms.
"""

import math

from pydantic import PositiveInt

from harness.errors import InputError
from zoo.defense import Defense


class Soup(Defense):
    weights: tuple[float, ...] = (0.6, 0.2, 0.2)
    # A soup takes no step, so the epochs that a user asks for go to its ingredients.
    ingredient_epochs: PositiveInt | None = None

    def prepare(self) -> None:
        states = [self.setup.parents[name].state_dict() for name in self.recipe.parents]
        if len(self.weights) != len(states) or not math.isclose(sum(self.weights), 1):
            raise InputError(f"a soup of {', '.join(self.recipe.parents)} needs {len(states)} weights that sum to 1")
        for name, tensor in self.net.state_dict().items():
            tensor.copy_(sum(weight * state[name] for weight, state in zip(self.weights, states, strict=True)))
            if name.endswith("running_var"):
                tensor.clamp_(min=0)  # negative weights extrapolate
