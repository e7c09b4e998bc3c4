"""A defense on a tiny float64 problem, and the textbook pieces that the naive versions are made of."""

from dataclasses import dataclass, replace

import torch

from harness.ball import LinfBall
from harness.cluster import Cluster
from harness.data.arrays import from_arrays
from zoo import architectures, recipes
from zoo.batches import Batch, Batches
from zoo.defense import Defense
from zoo.training import build_defense
from zoo.updates import Updates

EPS, SHAPE, CLASSES, SIZE = 0.1, (1, 8, 8), 4, 8
CPU = torch.device("cpu")


class Recorded(Updates):
    """Keeps the gradients of each update, and counts backward passes."""

    def __init__(self, *args):
        super().__init__(*args)
        self.seen, self.backwards = [], 0

    def backward(self, loss):
        self.backwards += 1
        super().backward(loss)

    def update(self):
        self.seen.append(torch.cat([p.grad.flatten() for p in self.parameters]))
        super().update()


@dataclass
class Rig:
    defense: Defense
    batch: Batch
    updates: Recorded

    def __post_init__(self):
        self.net, self.x, self.y = self.defense.net.model, self.batch.images, self.batch.labels
        self.start = self.batch.ball.sample(self.batch.draws)
        self.near = project(self.x + 0.001 * self.batch.draws.normal(*SHAPE), self.x)

    def gradient(self, loss):
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, self.updates.parameters)])

    def step(self):
        self.defense.step(self.batch, self.updates)
        return self.updates.seen[-1]

    def pgd(self, objective, start, steps=3, size=0.4 * EPS, net=None, eps=EPS):
        """`objective` maps logits to a sum over the batch."""
        for _ in range(steps):
            start = project(
                start + size * input_gradient(lambda u: objective((net or self.net)(u)), start).sign(), self.x, eps
            )
        return start

    def ce_sum(self, logits):
        return ce(logits, self.y).sum()


def rig(name, progress=0.99, number=1, **settings):
    defaults = {"eps": EPS, "batch_size": SIZE, "attack_steps": 3, "lr": 0, "weight_decay": 0}
    recipe, generator = recipes.recipe(name, "demo", defaults | settings), torch.Generator().manual_seed(0)
    data = from_arrays(torch.rand(SIZE, *SHAPE, generator=generator), torch.arange(SIZE) % CLASSES)
    torch.manual_seed(0)
    parents = {parent: architectures.build(recipe.architecture, SHAPE, CLASSES).double() for parent in recipe.needs}
    defense = build_defense(recipe, data, CLASSES, parents, None, CPU, Cluster()).double()
    batch = next(Batches(recipe.model_copy(update={"epochs": 1}), data, CLASSES, None, CPU, Cluster()).epoch(0))
    batch = replace(
        batch,
        ball=LinfBall(batch.images.double(), recipe.eps),
        targets=batch.targets.double(),
        progress=progress,
        clock=torch.tensor(progress, dtype=torch.float64),
        number=number,
    )
    return Rig(defense, batch, Recorded(recipe, list(defense.parameters()), 100, Cluster()))


def project(points, x, eps=EPS):
    return torch.max(torch.min(points, x + eps), x - eps).clamp(0, 1)


def input_gradient(function, points, create_graph=False):
    points = points.detach().requires_grad_()
    return torch.autograd.grad(function(points), points, create_graph=create_graph)[0]


def prob(logits):
    return logits.exp() / logits.exp().sum(1, keepdim=True)


def ce(logits, labels):
    return -prob(logits)[range(len(labels)), labels].log()


def kl(p, q):
    return (p * (p / q).log()).sum(1)


def on(r, adversarial):
    return ce(r.net(adversarial), r.y).mean()
