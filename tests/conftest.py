import json
from dataclasses import dataclass

import pytest
from hypothesis import settings

import zoo
from harness.data import load_data
from leaderboard.cli import run

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EPSBOARD_CACHE", str(tmp_path / "cache"))


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, words):
        return self.status == 2 and words in self.err and len(self.err.splitlines()) == 1 and not self.out


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        return Outcome(run(list(map(str, arguments))), *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def digits():
    return load_data("digits")


@pytest.fixture(scope="session")
def digits_train():
    return load_data("digits", "train")


@pytest.fixture(scope="session")
def trained(tmp_path_factory, digits_train):
    """The folder of a demo recipe, trained on first use."""
    root = tmp_path_factory.mktemp("trained")

    def folder(name):
        zoo.train(name, "demo", digits_train, root / name, parents_in=root)
        return root / name

    return folder
