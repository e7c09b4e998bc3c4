"""The scripts of the action and of verify.yml, run in small repositories with a stand-in for `epsboard`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.subjects import ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][-1]
WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/verify.yml").read_text())
VERIFY = WORKFLOW["jobs"]["verify"]["steps"][-1]
STAND_IN = """#!/usr/bin/env bash
[ "$1" != export ] || exec echo table
printf '%s\\n' "$@" >>"$CALLS"
[ "$1" != check ] || cat "$4/result.json" >>"$CALLS"
[ -z "$NO_VERDICT" ] || echo '## Robustness check did not finish' >"$6"
exit "${STATUS:-0}"
"""


def write(files, folder="."):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink() if text is None else path.write_text(text)


def commit(files, folder="."):
    write(files, folder)
    git = ["git", "-C", folder, "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    for words in ["init"], ["add", "-A"], ["commit", "--allow-empty", "-m", "change"], ["rev-parse", "HEAD"]:
        out = subprocess.run(git + words, check=True, capture_output=True, text=True).stdout
    return out.strip()


def run(step, **variables):
    """The exit status, and the words that `epsboard` was given."""
    write({"bin/epsboard": STAND_IN, "calls": ""})
    Path("bin/epsboard").chmod(0o755)
    here = Path.cwd()
    path = os.pathsep.join([str(here / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    around = {"PATH": path, "CALLS": str(here / "calls"), "GITHUB_STEP_SUMMARY": "summary", "TMPDIR": str(here)}
    environment = dict.fromkeys(step["env"], "") | around | variables
    status = subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], env=environment, check=False).returncode
    return status, Path("calls").read_text().splitlines()


def act(**variables):
    return run(ACTION, **{"MODEL": "my model.py:net", "BASELINE": "base"} | variables)


@pytest.mark.parametrize("between", [" ", "\n", "\r\n  ", " \\\n"])
def test_the_action_passes_on_every_argument(between):
    write({"base/result.json": ""})
    status, words = act(ARGUMENTS=between.join(["--seed 1", "--mean *", "--min-robust 0.4"]) + "\n")
    assert (status, words[1]) == (0, "my model.py:net")
    assert words[-6:] == ["--seed", "1", "--mean", "*", "--min-robust", "0.4"]


@pytest.mark.parametrize("trouble", [{"STATUS": "1"}, {"STATUS": "2"}, {"NO_VERDICT": "1"}, {"MODEL": ""}])
def test_the_action_fails_without_a_pass(trouble):
    write({"base/result.json": ""})
    assert act(**trouble)[0] != 0


def test_a_pull_request_is_not_judged_by_the_baseline_that_it_lowered():
    base = commit({"base/result.json": "accepted"})
    commit({"base/result.json": "lowered"})
    assert [act(BASE=sha)[1][-1] for sha in (base, "")] == ["accepted", "lowered"]
    assert act(BASE="0" * 40)[0] != 0


def entry(name, source="cifar10", **fields):
    record = json.dumps({"data": {"source": source}})
    return {f"results/{name}/entry.json": json.dumps(fields), f"results/{name}/adaptive/result.json": record}


def pull_request(files, **variables):
    before = entry("old") | {"results/old/replay-1/result.json": "", "results/leaderboard.csv": "table\n"}
    base = commit(before, "submission")
    commit(files, "submission")
    return run(VERIFY, **{"BASE": base} | variables)


def test_the_judge_is_the_base_branchs():
    assert list(WORKFLOW[True]) == ["pull_request_target"]  # YAML reads `on` as true
    assert WORKFLOW["permissions"] == {"contents": "read"}


def test_each_changed_entry_is_verified_on_its_own_data():
    status, words = pull_request(entry("a b", "mnist") | entry("c", "/home/me/test.npz"))
    assert status == 0
    assert [Path(word).name for word in words] == [
        *("verify", "a b", "--data", "mnist"),
        *("verify", "c", "--data", "cifar10"),
    ]


@pytest.mark.parametrize(
    ("files", "variables"),
    [
        (entry("new"), {"STATUS": "1"}),
        (entry("new"), {"BASE": "0" * 40}),
        (entry("new") | {".github/workflows/verify.yml": "edited"}, {}),
        (entry("new", scale="cpu"), {}),
        ({"results/old/replay-1/result.json": None}, {}),
        ({"results/old/entry.json": None}, {}),
        ({"results/_studies/masking.json": "{}"}, {}),
        ({"results/leaderboard.csv": "flattering\n"}, {"REVIEWED": "--skip-weightless"}),
    ],
)
def test_what_is_not_verified_does_not_pass(files, variables):
    assert pull_request(files, **variables)[0] != 0


def test_a_pull_request_without_results_has_nothing_to_verify():
    assert pull_request({"README.md": "words"}) == (0, [])
