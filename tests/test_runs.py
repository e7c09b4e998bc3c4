"""What `train`, `generate` and `reproduce` may reuse and replace, and how rows reach the repository."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import zoo
from benchmarks import rows
from harness.storage import file_sha256
from leaderboard import adopt, reproduction, store
from tests.subjects import ROOT
from zoo import recipes
from zoo.card import PRETRAINED, Card, pretrained_names
from zoo.recipe import LATER_FIELDS
from zoo.updates import Updates

SETTINGS = {"epochs": 2, "epoch_size": 640, "validation": 20, "monitor": 8}
BRIEF = [word for name, value in SETTINGS.items() for word in ("--set", f"{name}={value}")]
ROW = [*BRIEF, "--n", 10, "--no-site", "--no-confirm", "--out", "out"]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and "tensorboard" not in path.parts)
    return {path: path.read_bytes() for path in files if path.name != ".lock"}


def kill_in_the_last_epoch(patch):
    update = Updates.update

    def dying(self):
        update(self)
        if self.done == self.total - 1:
            raise KeyboardInterrupt

    patch.setattr(Updates, "update", dying)


@pytest.mark.parametrize(
    "mistake",
    ["epochz=3", "architecture=resnet19", "pool=absent.npz", "labelled=100000", "eps=9", "start_from=nothing"],
)
def test_a_mistake_under_overwrite_costs_nothing(mistake, cli):
    cli("train", "fast", *BRIEF, "--out", "out")
    before = contents("out")
    outcome = cli("train", "fast", *BRIEF, "--set", mistake, "--out", "out", "--overwrite")
    assert (outcome.status, contents("out")) == (2, before)


def test_the_old_model_stays_until_its_replacement_has_finished(cli, monkeypatch):
    cli("train", "fast", *BRIEF, "--out", "out")
    Path("out/pool").mkdir()
    np.savez("out/pool/pool.npz", image=np.random.rand(9, 8, 8, 1), label=np.arange(9))
    before = contents("out")
    command = ["train", "fast", *BRIEF, "--set", "pool=out/pool/pool.npz", "--set", "pool_share=0.1", "--out", "out"]
    with monkeypatch.context() as patch:
        kill_in_the_last_epoch(patch)
        assert cli(*command, "--overwrite").status == 130
    assert contents("out").items() > before.items()
    assert cli(*command, "--overwrite").status == 0
    assert Card.read(Path("out/model.json")).extra_data.images == 9
    assert contents("out/pool").items() < before.items()


@pytest.mark.parametrize(
    "name", ["best.safetensors", "last.safetensors", "weights.safetensors", "log.csv", "model.json", "state.pt"]
)
def test_a_users_own_file_is_replaced_only_when_asked(name, cli):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine too")
    Path("out", name).write_text("mine")
    before = contents("out")
    assert cli("train", "plain", *BRIEF, "--out", "out").refused("--overwrite")
    assert contents("out") == before
    assert cli("train", "plain", *BRIEF, "--out", "out", "--overwrite").status == 0
    assert Path("out/notes.txt").read_text() == "mine too"


def test_a_run_whose_weights_were_damaged_does_not_count_as_done(cli):
    cli("train", "plain", *BRIEF, "--out", "out")
    whole = contents("out")[Path("out/weights.safetensors")]
    Path("out/weights.safetensors").write_bytes(whole[:100])
    assert cli("train", "plain", *BRIEF, "--out", "out").refused("no whole run")
    assert cli("train", "plain", *BRIEF, "--out", "out", "--overwrite").status == 0
    assert Path("out/weights.safetensors").read_bytes() == whole


def test_generate_leaves_a_users_own_pool_alone(cli, trained):
    Path("out").mkdir()
    Path("out/pool.npz").write_text("mine")
    assert cli("generate", "edm", "--labeller", trained("plain"), "--out", "out").refused("--overwrite")
    assert Path("out/pool.npz").read_text() == "mine"


def test_cards_of_format_1_open_and_their_runs_count_as_done(cli):
    cli("train", "fast", *BRIEF, "--out", "out")
    card = json.loads(Path("out/model.json").read_text())
    old = {key: value for key, value in card.items() if key not in ("parents", "seen")} | {"format": 1}
    old["recipe"] = {key: value for key, value in card["recipe"].items() if key not in LATER_FIELDS}
    Path("out/model.json").write_text(json.dumps(old))
    before = contents("out")
    assert cli("train", "fast", *BRIEF, "--out", "out").status == 0
    assert contents("out") == before
    assert zoo.load("out")(torch.zeros(1, 1, 8, 8)).shape == (1, 10)
    # The state of a killed run is known by this text.
    first = {key: value for key, value in old["recipe"].items() if key != "mirror"}
    assert recipes.recipe("fast", "demo", SETTINGS).identity == json.dumps(first, separators=(",", ":"))


@pytest.mark.parametrize("name", pretrained_names())
def test_shipped_weights_are_those_of_their_card_and_row(name):
    card, row = (
        Card.read(PRETRAINED / name / "model.json"),
        json.loads((ROOT / "results" / name / "entry.json").read_text()),
    )
    assert card.weights_sha256 == file_sha256(PRETRAINED / name / "weights.safetensors") == row["model"]["sha256"]


def test_a_row_is_measured_again_when_only_its_threat_model_changes(cli):
    assert cli("reproduce", "plain", *ROW, "--set", "eps=0.01").status == 0
    assert pd.read_csv("out/leaderboard.csv").robust_accuracy.item() > 0.4
    assert cli("reproduce", "plain", *ROW, "--set", "eps=0.4").refused("--overwrite")
    assert cli("reproduce", "plain", *ROW, "--set", "eps=0.4", "--overwrite").status == 0
    assert pd.read_csv("out/leaderboard.csv")[["eps", "robust_accuracy"]].to_numpy().tolist() == [[0.4, 0]]


def test_a_row_is_measured_again_on_other_examples(cli):
    cli("reproduce", "plain", *ROW)
    assert cli("reproduce", "plain", *ROW, "--n", 20).refused("--overwrite")
    cli("reproduce", "plain", *ROW, "--n", 20, "--overwrite")
    assert pd.read_csv("out/leaderboard.csv").n.item() == 20


def test_rows_are_trained_on_one_machine_and_attacked_on_another(cli, monkeypatch):
    assert (
        cli(
            "reproduce", "fast", *ROW, "--seed", "0,1", "--set", "compile=false", "--no-attack", "--out", "there"
        ).status
        == 0
    )
    assert not Path("there/results").exists()
    shutil.copytree("there", "out", ignore=shutil.ignore_patterns("best.*", "last.*", "tensorboard"))
    monkeypatch.setattr(Updates, "update", lambda _: pytest.fail("trained again"))
    assert cli("reproduce", "fast", *ROW, "--seed", "0,1").status == 0
    table = pd.read_csv("out/leaderboard.csv")
    assert sorted(zip(table.name, table.seed, strict=True)) == [("fast", 0), ("fast-seed1", 1)]


def test_the_queue_goes_on_past_a_row_that_fails(capsys):
    assert rows.main(["train", "demo", "nothing", "plain", *BRIEF]) == 1
    assert "unknown recipe" in capsys.readouterr().out
    assert Card.read(Path("runs/demo/models/plain/model.json")).recipe.epochs == 2


def test_confirmation_is_added_to_table_1s_rows_alone_on_their_first_examples(cli, monkeypatch):
    monkeypatch.setattr(reproduction, "CONFIRMATION", {"autoattack": 2})
    cli("reproduce", "plain", *ROW, "--set", "eps=0.4")
    before = contents("out/results/plain/adaptive")
    assert cli("reproduce", "plain", "fgsm", *ROW, "--set", "eps=0.4", "--confirm").status == 0
    counts = [{name: r.n for name, r in s.records.items()} for s in store.read_entries(Path("out/results"))]
    assert counts == [{"pgd": 10, "adaptive": 10}, {"pgd": 10, "adaptive": 10, "autoattack": 2}]
    assert contents("out/results/plain/adaptive") == before


def test_an_exact_copy_of_cifar10_goes_by_that_name(digits, digits_train, monkeypatch):
    splits = {"train": digits_train, "test": digits}
    arrays = {
        f"{key}_{split}": getattr(data, part)
        for split, data in splits.items()
        for key, part in zip("xy", ("pixels", "labels"), strict=True)
    }
    np.savez("copy.npz", **arrays)

    def command():
        job = reproduction.Reproduction("cpu", "copy.npz", None, Path("out"), None, {}, False)
        return " ".join(job.command("reproduce", "fast", {"seed": 1}))

    assert command() == "epsboard reproduce fast --scale cpu --data copy.npz --seed 1"
    monkeypatch.setattr(reproduction, "CIFAR10_SHA256", {split: data.sha256 for split, data in splits.items()})
    assert command() == "epsboard reproduce fast --scale cpu --data cifar10 --seed 1"


def test_adoption_names_rows_by_scale_and_ships_first_cpu_seeds_alone(cli, monkeypatch):
    monkeypatch.setattr(adopt, "PRETRAINED", Path("shipped"))
    Path("README.md").write_text("before\n<!-- table -->\n<!-- /table -->\nafter\n")
    small = ["--data", "digits", "--set", "architecture=demo", "--set", "optimizer=sgd", "--set", "eps=0.4"]
    cli("reproduce", "plain", *ROW, *small, "--scale", "cpu", "--seed", "0,1", "--out", "cpu")
    cli("reproduce", "plain", *ROW, *small, "--scale", "scarce", "--set", "labelled=100", "--out", "scarce")
    adopt.main(["cpu", "scarce"])
    assert sorted(pd.read_csv("results/leaderboard.csv").name) == ["plain", "plain-scarce", "plain-seed1"]
    assert [path.name for path in Path("shipped").iterdir()] == ["plain"]
    assert file_sha256(Path("shipped/plain/weights.safetensors")) == file_sha256(
        Path("cpu/models/plain/weights.safetensors")
    )
    assert not list(Path("results").rglob("*.safetensors"))
    assert Path("README.md").read_text().count("Plain training") == 2
