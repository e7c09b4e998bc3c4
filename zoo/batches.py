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

    @property
    def images(self) -> Tensor:
        return self.ball.center


def crop_and_flip(pixels: Tensor, draws: Draws, padding: int, flip: bool) -> Tensor:
    count, _, height, width = pixels.shape
    chances = draws.uniform(3)
    if padding:
        top, left = (chances[:, :2] * (2 * padding + 1)).long().unbind(1)
        crops = F.pad(pixels, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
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


def mix(images: Tensor, targets: Tensor, draws: Draws, kind: str) -> tuple[Tensor, Tensor]:
    """Each image is mixed with its neighbour in the batch, and its label in the same proportion."""
    share = draws.fork("share").uniform()  # Beta(1, 1)
    if kind == "cutout":
        return images * (1 - boxes(images, draws, torch.full_like(share, 0.5))), targets
    mask = per_row(share) if kind == "mixup" else boxes(images, draws, share.sqrt())
    return images.lerp(images.roll(1, 0), mask), targets.lerp(targets.roll(1, 0), mask.mean((2, 3)))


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
        for step in range(self.per_epoch):
            index = order[step * own : (step + 1) * own]
            pixels, labels = self.pixels[index], self.labels[index]
            if self.pool:
                drawn, extra, extra_labels = self.pool.draw(self.from_pool, generator, self.device)
                if extra.dtype != pixels.dtype:
                    pixels, extra = as_unit_range(pixels), as_unit_range(extra)
                index, pixels, labels = (
                    torch.cat([index, count + drawn]),
                    torch.cat([pixels, extra]),
                    torch.cat([labels, extra_labels]),
                )
            yield self._augmented(epoch * self.per_epoch + step, index, pixels, labels)

    def _augmented(self, number: int, index: Tensor, pixels: Tensor, labels: Tensor) -> Batch:
        recipe, draws, mine = self.recipe, self.draws.fork(number), self.slots
        images = crop_and_flip(pixels, draws.fork("crop"), recipe.crop, recipe.flip)
        targets = F.one_hot(labels, self.classes).float()
        if recipe.mix:
            images, targets = mix(images, targets, draws.fork("mix"), recipe.mix)
            labels = targets.argmax(1)
        targets = targets * (1 - recipe.label_smoothing) + recipe.label_smoothing / self.classes
        ball = BALLS[recipe.threat.norm](images[mine], recipe.eps)
        progress = number / (self.per_epoch * recipe.epochs)
        return Batch(ball, labels[mine], targets[mine], index[mine], mine, draws[mine], number, progress)
