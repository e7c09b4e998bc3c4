"""Making a pool of synthetic images. Both the generator's training and the sampling resume."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from harness.cluster import Cluster
from harness.data import Data
from harness.data.arrays import from_batches
from harness.draws import Draws, stable_hash
from harness.errors import InputError
from harness.hardware import best_device, fast_dtype
from harness.progress import progress
from harness.storage import Document, replacing
from harness.subject import in_eval_mode, own_generators, seed_globally, weights_sha256
from zoo.checkpoint import Checkpoint
from zoo.diffusion import LARGEST_DENSE_INPUT, PRETRAINED_DDPM, Edm, PretrainedDdpm, sample
from zoo.forecast import Forecast
from zoo.recipe import Recipe

SAMPLING_STEPS = 20
SAVE_EVERY = 250
WIDE_FROM_STEPS = 10_000  # a shorter run does better with a small network
OVERSAMPLING = {"ddpm": 1, "edm": 5}
POOL_FILE, SUMMARY_FILE, SHARDS = "pool.npz", "pool.json", "shards"


@dataclass(frozen=True)
class Order:
    """The pool to make."""

    kind: str
    count: int
    steps: int  # of the generator's training
    seed: int = 0
    pretrained: bool = True

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        assert recipe.generator
        return cls(recipe.generator, recipe.pool_size, recipe.generator_steps, recipe.seed, recipe.pretrained_generator)


class Generated(Document):
    identity: str
    note: str
    seconds: float


@dataclass(frozen=True)
class Made:
    path: Path
    note: str
    seconds: float


@torch.no_grad()
def predict(model: nn.Module, data: Data) -> tuple[Tensor, Tensor]:
    """Confidences and classes."""
    device = best_device()
    with in_eval_mode(model.to(device)):
        blocks = [model(data.images(index, device)).softmax(1).max(1) for index in torch.arange(len(data)).split(250)]
    return torch.cat([block[0] for block in blocks]).cpu(), torch.cat([block[1] for block in blocks]).cpu()


def _precision(data: Data, device: torch.device) -> torch.autocast:
    large = math.prod(data.shape) > LARGEST_DENSE_INPUT
    return torch.autocast(device.type, torch.bfloat16, enabled=large and fast_dtype(device) == torch.bfloat16)


def _train_edm(data: Data, classes: int, steps: int, seed: int, checkpoint: Checkpoint) -> tuple[nn.Module, float]:
    device = best_device()
    seed_globally(seed, device)
    wide = steps >= WIDE_FROM_STEPS
    model = Edm(data.shape, classes, wide).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer, done, seconds = torch.optim.Adam(model.parameters(), foreach=True), 0, 0.0
    peak, batch_size = (5e-4, 256) if wide else (3e-3, 64)
    if saved := checkpoint.read():
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done, seconds = saved["done"], saved["seconds"]
    forecast = Forecast("training the generator", steps - done, device)
    with progress("training the generator", steps - done) as advance:
        for first in range(done, steps, SAVE_EVERY):
            started, done = time.perf_counter(), min(first + SAVE_EVERY, steps)
            seed_globally(stable_hash(seed, first), device)
            for step in range(first, done):
                index = torch.randint(len(data), (batch_size,))
                optimizer.param_groups[0]["lr"] = peak * min((step + 1) / 100, 1) * (1 - step / steps)
                images, labels = 2 * data.images(index, device) - 1, data.labels[index].to(device) % classes
                with forecast.step():
                    with _precision(data, device), torch.enable_grad():
                        loss = model.loss(images, labels)
                    loss.backward()
                    optimizer.step()
                optimizer.zero_grad()
                advance(1)
            seconds += time.perf_counter() - started
            checkpoint.write(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "done": done, "seconds": seconds}
            )
    return model, seconds


def _generator(
    order: Order, data: Data, classes: int, checkpoint: Checkpoint, cluster: Cluster
) -> tuple[nn.Module, float, str]:
    """The model, the seconds that it took to train, and what it has seen."""
    # The public DDPM has seen CIFAR-10's training set alone. For other data it would be outside data.
    if order.kind == "ddpm" and order.pretrained and data.info.is_cifar10:
        return PretrainedDdpm(), 0.0, f"{PRETRAINED_DDPM}, which had seen all 50,000 training images but no label"
    model, seconds = cluster.from_leader(lambda: _train_edm(data, classes, order.steps, order.seed, checkpoint))
    conditioning = "a class-conditional" if order.kind == "edm" else "an unconditional"
    return model, seconds, f"{conditioning} diffusion model that had seen only the {len(data):,} labelled images"


def origin_of(pool: Path) -> str | None:
    """Where a file's images came from, if `generate` made it."""
    summary = pool.with_name(SUMMARY_FILE)
    return Generated.read(summary).note if pool.name == POOL_FILE and summary.exists() else None


def _is_made(folder: Path, identity: str, overwrite: bool) -> bool:
    summary = folder / SUMMARY_FILE
    if summary.exists() and Generated.read(summary).identity == identity:
        return (folder / POOL_FILE).exists()
    # Shards without a summary are left by a kill between writing the pool and its summary.
    if not overwrite and (summary.exists() or ((folder / POOL_FILE).exists() and not (folder / SHARDS).exists())):
        raise InputError(f"{folder} holds a pool made with other settings; choose another folder, or use --overwrite")
    return False


def generate(
    order: Order, data: Data, labeller: nn.Module, folder: Path, overwrite: bool = False, cluster: Cluster | None = None
) -> Made:
    """Write labelled images like `data` to folder/pool.npz, under the keys `image` and `label`.

    `ddpm` samples without classes, and the labeller names each image. `edm` samples five times as many by class, and
    keeps those in which the labeller has most confidence. Processes share the sampling, and so need a shared disk.
    """
    cluster, device = cluster or Cluster(), best_device()
    identity = f"{order.kind} {order.count} {order.steps} {order.seed} {data.sha256} {weights_sha256(labeller)}"
    identity += "" if order.pretrained else " own"
    if not cluster.from_leader(lambda: _is_made(folder, identity, overwrite)):
        classes = int(data.labels.max()) + 1 if order.kind == "edm" else 1
        checkpoint = Checkpoint(folder / "generator.pt", identity, overwrite)
        with own_generators(device):
            model, seconds, origin = _generator(order, data, classes, checkpoint, cluster)
        model = model.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        shards = _sample_shards(model, labeller, data, classes, order, checkpoint, cluster)
        summary = Generated(identity=identity, note=f"sampled from {origin}; model-labelled", seconds=seconds)
        cluster.from_leader(lambda: _assemble(shards, order.count, folder, summary))
    made = Generated.read(folder / SUMMARY_FILE)
    return Made(folder / POOL_FILE, made.note, made.seconds)


def _sample_shards(
    model: nn.Module, labeller: nn.Module, like: Data, classes: int, order: Order, beside: Checkpoint, cluster: Cluster
) -> list[Checkpoint]:
    device, count = best_device(), order.count * OVERSAMPLING[order.kind]
    size = 1000 if device.type == "cuda" or math.prod(like.shape) <= LARGEST_DENSE_INPUT else 50
    starts = range(0, count, size)
    shards = [replace(beside, path=beside.path.parent / SHARDS / f"{size}-{start}.pt") for start in starts]
    mine = list(zip(starts, shards, strict=True))[cluster.rank :: cluster.size]
    missing = [(start, shard) for start, shard in mine if not shard.read()]
    forecast = Forecast("sampling", len(missing) * SAMPLING_STEPS * cluster.leads, device)

    def denoiser(*inputs: Tensor) -> Tensor:
        with forecast.step(), _precision(like, device):
            estimate: Tensor = model(*inputs)
        return estimate

    with progress("sampling", len(missing)) as advance, torch.no_grad():
        for start, shard in missing:
            started, numbers = time.perf_counter(), torch.arange(start, min(start + size, count))
            noise, asked = Draws(numbers.int().to(device)).fork(order.seed).normal(*like.shape), numbers % classes
            images = sample(denoiser, noise, asked.to(device), SAMPLING_STEPS)
            pixels = ((images + 1) * 127.5).round().to(torch.uint8).cpu()
            confidence, labels = predict(labeller, Data(pixels, numbers))
            if classes > 1:  # an image that the labeller reads as another class ranks last
                confidence, labels = confidence * (labels == asked), asked
            seconds = time.perf_counter() - started
            shard.write({"pixels": pixels, "labels": labels, "confidence": confidence, "seconds": seconds})
            advance(1)
    cluster.gather(None)
    return shards


def most_confident(confidence: Tensor, labels: Tensor, count: int) -> Tensor:
    """A mask of `count` images: the best of each class, in equal numbers."""
    ranks = torch.empty_like(labels)
    for label in labels.unique():
        members = (labels == label).nonzero().flatten()
        ranks[members[confidence[members].argsort(descending=True, stable=True)]] = torch.arange(len(members))
    return torch.zeros_like(labels, dtype=torch.bool).index_fill(0, ranks.argsort(stable=True)[:count], True)


def _assemble(shards: list[Checkpoint], count: int, folder: Path, summary: Generated) -> None:
    def contents() -> Iterator[dict[str, Any]]:
        return filter(None, (shard.read() for shard in shards))

    confidence, labels, seconds = zip(*((c["confidence"], c["labels"], c["seconds"]) for c in contents()), strict=True)
    masks = most_confident(torch.cat(confidence), torch.cat(labels), count).split([len(part) for part in labels])
    kept = ((c["pixels"][mask], c["labels"][mask]) for c, mask in zip(contents(), masks, strict=True) if mask.any())
    pool = from_batches(kept)
    (folder / SUMMARY_FILE).unlink(missing_ok=True)
    with replacing(folder / POOL_FILE) as draft, draft.open("wb") as file:
        np.savez(file, image=pool.pixels.permute(0, 2, 3, 1).numpy(), label=pool.labels.numpy())
    summary.model_copy(update={"seconds": round(summary.seconds + sum(seconds), 2)}).write(folder / SUMMARY_FILE)
    for shard in shards:
        shard.path.unlink()
    with suppress(OSError):  # it stays if it holds anything else
        (folder / SHARDS).rmdir()
