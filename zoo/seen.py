"""Which images a model was trained on, in a few bits each, so that they cannot pass for test images."""

import base64
import math
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from harness.storage import Frozen

BITS_EACH = 4
HASHES = 3
MAX_IMAGES = 2**16
MIN_BYTES = 512
STANDARD_ERRORS = 5


class SeenImages(Frozen):
    """A Bloom filter of `Data.digests`. Of a large data set it holds a share, which the digests choose."""

    share: float = Field(gt=0, le=1)
    bits: str = Field(pattern=r"^([A-Za-z0-9+/]{4})+$")  # base64

    @classmethod
    def of(cls, digests: NDArray[np.int32]) -> Self:
        share = min(1, MAX_IMAGES / len(digests))
        words = _sampled(digests, share)
        bits = np.zeros(
            24 * math.ceil(max(BITS_EACH * len(words), 8 * MIN_BYTES) / 24), bool
        )  # base64 needs no padding
        bits[words % len(bits)] = True
        return cls(share=share, bits=base64.b64encode(np.packbits(bits).tobytes()).decode())

    def overlap(self, digests: NDArray[np.int32]) -> float:
        """The estimated share of these images that were trained on; 0 unless chance is ruled out."""
        bits = np.unpackbits(np.frombuffer(base64.b64decode(self.bits), np.uint8))
        words = _sampled(np.unique(digests, axis=0), self.share)
        hits, chance = int(bits[words % len(bits)].all(1).sum()), float(bits.mean()) ** HASHES
        if hits <= chance * len(words):
            return 0.0
        found = hits / len(words)
        # Chernoff's bound on the probability of so many false positives.
        divergence = found * math.log(found / chance) + (1 - found) * math.log(max(1 - found, 1e-12) / (1 - chance))
        return (found - chance) / (1 - chance) if len(words) * divergence > STANDARD_ERRORS**2 / 2 else 0.0


def _sampled(digests: NDArray[np.int32], share: float) -> NDArray[np.uint32]:
    words = np.ascontiguousarray(digests).view(np.uint32)
    return words[words[:, HASHES] / 2**32 < share, :HASHES]
