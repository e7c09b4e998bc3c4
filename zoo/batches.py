"""Training batches, augmented on the device.

Each is a function of the seed and its number, so resuming needs no generator state.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.ball import BALLS, Ball
from harness.cluster import Cluster
from harness.data import Data, as_unit_range
from harness.draws import Draws, stable_hash
from harness.errors import InputError
from harness.rows import choose, per_row
from zoo.pools import Pool
from zoo.recipe import Recipe

# A GPU augments many batches in the time that it takes to launch the kernels for one.
PIXELS_AT_ONCE = {"cpu": 2**19, "cuda": 2**25, "mps": 2**22}


@dataclass(frozen=True)
class Batch:
    ball: Ball  # the threat model around the images
    labels: Tensor  # class numbers; of the larger part where images are mixed
    targets: Tensor  # distributions over classes, with mixing and smoothing
    index: Tensor  # positions in the training set, which the pool's follow
    slots: slice  # this process's rows of the whole batch
    draws: Draws
    number: int
    progress: float  # from 0 to 1
    clock: Tensor  # the same on the device, where a replayed step can see it change

    @property
    def images(self) -> Tensor:
        return self.ball.center


def _with_edges(pixels: Tensor, padding: int) -> Tensor:
    for axis in 2, 3:
        extent = pixels.shape[axis]
        places = torch.arange(-padding, extent + padding, device=pixels.device)
        pixels = pixels.index_select(axis, places.clamp(0, extent - 1))
    return pixels


def crop_and_flip(pixels: Tensor, draws: Draws, padding: int, flip: bool, edge: bool = False) -> Tensor:
    """The padding is black, or repeats the `edge`."""
    count, _, height, width = pixels.shape
    chances = draws.uniform(3)
    if padding:
        top, left = (chances[:, :2] * (2 * padding + 1)).long().unbind(1)
        padded = _with_edges(pixels, padding) if edge else F.pad(pixels, [padding] * 4)
        crops = padded.unfold(2, height, 1).unfold(3, width, 1)
        pixels = crops[torch.arange(count, device=pixels.device), :, top, left]
    images = as_unit_range(pixels)
    return choose(chances[:, 2] < 0.5, images.flip(3), images) if flip else images


def boxes(images: Tensor, draws: Draws, sides: Tensor) -> Tensor:
    """Masks of boxes around random centres, cut by the edge. `sides` are shares of the image's."""
    centers = draws.uniform(2)
    rows, columns = (
        (
            ((torch.arange(extent, device=images.device) + 0.5) / extent - centers[:, axis, None]).abs()
            < sides[:, None] / 2
        ).float()
        for axis, extent in enumerate(images.shape[2:])
    )
    return rows[:, None, :, None] * columns[:, None, None, :]


def mix(images: Tensor, targets: Tensor, draws: Draws, kind: str, size: int) -> tuple[Tensor, Tensor]:
    """Each image is mixed with its neighbour in its batch of `size`, and its label in the same proportion."""
    share = draws.fork("share").uniform()  # Beta(1, 1)
    if kind == "cutout":
        return images * (1 - boxes(images, draws, torch.full_like(share, 0.5))), targets
    mask = per_row(share) if kind == "mixup" else boxes(images, draws, share.sqrt())
    neighbours = torch.arange(len(images), device=images.device).view(-1, size).roll(1, 1).flatten()
    return images.lerp(images[neighbours], mask), targets.lerp(targets[neighbours], mask.mean((2, 3)))


class Batches:
    def __init__(
        self, recipe: Recipe, data: Data, classes: int, pool: Pool | None, device: torch.device, cluster: Cluster
    ) -> None:
        self.recipe, self.classes, self.pool, self.device = recipe, classes, pool, device
        self.pixels, self.labels = data.pixels.to(device).contiguous(), data.labels.to(device)
        size = recipe.batch_size
        if size % cluster.size:
            raise InputError(f"a batch of {size} cannot be shared evenly among {cluster.size} processes")
        self.slots = slice(cluster.rank * size // cluster.size, (cluster.rank + 1) * size // cluster.size)
        self.from_pool = min(round(recipe.pool_share * size), size - 1) if pool else 0
        # An epoch has the same length whatever the size of the pool. Batches are always full.
        self.per_epoch = max(1, (recipe.epoch_size or round(len(data) / (1 - recipe.held_back))) // size)
        self.draws = Draws(torch.arange(size, dtype=torch.int32, device=device)).fork(recipe.seed)

    def epoch(self, epoch: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(stable_hash(self.recipe.seed, "order", epoch))
        own, count = self.recipe.batch_size - self.from_pool, len(self.labels)
        rounds = [torch.randperm(count, generator=generator) for _ in range(-(-own * self.per_epoch // count))]
        order = torch.cat(rounds).to(self.device)
        at_once = max(1, PIXELS_AT_ONCE[self.device.type] // (self.recipe.batch_size * self.pixels[0].numel()))
        first = epoch * self.per_epoch
        for index in order[: own * self.per_epoch].view(-1, own).split(at_once):
            yield from self._augmented(range(first, first + len(index)), *self._examples(index, generator))
            first += len(index)

    def _examples(self, index: Tensor, generator: torch.Generator) -> list[Tensor]:
        """Positions, pixels and labels for rows of the training set's positions, each row filled up from the pool."""
        parts = [index, self.pixels[index], self.labels[index]]
        if self.pool:
            drawn, pixels, labels = self.pool.draw(len(index) * self.from_pool, generator, self.device)
            if pixels.dtype != self.pixels.dtype:
                parts[1], pixels = as_unit_range(parts[1]), as_unit_range(pixels)
            extras = (
                extra.unflatten(0, (len(index), self.from_pool)) for extra in (len(self.labels) + drawn, pixels, labels)
            )
            parts = [torch.cat(pair, 1) for pair in zip(parts, extras, strict=True)]
        return [part.flatten(0, 1) for part in parts]

    def _augmented(self, numbers: range, index: Tensor, pixels: Tensor, labels: Tensor) -> Iterator[Batch]:
        recipe, size, steps = self.recipe, self.recipe.batch_size, self.per_epoch * self.recipe.epochs
        draws = self.draws.forks(numbers)
        images = crop_and_flip(pixels, draws.fork("crop"), recipe.crop, recipe.flip, recipe.crop_padding == "edge")
        targets = F.one_hot(labels, self.classes).float()
        if recipe.mix:
            images, targets = mix(images, targets, draws.fork("mix"), recipe.mix, size)
            labels = targets.argmax(1)
        targets = targets * (1 - recipe.label_smoothing) + recipe.label_smoothing / self.classes
        ball = BALLS[recipe.threat.norm](images, recipe.eps)
        clocks = torch.arange(numbers.start, numbers.stop, device=self.device) / steps
        for place, number in enumerate(numbers):
            mine = slice(place * size + self.slots.start, place * size + self.slots.stop)
            rows = ball[mine], labels[mine], targets[mine], index[mine]
            yield Batch(*rows, self.slots, draws[mine], number, number / steps, clocks[place])
