"""The built wheel, outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from benchmarks.cases import CHECKPOINTS
from benchmarks.datasets import TEST_IMAGES
from tests.subjects import ROOT, SHARED, needs_shared


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs the installed command. Its dependencies are this environment's."""
    target = tmp_path_factory.mktemp("installed")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", target, ROOT],
        check=True,
    )

    def call(*arguments):
        done = subprocess.run(
            [target / "bin/epsboard", *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": str(target)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr

    assert {path.name for path in target.iterdir() if "-" not in path.name} == {"bin", "harness", "zoo", "leaderboard"}
    return call


def test_reproduce(installed):
    installed("reproduce", "plain", "fast", "--n", 30, "--out", "out")
    rows = pd.read_csv("out/leaderboard.csv").set_index("name")
    assert rows.robust_accuracy["fast"] > rows.robust_accuracy["plain"]
    assert (rows.train_seconds > 0).all()
    assert "Fast AT" in Path("out/site/index.html").read_text()


@needs_shared
@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if "masked" not in name])
def test_outside_checkpoints_go_through_as_they_are(installed, name):
    model = [f"{SHARED}/checkpoints/architectures.py:{name}", "--weights", SHARED / "checkpoints" / CHECKPOINTS[name]]
    installed("submit", *model, "--data", TEST_IMAGES, "--n", 40, "--eps", "2/255", "--name", name, "--out", "baseline")
    installed("verify", f"results/{name}", "--run-code")
    installed("check", *model, "--baseline", "baseline")
