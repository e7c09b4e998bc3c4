"""A linear classifier on 3x3 images, whose entries take a moment to make, and whose true figures are known."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from harness.statistics import interval

EPS = 0.04
CODE = "from torch import nn\ndef net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(9, 4))\n"


def linear(seed=0, noise=0.0):
    model = nn.Sequential(nn.Flatten(), nn.Linear(9, 4))
    weight, error = (torch.randn(4, 9, generator=torch.Generator().manual_seed(s)) for s in (0, seed + 1))
    weight += noise * error
    model.load_state_dict({"1.weight": weight, "1.bias": -weight.sum(1) / 2})
    return model.eval()


def examples(n):
    images = torch.rand(2000, 1, 3, 3, generator=torch.Generator().manual_seed(0))[:n] * 0.8 + 0.1
    return images, linear()(images).argmax(1)


def truly_robust(model, n, eps=EPS):
    images, labels = examples(n)
    logits, weight = model(images).detach(), model[1].weight.detach()
    margins = logits.gather(1, labels[:, None]) - logits - eps * (weight[labels][:, None] - weight).abs().sum(2)
    return (margins.scatter(1, labels[:, None], 1) > 0).all(1).numpy()


def on_disk(n, model=None):
    """The arguments that give a command this model, and its data."""
    images, labels = examples(n)
    np.savez(f"points{n}.npz", x=images.numpy(), y=labels.numpy())
    Path("linear.py").write_text(CODE)
    save_file((model or linear()).state_dict(), "linear.safetensors")
    return ["linear.py:net", "--weights", "linear.safetensors", "--data", f"points{n}.npz"]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def call_robust(folder, indices):
    """Forge a record whose figures agree with its outcomes, and hide the examples that would belie it."""
    record = json.loads((folder / "result.json").read_text())
    causes = [None if index in indices else cause for index, cause in enumerate(record["broken_by"])]
    robust, n = causes.count(None), record["n"]
    edit(folder / "result.json", broken_by=causes, robust_accuracy=robust / n, robust_interval=interval(robust, n))
    stored = dict(np.load(folder / "perturbations.npz"))
    left = ~np.isin(stored["index"], list(indices))
    np.savez(folder / "perturbations.npz", **stored | {"index": stored["index"][left], "delta": stored["delta"][left]})
