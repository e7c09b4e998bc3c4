"""Models with known answers, and ways to run things in other processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.optimize import brentq, linprog
from torch import nn

from benchmarks.datasets import SHARED

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def linear(classes=10, shape=(3, 8, 8), n=32, seed=0):
    """A linear model, images of which some pixels touch the box, and the model's own labels."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), classes)).eval()
        model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
        images = (torch.rand(n, *shape) * 1.2 - 0.1).clamp(0, 1)
    return model, images, model(images).argmax(1)


def largest_rise(slope, image, norm, eps):
    """max slope . delta over ball and box, by SciPy."""
    rooms, slope = np.where(slope > 0, 1 - image, image), np.abs(slope)
    if norm == "Linf":
        return slope @ np.minimum(rooms, eps)
    if norm == "L1":
        return -linprog(-slope, np.ones((1, len(slope))), [eps], bounds=[(0, room) for room in rooms]).fun
    scale = brentq(lambda s: np.linalg.norm(np.minimum(s * slope, rooms)) - eps, 0, 1e9)
    return slope @ np.minimum(scale * slope, rooms)


def exactly_robust(model, images, labels, norm, eps):
    weight, logits = model[1].weight.detach().double().numpy(), model(images).detach().double().numpy()
    return [
        all(z[y] - z[k] > largest_rise(weight[k] - weight[y], x, norm, eps) for k in range(len(z)) if k != y)
        for x, y, z in zip(images.flatten(1).double().numpy(), labels.tolist(), logits, strict=True)
    ]


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=ENVIRONMENT, capture_output=True, text=True, **options
    )


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            *map(str, arguments),
        ],
        env=ENVIRONMENT
        | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def save_as_timm_does(model, folder, *config, safe=True):
    """The timm that RobustBench pins takes a current huggingface_hub for missing, though saving needs none of it."""
    from timm.models import _hub

    with mock.patch.object(_hub, "has_hf_hub", return_value=True):
        _hub.save_for_hf(model, folder, *config, safe_serialization=safe)
