"""Independent jobs side by side, on one thread each, or in turn on all threads."""

from collections.abc import Callable, Iterable, Iterator
from multiprocessing import get_context

import torch


def side_by_side(work: Callable, jobs: Iterable, processes: int) -> Iterator:
    if processes == 1:
        yield from map(work, jobs)
        return
    with get_context("spawn").Pool(processes, torch.set_num_threads, [1]) as pool:
        yield from pool.imap_unordered(work, jobs)
