"""Time and peak memory of `adaptive` as the number of examples grows. Arguments are a model and counts."""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.cases import CHECKPOINTS, checkpoint
from benchmarks.datasets import SHARED
from benchmarks.report import Table
from harness import evaluate
from harness.data import load_data
from harness.hardware import best_device
from zoo import load


def measure(name: str, n: int) -> tuple[object, ...]:
    model, eps = (checkpoint(name), "2/255") if name in CHECKPOINTS else (load(name), "8/255")
    result = evaluate(model, load_data(SHARED / "data/cifar10-jpeg-test.parquet", n=n), eps=eps, device=best_device())
    held = sum(image.nbytes for image in result.found.values())
    return n, result.record.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, held >> 20


def main(name: str = "cifar_cnn_a_adv", *counts: str) -> None:
    table = Table("Examples", "Seconds", "Peak memory, MiB", "Adversarial images, MiB")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for n in counts or (1000, 10_000):
            table.row(*fresh.submit(measure, name, int(n)).result())


if __name__ == "__main__":
    main(*sys.argv[1:])
