"""What is measured after each epoch, and what it warns of."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch

from harness.attacks.pgd import ascend
from harness.ball import BALLS
from harness.data import Data
from harness.draws import Draws
from harness.objectives import cross_entropy
from harness.subject import device_of
from harness.threat import Threat
from zoo.network import Network

STEPS = 10
BATCH_SIZES = {"cpu": 250, "cuda": 1000, "mps": 250}
COLLAPSE_GAP = 0.25

Row = dict[str, float]


def accuracies(net: Network, data: Data, threat: Threat) -> Row:
    """Clean, FGSM and PGD-10 accuracy: a guide for training, never a result."""
    engine, device = net.frozen(statistics="running"), device_of(net)
    counts = torch.zeros(3, device=device)
    for index in torch.arange(len(data)).split(BATCH_SIZES[device.type]):
        ball, labels = (BALLS[threat.norm](data.images(index, device), threat.eps), data.labels[index].to(device))
        start, objective = ball.sample(Draws(data.keys[index].to(device))), cross_entropy(labels)
        points = (
            ball.center,
            ascend(engine, ball, objective, ball.center, 1, 1),
            ascend(engine, ball, objective, start, STEPS, 0.25),
        )
        correct = torch.stack([engine.logits(images).argmax(1) == labels for images in points])
        counts += (correct & correct[0]).sum(1)
    return {
        attack: round(count / len(data), 5)
        for attack, count in zip(("clean", "fgsm", "pgd"), counts.tolist(), strict=True)
    }


def collapsed(log: list[Row]) -> bool:
    """Catastrophic overfitting: PGD accuracy on training data falls far below both its peak and FGSM accuracy."""
    peak, last = max(row["train_pgd"] for row in log), log[-1]
    return last["train_pgd"] < peak / 2 and last["train_fgsm"] - last["train_pgd"] > COLLAPSE_GAP


@contextmanager
def tensorboard(folder: Path | None) -> Iterator[Callable[[Row], None]]:
    """Yield a function that logs a row, if TensorBoard is installed."""
    if folder is None or not find_spec("tensorboard"):
        yield lambda _: None
        return
    from torch.utils.tensorboard.writer import SummaryWriter

    with SummaryWriter(str(folder)) as writer:

        def log(row: Row) -> None:
            for name, value in row.items():
                writer.add_scalar(name.replace("_", "/"), value, int(row["epoch"]))

        yield log
