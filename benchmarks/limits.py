"""Evaluations on inputs that nothing was tuned to, each beside its limit: its arithmetic at the measured matrix rate.

Arguments are parts of case names. Images are model-labelled, so all of them are attacked.
The vision transformer needs the transformers package.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.cases import checkpoint
from benchmarks.datasets import SHARED
from benchmarks.networks import imagenet_resnet
from benchmarks.report import Table, matrix_rate
from harness import evaluate
from harness.data import load_data
from harness.hardware import best_device
from harness.layers import Normalize
from zoo.architectures import build


@dataclass(frozen=True)
class Job:
    name: str
    model: Callable[[], nn.Module]
    n: int
    eps: str
    norm: str = "Linf"
    protocol: str = "adaptive"
    side: int = 32
    channels: int = 3


def untrained(name: str, classes: int, side: int = 32, channels: int = 3) -> nn.Module:
    """Random weights. BatchNorm has seen a batch, so that the outputs vary with the input."""
    torch.manual_seed(0)
    model = build(name, (channels, side, side), classes)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model(pictures(128, side, channels))
    return model.eval()


def vision_transformer() -> nn.Module:
    from transformers import ViTForImageClassification

    return nn.Sequential(Normalize([0.5], [0.5]), ViTForImageClassification.from_pretrained(VIT)).eval()


def pictures(n: int, side: int, channels: int) -> torch.Tensor:
    images = load_data(SHARED / "data/cifar10-jpeg-test.parquet", n=n).images(torch.arange(n))
    return F.interpolate(images[:, :channels], side, mode="bilinear").clamp(0, 1)


VIT = "google/vit-base-patch16-224"
PREACT = partial(checkpoint, "preact_fast")
JOBS = [
    Job("16 images", PREACT, 16, "8/255"),
    Job("10,000 images", partial(checkpoint, "cifar_conv_small_sigmoid"), 10_000, "2/255"),
    Job("28 pixels, grey", partial(untrained, "small", 10, 28, 1), 500, "0.1/255", side=28, channels=1),
    Job("2 classes", partial(untrained, "small", 2), 500, "0.2/255"),
    Job("100 classes", partial(untrained, "small", 100), 500, "0.03/255"),
    Job("PreActResNet-18", partial(untrained, "preact-resnet18", 10), 64, "0.05/255", protocol="pgd"),
    Job("224 pixels, 1000 classes", imagenet_resnet, 16, "0.5/255", protocol="pgd", side=224),
    Job("ViT-B/16", vision_transformer, 4, "0.2/255", protocol="pgd", side=224),
    Job("Linf", PREACT, 500, "8/255"),
    Job("L2", PREACT, 250, "0.5", "L2"),
    Job("L1", PREACT, 50, "12", "L1"),
    Job("fgsm", PREACT, 2000, "8/255", protocol="fgsm"),
    Job("pgd", PREACT, 500, "8/255", protocol="pgd"),
]


def main(patterns: list[str]) -> None:
    device = best_device()
    rate = matrix_rate(device)
    print(f"Matrix rate: {rate / 1e9:.0f} GFLOP/s\n")
    table = Table("Case", "Protocol", "n", "Passes", "Seconds", "Limit", "Gap")
    for job in (job for job in JOBS if not patterns or any(pattern in job.name for pattern in patterns)):
        model, images = job.model().to(device), pictures(job.n, job.side, job.channels)
        with torch.no_grad():
            outputs = (model(part.to(device)) for part in images.split(100))
            labels = torch.cat([getattr(output, "logits", output).argmax(1).cpu() for output in outputs])
            with FlopCounterMode(display=False) as counter:
                model(images[:1].to(device))
        start = time.perf_counter()
        result = evaluate(model, images, labels, job.norm, job.eps, job.protocol)
        seconds, passes = time.perf_counter() - start, result.forward_passes + result.backward_passes
        limit = passes * counter.get_total_flops() / rate
        flags = "".join(f", {flag}" for flag in result.flags)
        figures = f"{passes:,}", f"{seconds:.3g}", f"{limit:.3g}", f"{seconds / limit:.2f}x"
        table.row(job.name + flags, f"`{job.protocol}`", f"{job.n:,}", *figures)


if __name__ == "__main__":
    main(sys.argv[1:])
