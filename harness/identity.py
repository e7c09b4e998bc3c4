"""All that decides a result, and the one test of whether stored work may stand in for new work."""

import math
from typing import Annotated, Self

from pydantic import Field

from harness.storage import Frozen
from harness.threat import Threat

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
# Relative differences that other hardware may cause. A gradient moves more, since a ReLU near 0 may switch.
LEAD_TOLERANCE = 1e-3
SLOPE_TOLERANCE = 0.05


class Function(Frozen):
    """What a model computes, beyond its weights."""

    # Of the operations that a pass runs, their constants, and the user's code that calls them.
    sha256: Sha256
    # In words, from the layers that have a `description`: normalization, mirroring and the like.
    steps: list[str]
    # On fixed inputs, the gaps between the top logits and the length of a gradient. Empty for a random model.
    leads: list[float]
    slopes: list[float]

    def behaves_like(self, other: "Function") -> bool:
        """Holds over machines and library versions, which `sha256` need not."""
        return _close(self.leads, other.leads, LEAD_TOLERANCE) and _close(self.slopes, other.slopes, SLOPE_TOLERANCE)


def _close(first: list[float], second: list[float], share: float) -> bool:
    slack = share * max(map(abs, first), default=0)
    return len(first) == len(second) and all(
        math.isclose(a, b, abs_tol=slack) for a, b in zip(first, second, strict=True)
    )


class Options(Frozen):
    """What strengthens a protocol. None, or False, where it was not used."""

    replay: Sha256 | None = None
    surrogate: Sha256 | None = None
    eot_draws: int | None = None  # only a random model has any
    certify: bool = False

    def lacks(self, other: "Options") -> list[str]:
        """What `other` had that these do not."""
        lost = {
            "replay": bool(other.replay) > bool(self.replay),
            "surrogate": bool(other.surrogate) > bool(self.surrogate),
            "larger number of EOT draws": (other.eot_draws or 0) > (self.eot_draws or 0),
            "certificate": other.certify > self.certify,
        }
        return [name for name, found in lost.items() if found]


class Identity(Frozen):
    weights: Sha256
    function: Function | None  # unknown in records of format 1, which therefore match nothing
    data: Sha256
    threat: Threat
    protocol: str
    protocol_version: int
    seed: int
    options: Options

    def differences(self, stored: Self) -> list[str]:
        """Why stored work may not be reused, in words that follow "another". It may be if there is nothing."""
        ours, theirs = self.function, stored.function
        same_function = ours and theirs and ours.sha256 == theirs.sha256 and ours.behaves_like(theirs)
        changed = {
            "model": self.weights != stored.weights,
            "data set": self.data != stored.data,
            # A function is observed on the data, so it can be compared only where the data is the same.
            "model code or preprocessing": (self.weights, self.data) == (stored.weights, stored.data)
            and not same_function,
            "threat model": self.threat != stored.threat,
            "protocol": (self.protocol, self.protocol_version) != (stored.protocol, stored.protocol_version),
            "seed": self.seed != stored.seed,
            "replay": self.options.replay != stored.options.replay,
            "surrogate": self.options.surrogate != stored.options.surrogate,
            "number of EOT draws": self.options.eot_draws != stored.options.eot_draws,
            "choice to certify": self.options.certify != stored.options.certify,
        }
        return [name for name, found in changed.items() if found]
