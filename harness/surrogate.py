"""A small smooth network that imitates a model's decisions, to borrow gradients from."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.attacks.task import Task
from harness.engine import Engine, Forward
from harness.subject import seed_globally

STEPS = 300
BATCH_SIZE = 64


def imitate(engine: Engine, task: Task, classes: int) -> Forward:
    """Fit the model's answers on noisy blends of the task's images."""
    images = task.ball.center
    seed_globally(task.seed, images.device)
    student = nn.Sequential(
        nn.Conv2d(images.shape[1], 16, 3, 2, 1), nn.SiLU(),
        nn.Conv2d(16, 32, 3, 2, 1), nn.SiLU(),
        nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(32 * 64, classes),
    ).to(images.device)  # fmt: skip

    def forward(points: Tensor) -> Tensor:
        logits: Tensor = student(4 * points - 2)
        return logits

    optimizer = torch.optim.Adam(student.parameters(), 3e-3)
    for _ in range(STEPS):
        first, second = images[torch.randint(len(images), (2, BATCH_SIZE))]
        blend = first.lerp(second, torch.rand_like(first[:, :1, :1, :1]))
        points = (blend + 0.05 * torch.randn_like(blend)).clamp(0, 1)
        with torch.enable_grad():
            F.cross_entropy(forward(points), engine.logits(points).softmax(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    student.requires_grad_(False)
    return forward
