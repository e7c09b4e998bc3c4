"""Wall time of the commands, each beside what it cannot do without."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.datasets import SHARED, TEST_IMAGES, TRAIN_IMAGES
from benchmarks.report import Table

ROOT = Path(__file__).resolve().parents[1]
MODEL = [
    f"{SHARED}/checkpoints/architectures.py:preact_fast",
    "--weights",
    SHARED / "checkpoints/preact_fast.safetensors",
]
DECODE = """
import io, sys, numpy, pyarrow.parquet, torch, PIL.Image
rows = pyarrow.parquet.read_table(sys.argv[1])["img"].to_pylist()
torch.from_numpy(numpy.stack([PIL.Image.open(io.BytesIO(row["bytes"])) for row in rows]))
"""
LOAD = "import sys; from harness.data import load_data; load_data(sys.argv[1], 'train')"


def python(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def epsboard(*arguments: object) -> float:
    return python("-m", "leaderboard", *arguments)


def attack_seconds(folder: Path) -> float:
    return sum(json.loads(path.read_text())["seconds"] for path in folder.rglob("result.json"))


def copies(results: Path, count: int) -> Path:
    """The committed rows, over and over, as submissions."""
    rows = sorted(path.parent for path in ROOT.glob("results/*/entry.json"))
    for number in range(count):
        folder = shutil.copytree(rows[number % len(rows)], results / f"entry-{number}")
        entry = json.loads((folder / "entry.json").read_text()) | {"name": folder.name, "scale": "", "seed": None}
        (folder / "entry.json").write_text(json.dumps(entry))
    return results


def main(work: Path) -> None:
    table = Table("Command", "Seconds", "Beside", "Seconds", "Gap")

    def row(name: str, ours: float, beside: str, floor: float) -> None:
        table.row(name, f"{ours:.2f}", beside, f"{floor:.2f}", f"{ours / floor:.2f}x")

    torch, data = min(python("-c", "import torch") for _ in range(2)), ["--data", TEST_IMAGES]
    row(
        "`list`",
        epsboard("list"),
        "importing typer, pydantic and pandas",
        python("-c", "import typer, pydantic.main, pandas"),
    )
    row(
        "Loading 50,000 JPEGs",
        python("-c", LOAD, TRAIN_IMAGES),
        "pyarrow and Pillow",
        python("-c", DECODE, TRAIN_IMAGES),
    )
    for n in 16, 1000:
        ours, attacks = (
            epsboard("evaluate", *MODEL, *data, "--n", n, "--out", work / str(n)),
            attack_seconds(work / str(n)),
        )
        row(f"`evaluate`, {n:,} images", ours, "importing torch, and the Python call", torch + attacks)
    row("`check`, 1,000 images", epsboard("check", *MODEL, "--baseline", work / "1000"), "the same", torch + attacks)
    ours = epsboard("submit", *MODEL, *data, "--name", "entry", "--results", work / "results")
    row("`submit`, 1,000 images", ours, "the same", torch + attack_seconds(work / "results"))
    row("`verify`, 1,000 images", epsboard("verify", work / "results", "--run-code"), "`submit`", ours)
    for count in 100, 1000:
        ours = epsboard("site", "--results", copies(work / f"{count}-entries", count), "--out", work / f"{count}-site")
        table.row(f"`site`, {count:,} entries", f"{ours:.2f}", "", "", "")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
