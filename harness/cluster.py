"""The processes that share one job."""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch import distributed as dist

from harness.errors import InputError
from harness.hardware import best_device

T = TypeVar("T")
PATIENCE = timedelta(days=14)  # one process may wait while another trains a whole row


@cache
def _group() -> "dist.ProcessGroup":
    """A group of our own, since modules of torch keep the default one alive once it is destroyed.

    Its threads would then free their last tensors while Python shuts down, which aborts the process.
    """
    return cast("dist.ProcessGroup", dist.new_group(timeout=PATIENCE))


def _leave() -> None:
    _group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@dataclass(frozen=True)
class Cluster:
    """The default is a process on its own, whose collectives return what they are given."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> "Cluster":
        """All the processes that torchrun started, or this one alone."""
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            device = best_device()
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
            atexit.register(_leave)
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    @property
    def leads(self) -> bool:
        """Only the leader reads and writes files, so machines need not share a disk."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, _group())
        return values

    def from_leader(self, work: Callable[[], T]) -> T:
        """Run `work` on the leader. Every process gets its result, or its complaint about the input."""
        outcome: T | InputError | None = None
        if self.leads:
            try:
                outcome = work()
            except InputError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, InputError):
            raise outcome
        return cast(T, outcome)

    def total(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor, group=_group())
        return tensor

    def mean(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each tensor averaged over the processes, in one message."""
        if self.size == 1 or not tensors:
            return tensors
        flat = self.total(torch.cat([tensor.flatten() for tensor in tensors])) / self.size
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [torch.empty_like(like).copy_(part.view(like.shape)) for part, like in zip(parts, tensors, strict=True)]

    def concatenate(self, tensor: Tensor) -> Tensor:
        """Equal shares from all the processes, in rank order."""
        if self.size == 1:
            return tensor
        shares = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(shares, tensor.contiguous(), _group())
        return torch.cat(shares)
