"""What an evaluation found, in the form in which it is stored."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from harness.data_info import DataInfo as DataInfo
from harness.evidence import Evidence
from harness.identity import Function, Identity, Options
from harness.identity import Sha256 as Sha256
from harness.packing import Column
from harness.statistics import interval
from harness.storage import Document, Frozen
from harness.threat import Threat

if TYPE_CHECKING:
    import pandas as pd

# A change to what a protocol runs raises its version, and versions never share a ranking.
PROTOCOL_VERSIONS = {"adaptive": 3, "autoattack": 2, "reference": 1, "pgd": 1, "fgsm": 1, "replay": 1}
RECORD_FILE = "result.json"
PERTURBATIONS_FILE = "perturbations.npz"
MISCLASSIFIED = "misclassified"
NEAR_CHANCE = "near-chance"
TRAINING_IMAGES = "training-images"
FLAGS = {
    "random": "The model gives different outputs for the same input, so single gradients are noise.",
    "softmax-output": "The model returns probabilities, whose gradients vanish where it is confident.",
    "saturated-output": "The logits lie so far apart that the gradient of cross-entropy underflows.",
    "zero-gradient": "Input gradients are zero or cannot be computed.",
    "nan-gradient": "Input gradients are not finite.",
    "misleading-gradient": "Input gradients do not predict how the outputs change.",
    "black-box-wins": "An attack without gradients did better than the attacks with them.",
    NEAR_CHANCE: "Clean accuracy is near chance.",
    TRAINING_IMAGES: "The model was trained on these images, so both accuracies are too high.",
}


def masking(flags: list[str]) -> set[str]:
    return set(flags) - {NEAR_CHANCE, TRAINING_IMAGES}


class ModelInfo(Frozen):
    sha256: Sha256
    parameters: int
    classes: int


class Audit(Frozen):
    """The check that the adaptive search ran on examples that it had given up on."""

    examples: list[int]
    given_up: int
    attacks: list[str]
    broken: int
    widened: bool


@dataclass(frozen=True)
class Finding:
    test: str
    suspicious: bool
    measured: str
    explanation: str  # what it means when the test fires

    def __str__(self) -> str:
        line = f"{'FLAG' if self.suspicious else 'ok':<5}{self.test:<21}{self.measured}"
        return f"{line}\n{'':<26}{self.explanation}" if self.suspicious else line


class Record(Document):
    # Format 1 lacks `function`, `options` and `evidence`.
    format: Literal[1, 2] = 2  # type: ignore[assignment]
    protocol: str
    protocol_version: int
    threat: Threat
    seed: int
    options: Options = Options()
    model: ModelInfo
    function: Function | None = None
    data: DataInfo
    n: int = Field(gt=0)
    clean_accuracy: float
    robust_accuracy: float
    robust_interval: tuple[float, float]
    certified_accuracy: float | None = None
    flags: list[str]
    evidence: Evidence | None = None
    audit: Audit | None = None
    forward_passes: int
    backward_passes: int
    seconds: float
    environment: dict[str, str]
    labels: Column[int]
    predictions: Column[int]
    broken_by: Column[str | None]
    certified: Column[bool] | None = None

    @model_validator(mode="after")
    def _figures_follow_from_outcomes(self) -> Self:
        columns = (self.labels, self.predictions, self.broken_by, self.certified or self.labels)
        if any(len(column) != self.n for column in columns):
            raise ValueError(f"the per-example outcomes do not number n = {self.n}")
        correct, robust = self.clean_correct, self.robust
        certified = np.array(self.certified or False)
        if (robust & ~correct).any() or (certified & ~robust).any():
            raise ValueError("certified <= robust <= clean does not hold for every example")
        stated = (self.clean_accuracy, self.robust_accuracy, self.certified_accuracy or 0, *self.robust_interval)
        counted = (correct.mean(), robust.mean(), certified.mean(), *interval(int(robust.sum()), self.n))
        if not all(math.isclose(a, b, abs_tol=1e-7) for a, b in zip(stated, counted, strict=True)):
            raise ValueError("the stated accuracy does not match the per-example outcomes")
        return self

    def __str__(self) -> str:
        low, high = self.robust_interval
        certified = "" if self.certified_accuracy is None else f", certified {self.certified_accuracy:.2%}"
        flags = f"; FLAGGED: {', '.join(self.flags)}" if self.flags else ""
        return (
            f"clean {self.clean_accuracy:.2%}, robust {self.robust_accuracy:.2%} (95%: {low:.1%} to {high:.1%})"
            f"{certified}; {self.threat}, {self.protocol}, n={self.n}{flags}"
        )

    @property
    def identity(self) -> Identity:
        return Identity(
            weights=self.model.sha256,
            function=self.function,
            data=self.data.sha256,
            threat=self.threat,
            protocol=self.protocol,
            protocol_version=self.protocol_version,
            seed=self.seed,
            options=self.options.model_copy(update={"certify": self.certified is not None}),
        )

    @property
    def known_protocol(self) -> bool:
        """Whether this epsboard runs that version of the protocol, or a later and stronger one."""
        return 1 <= self.protocol_version <= PROTOCOL_VERSIONS.get(self.protocol, 0)

    @property
    def clean_correct(self) -> NDArray[np.bool_]:
        return np.asarray(np.equal(self.labels, self.predictions))

    @property
    def robust(self) -> NDArray[np.bool_]:
        return np.array([attack is None for attack in self.broken_by])

    @property
    def masking_flags(self) -> set[str]:
        return masking(self.flags)

    @property
    def examples(self) -> "pd.DataFrame":
        import pandas as pd

        columns = {
            "label": self.labels,
            "prediction": self.predictions,
            "clean_correct": self.clean_correct,
            "robust": self.robust,
            "broken_by": self.broken_by,
        }
        return pd.DataFrame(columns | ({"certified": self.certified} if self.certified else {}))
