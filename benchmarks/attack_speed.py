"""Wall time of `adaptive` and `autoattack` beside pyautoattack, one after the other in one process."""

import time
from argparse import ArgumentParser
from dataclasses import replace
from functools import partial

from benchmarks.cases import Case, matching
from benchmarks.jobs import side_by_side
from benchmarks.peer import run_peer
from benchmarks.report import Table
from harness import evaluate


def row(protocols: list[str], alone: bool, device: str, case: Case) -> tuple[object, ...]:
    seconds, records = [], []
    # Ours first, so that it pays for whatever warms up.
    for protocol in protocols:
        model, images, labels = case.load()
        start = time.perf_counter()
        records.append(evaluate(model.to(device), images, labels, case.norm, case.eps, protocol).record)
        seconds.append(time.perf_counter() - start)
    if alone:
        return case.name, case.n, "", *(f"{r.robust.sum()} in {s:.3g} s" for r, s in zip(records, seconds, strict=True))
    peer = run_peer(*case.load(), case.norm, case.eps, device)
    return (
        case.name,
        case.n,
        f"{sum(peer.robust)} in {peer.seconds:.0f} s",
        *(f"{r.robust.sum()} in {s:.3g} s, {peer.seconds / s:.3g}x" for r, s in zip(records, seconds, strict=True)),
        records[0].evidence.path if records[0].evidence else "",
    )


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="parts of case names")
    parser.add_argument("--model", nargs="+", default=[], help="CIFAR-10 models, or trained folders, at Linf 8/255")
    parser.add_argument("--n", type=int, help="in place of each case's own")
    parser.add_argument("--protocols", nargs="+", default=["adaptive", "autoattack"])
    parser.add_argument("--alone", action="store_true", help="without pyautoattack")
    parser.add_argument("--processes", type=int, default=1, help="more than 1 gives each a single thread")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    cases = [Case(model, "Linf", "8/255", 1000) for model in args.model] or matching(args.patterns)
    cases = [replace(case, n=args.n or case.n) for case in cases]
    table = Table("Case", "n", "pyautoattack", *(f"`{protocol}`" for protocol in args.protocols), "Path")
    for cells in side_by_side(partial(row, args.protocols, args.alone, args.device), cases, args.processes):
        table.row(*cells)
