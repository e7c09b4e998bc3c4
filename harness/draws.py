"""Random numbers that belong to an example.

A draw is a hash of (example, purpose, position), not the next value of a stream. Batch size, order,
sharding and resuming therefore change nothing, and the global generator is never touched.
"""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


def stable_hash(*parts: object) -> int:
    """A signed 32-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little", signed=True)


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's finalizer on int32, whose shifts need a mask to be logical ones."""
    bits = (bits ^ (bits >> 16).bitwise_and_(0xFFFF)).mul_(0x85EBCA6B - 2**32)
    bits = bits.bitwise_xor_((bits >> 13).bitwise_and_(0x7FFFF)).mul_(0xC2B2AE35 - 2**32)
    return bits.bitwise_xor_((bits >> 16).bitwise_and_(0xFFFF))


@cache  # never evicted: a CUDA graph may hold the address
def _positions(count: int, device: torch.device) -> Tensor:
    return _mix(torch.arange(1, count + 1, dtype=torch.int32, device=device))


@dataclass(frozen=True)
class Draws:
    keys: Tensor  # int32, one per row

    def __getitem__(self, rows: Tensor | slice) -> "Draws":
        return Draws(self.keys[rows])

    def fork(self, *purpose: object) -> "Draws":
        """Independent draws for the same rows."""
        return Draws(_mix(self.keys + stable_hash(*purpose)))

    def forks(self, purposes: Iterable[object]) -> "Draws":
        """The rows of `fork(purpose)` for each purpose in turn."""
        salts = self.keys.new_tensor([stable_hash(purpose) for purpose in purposes])
        return Draws(_mix(self.keys + salts[:, None]).flatten())

    def fork_rows(self, salts: Tensor) -> "Draws":
        """Independent draws for rows that share an example, such as its target classes."""
        return Draws(_mix(self.keys ^ _mix(salts.int() + 2)))

    def uniform(self, *shape: int) -> Tensor:
        """In (0, 1), shaped (rows, *shape)."""
        bits = _mix(self.keys[:, None] ^ _positions(math.prod(shape), self.keys.device))
        return bits.bitwise_and_(2**23 - 1).float().add_(0.5).div_(2**23).view(len(self.keys), *shape)

    def symmetric(self, *shape: int) -> Tensor:
        """Uniform in (-1, 1), and never 0."""
        return self.uniform(*shape).mul_(2).sub_(1)

    def signs(self, *shape: int) -> Tensor:
        return self.symmetric(*shape).sign_()

    def normal(self, *shape: int) -> Tensor:
        return self.symmetric(*shape).erfinv_().mul_(math.sqrt(2))
