"""Whole training steps as CUDA graphs, since launching a step's thousand kernels takes longer than running them."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from torch import Tensor

from harness.draws import Draws
from zoo.batches import Batch

# Run as they are, so that twins, optimizer state and compiled kernels exist before the recording.
WARM_UP_STEPS = 2


def _tensors(batch: Batch) -> list[Tensor]:
    return [batch.images, batch.labels, batch.targets, batch.index, batch.draws.keys, batch.clock]


class Replayed:
    """Records `step` once for each value of `branch`, and replays it on later batches."""

    def __init__(self, step: Callable[[Batch], None], branch: Callable[[Batch], Hashable]) -> None:
        self.step, self.branch, self.stream = step, branch, torch.cuda.Stream()
        self.seen: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Batch]] = {}

    def __call__(self, batch: Batch) -> None:
        branch = self.branch(batch)
        self.seen[branch] += 1
        if self.seen[branch] <= WARM_UP_STEPS:
            self._warm_up(batch)
            return
        if branch not in self.graphs:
            self.graphs[branch] = self._record(batch)
        graph, inputs = self.graphs[branch]
        for recorded, tensor in zip(_tensors(inputs), _tensors(batch), strict=True):
            recorded.copy_(tensor)
        graph.replay()

    def _warm_up(self, batch: Batch) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.step(batch)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _record(self, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Batch]:
        images, labels, targets, index, keys, clock = (tensor.clone() for tensor in _tensors(batch))
        ball = type(batch.ball)(images, batch.ball.radius.clone())
        inputs = replace(batch, ball=ball, labels=labels, targets=targets, index=index, draws=Draws(keys), clock=clock)
        gc.collect()  # an earlier run's graph, if it were freed during the recording, would end it
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream):
            self.step(inputs)
        return graph, inputs
