"""pyautoattack as its users call it. As a command, it adds the outcomes that reference.csv lacks."""

import logging
import time
from argparse import ArgumentParser
from dataclasses import dataclass
from functools import partial

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from benchmarks.cases import REFERENCE, Case, matching
from benchmarks.jobs import side_by_side
from harness.hardware import true_float32
from harness.threat import parse_eps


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


@dataclass(frozen=True)
class Outcome:
    robust: list[bool]
    passes: int
    seconds: float


def run_peer(
    model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: str, device: str = "cpu", **options: object
) -> Outcome:
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    counted = Counted(model.to(device))
    attack = AutoAttack(counted, norm=norm, eps=parse_eps(eps), device=device, **{"seed": 0} | options)
    start = time.perf_counter()
    adversarial, _ = attack.run_standard_evaluation(images, labels)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        predicted = torch.cat([model(b.to(device)).argmax(1).cpu() for b in adversarial.split(250)])
    return Outcome((predicted == labels).tolist(), counted.passes, seconds)


def reference_row(device: str, job: tuple[Case, int]) -> str:
    case, seed = job
    with true_float32(torch.device(device)):
        outcome = run_peer(*case.load(), case.norm, case.eps, device, seed=seed)
    print(case.name, seed, sum(outcome.robust), f"{outcome.seconds:.0f} s", flush=True)
    return f"{case.name},{seed},{outcome.passes},{''.join('.R'[robust] for robust in outcome.robust)}\n"


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="parts of case names")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    jobs = [(c, seed) for seed in range(args.seeds) for c in matching(args.patterns) if seed not in c.reference()]
    for row in side_by_side(partial(reference_row, args.device), jobs, args.processes):
        with REFERENCE.open("a") as file:
            file.write(row)
