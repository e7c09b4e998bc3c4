"""Benchmarks print Markdown tables, a row as soon as it is measured."""

import time

import torch

from harness.hardware import fast_dtype


def matrix_rate(device: torch.device) -> float:
    """FLOPs a second of a large product, in the type that attacks and training use."""
    side, times = 8192 if device.type == "cuda" else 2048, []
    matrix = torch.randn(side, side, device=device, dtype=fast_dtype(device))
    for _ in range(8):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


class Table:
    def __init__(self, *columns: str) -> None:
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells: object) -> None:
        print("|", " | ".join(map(str, cells)), "|", flush=True)
