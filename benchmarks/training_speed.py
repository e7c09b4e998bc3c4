"""Training throughput beside the usual loop, and each recipe's cost beside its limit.

Arguments are a scale (cpu or gpu), then recipes.
"""

import sys
import time
from collections.abc import Callable, Iterable
from itertools import islice
from statistics import median
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

from benchmarks.datasets import TRAIN_IMAGES
from benchmarks.report import Table, matrix_rate
from harness.cluster import Cluster
from harness.data import Data, load_data
from harness.hardware import best_device
from zoo import architectures, recipes
from zoo.batches import Batches
from zoo.defenses import DEFENSES
from zoo.recipe import Recipe
from zoo.trainer import Trainer
from zoo.training import build_defense

DEVICE = best_device()
WARM_UP, TIMED = (10, 60) if DEVICE.type == "cuda" else (2, 6)
FORWARD, ATTACK, TRAIN = 1, 2, 3  # a pass's arithmetic, in forward passes


def passes(recipe: Recipe, defense: Any) -> float:
    """The arithmetic that a batch needs by the method's own definition, in forward passes."""
    pgd = recipe.attack_steps * ATTACK
    costs = {
        "plain": lambda: TRAIN,
        "pgd-at": lambda: pgd + TRAIN,
        "trades": lambda: (ATTACK if defense.start == "fgsm" else FORWARD) + pgd + 2 * TRAIN,
        "mart": lambda: pgd + 2 * TRAIN,
        "llr": lambda: ATTACK + pgd + 3 * TRAIN,
        "nuat": lambda: FORWARD + ATTACK + 2 * TRAIN,
        "awp": lambda: pgd + 2 * TRAIN,
        "ikl": lambda: FORWARD + pgd + 4 * TRAIN,
        "ensemble-at": lambda: ATTACK + 2 * TRAIN,
        "cat": lambda: 3 * FORWARD + 2 * pgd + 4 * TRAIN,
        "free": lambda: defense.replays * TRAIN,
        "yopo": lambda: defense.passes * TRAIN,
        "phase-shifted": lambda: FORWARD + ATTACK + TRAIN,
        "adaptive-eps": lambda: 3 * FORWARD + 3 * pgd + TRAIN,
        "ddi": lambda: defense.attacks * (pgd + TRAIN),
        "ibp": lambda: 3 * TRAIN,
        "fast-ibp": lambda: 3 * TRAIN,
    }
    return costs.get(recipe.defense, lambda: ATTACK + TRAIN)()


def seconds_per_image(batches: Iterable[Any], step: Callable[[Any], None], size: int) -> float:
    batches = iter(batches)
    for count in WARM_UP, TIMED:
        start = time.perf_counter()
        for batch in islice(batches, count):
            step(batch)
        torch.get_device_module(DEVICE).synchronize()
    return (time.perf_counter() - start) / TIMED / size


class Pictures(Dataset):
    def __init__(self, data: Data) -> None:
        self.pixels, self.labels = data.pixels.permute(0, 2, 3, 1).contiguous().numpy(), data.labels.tolist()
        self.transform = transforms.Compose(
            [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def usual_loop(recipe: Recipe, data: Data, weight_gradients: bool) -> float:
    """Tutorials call backward() in the attack, which also computes weight gradients; libraries call autograd.grad."""
    model: nn.Module = architectures.build(recipe.architecture, data.shape, 10, recipe.activation).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)

    def step(batch: list[Tensor]) -> None:
        images, labels = (tensor.to(DEVICE) for tensor in batch)
        delta = torch.empty_like(images).uniform_(-recipe.eps, recipe.eps)
        for _ in range(recipe.attack_steps):
            loss = F.cross_entropy(model((images + delta.requires_grad_()).clamp(0, 1)), labels)
            loss.backward(inputs=None if weight_gradients else [delta])
            delta = (delta.detach() + recipe.eps / 4 * delta.grad.sign()).clamp(-recipe.eps, recipe.eps)
        optimizer.zero_grad()
        F.cross_entropy(model((images + delta).clamp(0, 1)), labels).backward()
        optimizer.step()

    loader = DataLoader(Pictures(data), recipe.batch_size, shuffle=True, num_workers=4 * (DEVICE.type == "cuda"))
    return seconds_per_image(loader, step, recipe.batch_size)


def our_loop(recipe: Recipe, data: Data) -> tuple[float, float]:
    """Seconds per image, and forward passes' worth of arithmetic."""
    parents = {name: architectures.build(recipe.architecture, data.shape, 10) for name in recipe.parents}
    defense = build_defense(recipe, data, 10, parents, None, DEVICE, Cluster())
    trainer = Trainer(defense, Batches(recipe, data, 10, None, DEVICE, Cluster()), data)
    batches = trainer.batches.epoch(recipe.epochs * 3 // 4)
    return seconds_per_image(batches, trainer.step, recipe.batch_size), passes(recipe, defense)


def main(scale: str = "cpu", *names: str) -> None:
    data = load_data(TRAIN_IMAGES, "train", n=min(50_000, 256 * (WARM_UP + TIMED)))
    torch.backends.cudnn.benchmark = True
    table = Table("PGD steps", "epsboard, images/s", "Usual loop, `backward()`", "Usual loop, `autograd.grad`")
    for steps in sorted({recipes.recipe("pgd-at", scale).attack_steps, 10}):
        recipe = recipes.recipe("pgd-at", scale, {"attack_steps": steps})
        runs = [
            [our_loop(recipe, data)[0], usual_loop(recipe, data, True), usual_loop(recipe, data, False)]
            for _ in range(3)
        ]
        ours, *usual = map(median, zip(*runs, strict=True))
        table.row(steps, f"{1 / ours:.0f}", *(f"{1 / other:.0f} images/s, {other / ours:.2f}x" for other in usual))
    rate = matrix_rate(DEVICE)
    print(f"\nMatrix rate: {rate / 1e9:.0f} GFLOP/s\n")
    table = Table("Recipe", "Passes", "Microseconds an image", "Gap")
    for name in names or [name for name in DEFENSES if name != "soup"]:
        recipe = recipes.recipe(name, scale)
        with FlopCounterMode(display=False) as counter:
            architectures.build(recipe.architecture, data.shape, 10).eval()(torch.zeros(1, *data.shape))
        seconds, count = our_loop(recipe, data)
        table.row(name, count, f"{1e6 * seconds:.0f}", f"{seconds * rate / count / counter.get_total_flops():.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
