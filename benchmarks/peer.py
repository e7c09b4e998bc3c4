"""pyautoattack as its users call it: default settings, with its passes counted."""

import json
import logging
import time
from pathlib import Path
from typing import Any

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from benchmarks.cases import Case
from harness.threat import parse_eps

OUTCOMES = Path("runs/peer")


class Counted(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.passes = model, 0

    def count(self, batch: Tensor) -> None:
        self.passes += len(batch)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images)
        self.count(logits)
        if images.requires_grad and logits.requires_grad:
            logits.register_hook(self.count)
        return logits


def run_peer(case: Case, device: str = "cpu") -> dict[str, Any]:
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    model, images, labels = case.load()
    counted = Counted(model.to(device))
    attack = AutoAttack(counted, norm=case.norm, eps=parse_eps(case.eps), seed=0, device=device)
    start = time.perf_counter()
    adversarial, _ = attack.run_standard_evaluation(images, labels)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        predicted = torch.cat([model(b.to(device)).argmax(1).cpu() for b in adversarial.split(250)])
    outcome = {"robust": (predicted == labels).tolist(), "passes": counted.passes, "seconds": seconds}
    OUTCOMES.mkdir(parents=True, exist_ok=True)
    (OUTCOMES / f"{case.name}-{case.n}.json").write_text(json.dumps(outcome))
    return outcome


def peer_outcome(case: Case) -> dict[str, Any]:
    """The last run's outcome, for comparing strength. Times are compared within one run only."""
    path = OUTCOMES / f"{case.name}-{case.n}.json"
    return json.loads(path.read_text()) if path.exists() else run_peer(case)
