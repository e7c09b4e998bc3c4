"""A record together with its adversarial images, and the folder that holds both."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from harness.data import Data
from harness.errors import InputError, blamed_on
from harness.record import PERTURBATIONS_FILE, RECORD_FILE, Audit, Record
from harness.storage import replacing

if TYPE_CHECKING:
    import pandas as pd

PERTURBATIONS_FORMAT = 1


@dataclass(frozen=True, repr=False)
class Result:
    record: Record
    data: Data
    # The verified adversarial images, by position in the data.
    found: Mapping[int, Tensor]

    @property
    def clean_accuracy(self) -> float:
        return self.record.clean_accuracy

    @property
    def robust_accuracy(self) -> float:
        return self.record.robust_accuracy

    @property
    def certified_accuracy(self) -> float | None:
        return self.record.certified_accuracy

    @property
    def flags(self) -> list[str]:
        return self.record.flags

    @property
    def audit(self) -> Audit | None:
        return self.record.audit

    @property
    def forward_passes(self) -> int:
        return self.record.forward_passes

    @property
    def backward_passes(self) -> int:
        return self.record.backward_passes

    @cached_property
    def examples(self) -> "pd.DataFrame":
        return self.record.examples

    @cached_property
    def adversarial(self) -> Tensor:
        """For each example its verified adversarial image, else the clean one."""
        images = self.data.images(torch.arange(len(self.data)))
        for index, image in self.found.items():
            images[index] = image
        return images.to(self.data.pixels.device)

    def __repr__(self) -> str:
        return f"Result({self.record})"

    def save(self, folder: Path | str) -> None:
        # The record comes last: a folder counts as a result once it has one.
        self.save_perturbations(Path(folder) / PERTURBATIONS_FILE)
        self.record.write(Path(folder) / RECORD_FILE)

    def save_perturbations(self, path: Path) -> None:
        """Differences only, which compress well and hold no picture of the data."""
        index = torch.tensor(sorted(self.found), dtype=torch.long)
        delta = self.data.images(index).neg_()
        for row, example in enumerate(index.tolist()):
            delta[row] += self.found[example]
        with replacing(path) as draft, draft.open("wb") as file:
            np.savez_compressed(file, format=PERTURBATIONS_FORMAT, index=index.numpy(), delta=delta.numpy())


def load_perturbations(path: Path, data: Data) -> dict[int, Tensor]:
    """The stored adversarial images for those examples that `data` holds."""
    with blamed_on(f"cannot read {path}"), np.load(path) as stored:
        if stored["format"] != PERTURBATIONS_FORMAT:
            raise InputError(f"{path} has format {stored['format']}; upgrade epsboard to read it")
        index, delta = torch.from_numpy(stored["index"]), torch.from_numpy(stored["delta"])
        held = index < len(data)
        images = data.images(index[held]).add_(delta[held]).clamp_(0, 1)
        return dict(zip(index[held].tolist(), images, strict=True))
