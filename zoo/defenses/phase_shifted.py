"""Phase-shifted adversarial training: our reading of Kim et al. (2023), who published no code.

CE(T(x'), y) + |cos(softmax T(x'), softmax T_0(x'))|, where T_0 has no shift. Each step draws the heads' frequencies
in proportion to the gap between clean and adversarial outputs at that frequency, along the data's first principal
component. Evaluation uses the mean frequency, so the trained model is not random.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.draws import Draws
from harness.errors import InputError
from zoo.architectures.phase_heads import PhaseHeads
from zoo.batches import Batch
from zoo.defenses.fast import Fast

GRID = 16


class PhaseShifted(Fast):
    replayable = True
    max_frequency: float = 0.25  # cycles per standard deviation of the principal component
    weight: float = 1.0

    grid: Tensor
    gaps: Tensor

    @property
    def heads(self) -> PhaseHeads:
        if not isinstance(self.net.model, PhaseHeads):
            raise InputError("phase-shifted training needs phases of 1 or more")
        return self.net.model

    def prepare(self) -> None:
        sample = self.setup.data.images(torch.arange(min(len(self.setup.data), 2000))).flatten(1)
        _, spreads, directions = torch.pca_lowrank(sample, q=1, niter=10)
        self.heads.direction.copy_(directions[:, 0] * math.sqrt(len(sample)) / spreads[0])
        self.register_buffer("grid", torch.linspace(0, self.max_frequency, GRID + 1)[1:])
        self.register_buffer("gaps", torch.full((GRID,), 1e-6))

    def perturb(self, batch: Batch) -> Tensor:
        # Keyed by the clock, so that every process draws the same.
        draws = Draws(batch.clock.float()[None].view(torch.int32)).fork(self.recipe.seed)
        chances = draws.uniform(len(self.heads.frequencies))[0]
        cumulative = self.gaps.cumsum(0)
        self.heads.frequencies.copy_(self.grid[torch.searchsorted(cumulative, chances * cumulative[-1])])
        return super().perturb(batch)

    def loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        outputs, position = (
            self.net.logits_through(self.heads.backbone, adversarial),
            self.heads.position(adversarial),
        )
        shifted, unshifted = self.heads.combine(outputs, position), self.heads.combine(outputs, 0 * position)
        self._measure_gaps(batch, shifted.detach())
        alike = F.cosine_similarity(shifted.softmax(1), unshifted.softmax(1)).abs().mean()
        return F.cross_entropy(shifted, batch.targets) + self.weight * alike

    def _measure_gaps(self, batch: Batch, perturbed: Tensor) -> None:
        difference = self.frozen().logits(batch.images).softmax(1) - perturbed.softmax(1)
        angles = 2 * math.pi * self.heads.position(batch.images) * self.grid
        coefficients = self.setup.cluster.total(torch.stack([angles.cos(), angles.sin()]).mT @ difference)
        self.gaps.lerp_(coefficients.norm(dim=(0, 2)).nan_to_num(0) + 1e-6, 0.1)

    def finish_epoch(self) -> None:
        self.heads.frequencies.fill_((self.grid * self.gaps).sum() / self.gaps.sum())
