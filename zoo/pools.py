"""Extra images, mixed into every batch at a fixed share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from harness.cluster import Cluster
from harness.data import IMAGE_KEYS, LABEL_KEYS, Data, as_labels, as_pixels, find_key, read_arrays
from harness.errors import InputError, blamed_on
from zoo.card import ExtraData
from zoo.generation import Order, generate, origin_of, predict
from zoo.published_pools import PUBLISHED_POOLS, pool_path
from zoo.recipe import Recipe
from zoo.splits import Splits

SCREEN_BLOCK = 100_000
POOL_LABEL_KEYS = (*LABEL_KEYS, "extrapolated_targets")  # as Carmon et al. call theirs


@dataclass(frozen=True)
class Pool:
    data: Data  # stays where it is, on disk if it is large
    usable: Tensor
    description: ExtraData
    seconds: float = 0.0

    def __len__(self) -> int:
        return len(self.data)

    def draw(self, count: int, generator: torch.Generator, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Positions, pixels and labels."""
        index = self.usable[torch.randint(len(self.usable), (count,), generator=generator)]
        pixels = self.data.pixels[index].contiguous()
        return index.to(device), pixels.to(device, non_blocking=True), self.data.labels[index].to(device)


def pseudo_labelled(pixels: Tensor, labeller: nn.Module) -> Data:
    unlabelled = Data(pixels, torch.zeros(len(pixels), dtype=torch.long))
    return Data(pixels, predict(labeller, unlabelled)[1])


def read_pool(path: Path, like: Data, classes: int, labeller: nn.Module | None) -> Data:
    """A file with `image` and, unless a labeller is given, `label`."""
    stored = read_arrays(path)
    with blamed_on(f"cannot read the pool {path}"):
        pixels = as_pixels(stored[find_key(stored, IMAGE_KEYS)] if isinstance(stored, Mapping) else stored)
        if pixels.shape[1:] != like.shape:
            raise InputError(
                f"the pool's images have shape {tuple(pixels.shape[1:])}, but the training images {like.shape}"
            )
        if labeller:
            return pseudo_labelled(pixels, labeller)
        labels = as_labels(stored[find_key(stored, POOL_LABEL_KEYS)], len(pixels))
    if labels.max() >= classes:
        raise InputError(f"the pool has label {int(labels.max())}, but the training data has {classes} classes")
    return Data(pixels, labels)


def screened(pool: Data, reserved: Sequence[Data]) -> Tensor:
    """The positions of the pool's images that are in no validation or test set."""
    blocks = (pool[start : start + SCREEN_BLOCK] for start in range(0, len(pool), SCREEN_BLOCK))
    leaked = torch.cat([torch.stack([block.among(data) for data in reserved]).any(0) for block in blocks])
    if leaked.all():
        raise InputError("every image of the pool is a test or validation image")
    return (~leaked).nonzero().flatten()


def _given_pool(
    recipe: Recipe, name: str, like: Data, reserved: Sequence[Data], labeller: nn.Module | None, classes: int
) -> Pool:
    path, published = pool_path(name), PUBLISHED_POOLS.get(name)
    if published and not like.info.is_cifar10:
        raise InputError(f"the pool {name} is for CIFAR-10, not {like.info.name}; name your own with --set pool=FILE")
    data = read_pool(path, like, classes, labeller)
    if published and len(data) != published.images:
        raise InputError(f"{path} holds {len(data):,} images, but the pool {name} has {published.images:,}")
    usable, generated = screened(data, reserved), origin_of(path)
    kind = published.kind if published else "synthetic" if generated else recipe.pool_kind
    note = published.origin if published else generated or path.name
    return Pool(data, usable, ExtraData(kind=kind, images=len(usable), note=note))


def make_pool(
    recipe: Recipe,
    splits: Splits,
    reserved: Sequence[Data],
    labeller: nn.Module | None,
    classes: int,
    folder: Path,
    overwrite: bool,
    cluster: Cluster,
) -> Pool | None:
    if not recipe.pool_share:
        return None
    labelled, held_back = splits.labelled, splits.held_back
    if recipe.pool:
        return _given_pool(recipe, recipe.pool, labelled, reserved, labeller, classes)
    if labeller is None:
        raise InputError("generated or held-back images need a labeller, such as labeller=plain")
    if recipe.generator:
        made = generate(Order.of(recipe), labelled, labeller, folder, overwrite, cluster)
        data = read_pool(made.path, labelled, classes, None)
        usable = screened(data, reserved)
        return Pool(data, usable, ExtraData(kind="synthetic", images=len(usable), note=made.note), made.seconds)
    if not len(held_back):
        raise InputError(f"all {len(labelled):,} training images are labelled, which leaves none for the pool")
    data = pseudo_labelled(held_back.pixels, labeller)
    usable = screened(data, reserved)
    if recipe.labelled:  # rows without a pool never see these images, so here they are extra
        note = f"the training images beyond the {len(labelled):,} labelled ones, model-labelled"
        return Pool(data, usable, ExtraData(kind="real", images=len(usable), note=note))
    note = f"no outside images: {len(data):,} training images had their labels held back, and were model-labelled"
    return Pool(data, usable, ExtraData(note=note))
