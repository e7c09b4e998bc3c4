"""Make many rows at once, a process to a row, on one GPU or on many cores. Run it again to resume.

python -m benchmarks.rows train SCALE [RECIPE...]    trains, into OUT/SCALE/models
python -m benchmarks.rows attack SCALE [RECIPE...]   trains what is missing, and attacks
python -m benchmarks.rows tune scarce [RECIPE...]    tries each learning rate, and writes zoo/trials.csv
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from zoo import methods, recipes, tuning
from zoo.card import CARD_FILE, LOG_FILE, Card

DEFAULT_ROWS = {"cpu": methods.ROWS, "scarce": methods.SCARCE_ROWS}


@dataclass(frozen=True)
class Job:
    recipe: str
    seed: int
    out: Path
    options: tuple[str, ...] = ()

    @property
    def model(self) -> Path:
        return self.out / "models" / recipes.run_name(self.recipe, self.seed)

    @property
    def trained(self) -> bool:
        return (self.model / CARD_FILE).exists()

    def run(self, options: list[str]) -> bool:
        log, started = self.out / "logs" / f"{self.model.name}.txt", time.perf_counter()
        log.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "leaderboard", "reproduce", self.recipe, "--seed", str(self.seed), "--no-site"]
        with log.open("w") as file:
            done = subprocess.run(
                [*command, "--out", str(self.out), *self.options, *options],
                stdout=file,
                stderr=subprocess.STDOUT,
                env={"OMP_NUM_THREADS": "1", **os.environ},
                check=False,
            )
        outcome = f"FAILED: {log.read_text()[-400:]}" if done.returncode else "done"
        print(f"{self.model}: {time.perf_counter() - started:.0f} s, {outcome}", flush=True)
        return not done.returncode


def trials_of(name: str, out: Path) -> list[Job]:
    return [Job(name, tuning.SEED, out / "tuning" / str(rate), ("--set", f"lr={rate}")) for rate in tuning.RATES]


def record_trials(names: list[str], out: Path, path: Path) -> None:
    """A recipe counts once all its trials have ended. Each is scored at the epoch whose weights it keeps."""
    rows = []
    for name in names:
        trials = trials_of(name, out)
        for job in trials if all(job.trained for job in trials) else []:
            card, log = Card.read(job.model / CARD_FILE), pd.read_csv(job.model / LOG_FILE, index_col="epoch")
            scores = log.reindex(index=[card.selected_epoch], columns=tuning.COLUMNS[2:]).fillna(0).iloc[0]
            rows.append((name, card.recipe.lr, *scores))
    new, earlier = pd.DataFrame(rows, columns=tuning.COLUMNS), pd.read_csv(path)
    pd.concat([earlier[~earlier["recipe"].isin(new["recipe"])], new]).to_csv(path, index=False)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other options, such as --data and --device, go to `epsboard reproduce`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("step", choices=["train", "attack", "tune"])
    parser.add_argument("scale", choices=recipes.SCALES)
    parser.add_argument("names", nargs="*", metavar="RECIPE")
    parser.add_argument("--without", nargs="+", default=[], metavar="RECIPE")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--jobs", type=int, default=1, help="processes at a time")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    given, options = parser.parse_known_args(arguments)
    if given.step == "tune" and given.scale != "scarce":
        parser.error("only `scarce` is tuned")
    names = [n for n in given.names or DEFAULT_ROWS.get(given.scale, methods.TABLE_1) if n not in given.without]
    if given.step == "tune":
        names = [name for name in names if name != "plain"]  # which has no robustness to choose by
        jobs = [job for name in names for job in trials_of(name, given.out)]
    else:
        jobs = [Job(name, seed, given.out / given.scale) for seed in given.seeds for name in names]
    if given.step != "attack":
        jobs, options = [job for job in jobs if not job.trained], [*options, "--no-attack"]
    with ThreadPoolExecutor(given.jobs) as pool:
        succeeded = list(pool.map(lambda job: job.run(["--scale", given.scale, *options]), jobs))
    if given.step == "tune":
        record_trials(names, given.out, tuning.TRIALS)
    return int(not all(succeeded))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
