"""Trains the benchmark's networks that have no weights yet, in a textbook loop that shares nothing with the zoo's.

New weights need new reference outcomes: delete their rows from reference.csv, and run `benchmarks.peer`.
"""

import sys

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.datasets import examples
from benchmarks.networks import NETWORKS, WEIGHTS, Network
from harness.ball import BALLS, Ball
from harness.bounds import margin_bounds
from harness.hardware import best_device

BATCH_SIZE = 64


def loss(net: nn.Module, plan: Network, ball: Ball, labels: Tensor) -> Tensor:
    if plan.method == "ibp":
        worst = F.cross_entropy(-margin_bounds(net, ball, labels), labels)
        # Early bounds are so loose that their full gradient would switch every unit off.
        return 0.5 * F.cross_entropy(net(ball.center), labels) + worst / worst.detach().clamp_min(1) ** 2
    points = ball.project(ball.center + ball.radius * (2 * torch.rand_like(ball.center) - 1))
    for _ in range(plan.attack_steps):
        (gradient,) = torch.autograd.grad(F.cross_entropy(net(points.requires_grad_()), labels), points)
        points = ball.step(points.detach(), gradient, min(2 / plan.attack_steps, 1.25))
    return F.cross_entropy(net(points), labels)


def train(name: str) -> None:
    torch.manual_seed(list(NETWORKS).index(name))
    plan, device = NETWORKS[name], best_device()
    net = plan.build().to(device, memory_format=torch.channels_last)
    images, labels = (tensor.to(device) for tensor in examples(plan.data, "train"))
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, plan.updates)
    for update in range(plan.updates):
        rows = torch.randint(len(labels), (BATCH_SIZE,), device=device)
        ball = BALLS[plan.norm](images[rows], plan.eps * min(2.5 * update / plan.updates, 1))
        # An ensemble's members learn apart, so that they differ.
        sum(loss(member, plan, ball, labels[rows]) for member in getattr(net, "members", [net])).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    WEIGHTS.mkdir(exist_ok=True)
    weights = {key: t.half().contiguous() if t.ndim > 1 else t for key, t in net.state_dict().items()}
    save_file(weights, WEIGHTS / f"{name}.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:] or NETWORKS:
        if not (WEIGHTS / f"{name}.safetensors").exists():
            train(name)
