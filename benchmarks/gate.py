"""The gate on preact_fast with 1,000 images: its wall time, its false alarms, and its power."""

import copy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.cases import checkpoint
from benchmarks.datasets import SHARED, TEST_IMAGES
from harness import evaluate
from harness.data import load_data
from leaderboard.gate import check
from leaderboard.regression import Limits

SEEDS = 20
DROP = 0.02


def damaged(model: torch.nn.Module, amount: float) -> torch.nn.Module:
    """Noise on the weights, so that examples change in both directions as they do in retraining."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += amount * weight.data.std() * torch.randn(weight.shape, generator=generator)
    return model


def main(part: str = "time") -> None:
    model, data = checkpoint("preact_fast"), load_data(TEST_IMAGES)
    with tempfile.TemporaryDirectory() as folder:
        baseline = evaluate(model, data, out=folder)
        if part == "time":
            factory = f"{SHARED}/checkpoints/architectures.py:preact_fast"
            start = time.perf_counter()
            subprocess.run(
                [
                    sys.executable,
                    "-m",
                    "leaderboard",
                    "check",
                    factory,
                    "--weights",
                    SHARED / "checkpoints/preact_fast.safetensors",
                    "--baseline",
                    folder,
                ],
                check=True,
            )
            print(f"{time.perf_counter() - start:.1f} s, start-up included")
            return
        low, high = 0.0, 0.8
        for _ in range(7):
            middle = (low + high) / 2
            drop = baseline.robust_accuracy - evaluate(damaged(model, middle), data).robust_accuracy
            low, high = (middle, high) if drop < DROP - 1e-9 else (low, middle)
        for name, subject in {"unchanged": model, "damaged": damaged(model, high)}.items():
            reports = [check(subject, Path(folder), data, Limits(), seed)[0] for seed in range(1, SEEDS + 1)]
            caught = sum(not report.checks[1].passed for report in reports)
            print(
                f"{name}: {sum(not report.passed for report in reports)} of {SEEDS} fail, "
                f"{caught} on robust accuracy; {reports[0].checks[1].detail}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
