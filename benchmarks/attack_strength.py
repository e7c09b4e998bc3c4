"""The examples that a protocol leaves robust, at several seeds, beside pyautoattack's stored outcomes."""

from argparse import ArgumentParser
from functools import partial

from benchmarks.cases import HELD_OUT, TUNING, Case, matching
from benchmarks.jobs import side_by_side
from benchmarks.report import Table
from harness import evaluate
from harness.record import Record


def run(protocol: str, device: str, job: tuple[Case, int]) -> tuple[tuple[Case, int], Record]:
    case, seed = job
    return job, evaluate(*case.load(), case.norm, case.eps, protocol, seed, device=device).record


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="parts of case names")
    parser.add_argument("--protocol", default="adaptive")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    cases, seeds, records = matching(args.patterns), range(args.seeds), {}
    jobs = [(case, seed) for case in cases for seed in seeds]

    table = Table("Case", "Held out", "n", "pyautoattack", f"`{args.protocol}`", "Missed", "Path", "Flags", "Passes")
    for (case, seed), record in side_by_side(partial(run, args.protocol, args.device), jobs, args.processes):
        records.setdefault(case, {})[seed] = record
        if len(ours := [records[case][seed] for seed in sorted(records[case])]) == len(seeds):
            theirs = case.reference()
            table.row(
                case.name,
                "yes" if case in HELD_OUT else "",
                case.n,
                ", ".join(str(theirs[seed].sum()) for seed in sorted(theirs)),
                ", ".join(str(record.robust.sum()) for record in ours),
                max((record.robust & ~robust).sum() for record in ours for robust in theirs.values()),
                ", ".join(sorted({record.evidence.path for record in ours if record.evidence})),
                ", ".join(sorted({flag for record in ours for flag in record.flags})),
                sum(record.forward_passes + record.backward_passes for record in ours) // len(ours),
            )

    for name, half in ("Tuning", TUNING), ("Held out", HELD_OUT):
        counts = [
            ([robust.sum() for robust in case.reference().values()], [r.robust.sum() for r in records[case].values()])
            for case in half
            if case in records
        ]
        if counts:
            theirs, ours = (sum(sum(pair[side]) / len(pair[side]) for pair in counts) for side in (0, 1))
            worst = max(max(ours) - min(theirs) for theirs, ours in counts)
            print(f"\n{name}: {len(counts)} cases, {ours:.1f} robust against {theirs:.1f}; at worst {worst:+d}")


if __name__ == "__main__":
    main()
