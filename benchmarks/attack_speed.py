"""Wall time and passes of `autoattack` and `adaptive` beside pyautoattack, in one process.

Arguments are parts of case names; with none, every case runs.
"""

import sys
import time
from dataclasses import replace
from statistics import geometric_mean

from benchmarks.cases import DEEP_CASE, reference_cases
from benchmarks.peer import run_peer
from benchmarks.report import Table
from harness import evaluate
from harness.hardware import best_device

# The peer needs minutes for each hundred images of these.
SHORTENED = {"deep_plain-Linf-1of255": 100, "preact_fast-L2-0.5": 100, "cifar_cnn_a_adv-L1-6.0": 200}


def main(patterns: list[str]) -> None:
    cases = [
        replace(case, n=SHORTENED.get(case.name, case.n)) for case in reference_cases() if "masked" not in case.name
    ]
    device, ratios = best_device(), []
    table = Table("Case", "n", "pyautoattack", "`autoattack`", "`adaptive`", "`adaptive`, passes", "Left robust")
    for case in [*cases, DEEP_CASE]:
        if patterns and not any(pattern in case.name for pattern in patterns):
            continue
        seconds, results = {}, {}
        # Ours first, so that it pays for whatever warms up.
        for protocol in "adaptive", "autoattack":
            model, images, labels = case.load()
            start = time.perf_counter()
            results[protocol] = evaluate(model.to(device), images, labels, case.norm, case.eps, protocol)
            seconds[protocol] = time.perf_counter() - start
        peer = run_peer(case, str(device))
        ratios.append(peer["seconds"] / seconds["autoattack"])
        passes = results["adaptive"].forward_passes + results["adaptive"].backward_passes
        ours = ("autoattack", "adaptive")
        table.row(
            case.name,
            case.n,
            f"{peer['seconds']:.0f} s",
            *(f"{seconds[name]:.3g} s, {peer['seconds'] / seconds[name]:.3g}x" for name in ours),
            f"{peer['passes'] / passes:.0f}x fewer",
            " / ".join(map(str, [sum(peer["robust"]), *(results[name].record.robust.sum() for name in ours)])),
        )
    print(f"\nGeometric mean for `autoattack`: {geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:])
