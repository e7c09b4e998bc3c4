"""Making a pool of synthetic images. Both the generator's training and the sampling resume."""

import math
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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

SAMPLING_STEPS = 20
SAVE_EVERY = 250
WIDE_FROM_STEPS = 10_000  # a shorter run does better with a small network
OVERSAMPLING = {"ddpm": 1, "edm": 5}
POOL_FILE = "pool.npz"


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
    with progress("training the generator", steps - done) as advance:
        for first in range(done, steps, SAVE_EVERY):
            started, done = time.perf_counter(), min(first + SAVE_EVERY, steps)
            seed_globally(stable_hash(seed, first), device)
            for step in range(first, done):
                index = torch.randint(len(data), (batch_size,))
                optimizer.param_groups[0]["lr"] = peak * min((step + 1) / 100, 1) * (1 - step / steps)
                with _precision(data, device), torch.enable_grad():
                    loss = model.loss(2 * data.images(index, device) - 1, data.labels[index].to(device) % classes)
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
    kind: str, data: Data, classes: int, steps: int, seed: int, checkpoint: Checkpoint, cluster: Cluster
) -> tuple[nn.Module, float, str]:
    """The model, the seconds that it took to train, and how a row describes it."""
    # The public DDPM has seen CIFAR-10's training set alone. For other data it would be outside data.
    if kind == "ddpm" and data.info.is_cifar10:
        return PretrainedDdpm(), 0.0, f"sampled from {PRETRAINED_DDPM}"
    model, seconds = cluster.from_leader(lambda: _train_edm(data, classes, steps, seed, checkpoint))
    conditioning = "a class-conditional" if kind == "edm" else "an unconditional"
    return model, seconds, f"sampled from {conditioning} diffusion model trained on the training set"


def generate(
    kind: str,
    count: int,
    data: Data,
    labeller: nn.Module,
    folder: Path,
    steps: int,
    seed: int = 0,
    cluster: Cluster | None = None,
) -> Made:
    """Write `count` labelled images like `data` to folder/pool.npz, under the keys `image` and `label`.

    `ddpm` samples without classes, and the labeller names each image. `edm` samples five times as many by class, and
    keeps those in which the labeller has most confidence. Processes share the sampling, and so need a shared disk.
    """
    cluster, device = cluster or Cluster(), best_device()
    identity = f"{kind} {count} {steps} {seed} {data.sha256} {weights_sha256(labeller)}"
    summary = folder / "pool.json"
    if not summary.exists():
        classes = int(data.labels.max()) + 1 if kind == "edm" else 1
        with own_generators(device):
            model, seconds, note = _generator(
                kind, data, classes, steps, seed, Checkpoint(folder / "generator.pt", identity), cluster
            )
        model = model.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        shards = _sample_shards(
            model, labeller, data, classes, count * OVERSAMPLING[kind], seed, folder, identity, cluster
        )
        cluster.from_leader(
            lambda: _assemble(
                shards, count, folder, Generated(identity=identity, note=f"{note}; model-labelled", seconds=seconds)
            )
        )
    made = Generated.read(summary)
    if made.identity != identity:
        raise InputError(f"{folder} holds a pool made with other settings; choose another folder, or delete it")
    return Made(folder / POOL_FILE, made.note, made.seconds)


def _sample_shards(
    model: nn.Module,
    labeller: nn.Module,
    like: Data,
    classes: int,
    count: int,
    seed: int,
    folder: Path,
    identity: str,
    cluster: Cluster,
) -> list[Checkpoint]:
    device = best_device()
    size = 1000 if device.type == "cuda" or math.prod(like.shape) <= LARGEST_DENSE_INPUT else 50
    starts = range(0, count, size)
    shards = [Checkpoint(folder / "shards" / f"{size}-{start}.pt", identity) for start in starts]
    with progress("sampling", count) as advance, torch.no_grad():
        for start, shard in list(zip(starts, shards, strict=True))[cluster.rank :: cluster.size]:
            if not shard.read():
                started, numbers = (time.perf_counter(), torch.arange(start, min(start + size, count), device=device))
                with _precision(like, device):
                    images = sample(
                        model, Draws(numbers.int()).fork(seed).normal(*like.shape), numbers % classes, SAMPLING_STEPS
                    )
                pixels = ((images + 1) * 127.5).round().to(torch.uint8).cpu()
                confidence, labels = predict(labeller, Data(pixels, numbers.cpu()))
                if classes > 1:
                    # An image that the labeller reads as another class ranks last.
                    confidence, labels = (confidence * (labels == numbers.cpu() % classes), numbers.cpu() % classes)
                shard.write(
                    {
                        "pixels": pixels,
                        "labels": labels,
                        "confidence": confidence,
                        "seconds": time.perf_counter() - started,
                    }
                )
            advance(size * cluster.size)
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
    with replacing(folder / POOL_FILE) as draft, draft.open("wb") as file:
        np.savez(file, image=pool.pixels.permute(0, 2, 3, 1).numpy(), label=pool.labels.numpy())
    summary.model_copy(update={"seconds": round(summary.seconds + sum(seconds), 2)}).write(folder / "pool.json")
    shutil.rmtree(folder / "shards")
