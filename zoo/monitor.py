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
BATCH_SIZE = 250
COLLAPSE_POINTS = 0.2

Row = dict[str, float]


def accuracies(net: Network, data: Data, threat: Threat) -> tuple[float, float]:
    """Clean and PGD-10 accuracy: a guide for training, never a result."""
    engine, device, clean, robust = net.frozen(statistics="running"), device_of(net), 0, 0
    for index in torch.arange(len(data)).split(BATCH_SIZE):
        ball, labels = BALLS[threat.norm](data.images(index, device), threat.eps), data.labels[index].to(device)
        start = ball.sample(Draws(data.keys[index].to(device)))
        correct = engine.logits(ball.center).argmax(1) == labels
        attacked = ascend(engine, ball, cross_entropy(labels), start, STEPS, 0.25)
        clean += int(correct.sum())
        robust += int((correct & (engine.logits(attacked).argmax(1) == labels)).sum())
    return clean / len(data), robust / len(data)


def collapsed(log: list[Row]) -> bool:
    """Catastrophic overfitting: PGD accuracy on training data falls far below its peak, while clean accuracy holds."""
    peak, last = max(log, key=lambda row: row["train_pgd"]), log[-1]
    fell = peak["train_pgd"] - last["train_pgd"] > min(COLLAPSE_POINTS, max(0.12, 0.7 * peak["train_pgd"]))
    return fell and last["train_clean"] > peak["train_clean"] - 0.1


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
