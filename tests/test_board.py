"""Submitting, verifying and gating, through the command line."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import zoo
from harness import evaluate
from harness.record import Record
from harness.statistics import interval
from leaderboard import store
from leaderboard.entry import Scored, read_details
from leaderboard.gate import assert_no_regression
from leaderboard.regression import paired_check
from tests.subjects import ENVIRONMENT, ROOT, SHARED, needs_shared, python
from zoo.card import pretrained_names

FACTORY = """
from torch import nn
from zoo.architectures import build
print("chatter")
def net():
    return build("demo", (1, 8, 8), 10)
def masked():
    model = net()
    model.register_forward_hook(lambda _, __, z: (100 * z).softmax(1))
    return model
"""


@pytest.fixture
def options(trained):
    Path("mine.py").write_text(FACTORY)
    shutil.copy(trained("fast") / "weights.safetensors", "w.bin")
    return ["--weights", "w.bin", "--data", "digits", "--n", 120, "--eps", 0.15]


@pytest.fixture
def entry(cli, options):
    assert cli("submit", "demo", *options, "--name", "first").status == 0
    return Path("results/first")


def snapshot():
    return {
        path: path.read_bytes()
        for path in Path().rglob("*")
        if path.is_file() and ".work" not in path.parts and path.suffix != ".pyc" and path.name != ".lock"
    }


def test_help_list_and_site_import_no_torch(entry):
    code = (
        "from leaderboard.cli import run; import sys; "
        "assert [run([c]) for c in ('--help', 'list', 'site')] == [0] * 3; assert 'torch' not in sys.modules"
    )
    assert python("-c", code).returncode == 0


def test_json_is_alone_on_standard_output(cli, options):
    assert {"n", "clean_accuracy", "robust_accuracy", "flags"} <= cli(
        "evaluate", "mine.py:net", *options, "--json"
    ).json.keys()
    curve = cli("evaluate", "demo", *options, "--eps", "0.1,0.2", "--json").json
    assert curve["results"][0]["robust_accuracy"] > curve["results"][1]["robust_accuracy"] == curve["robust_accuracy"]
    assert {"fast", "trades"} <= {row["name"] for row in cli("list", "--json").json["recipes"]}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("evaluate demo --weights nothing.pt --data digits", "no such file: nothing.pt"),
        ("evaluate demo --weights w.bin --data nothing.npz", "no such data"),
        ("evaluate demo --data digits", "needs --weights"),
        ("evaluate dmeo --data digits", "did you mean 'demo'"),
        ("evaluate demo --weights w.bin --data digits --eps 8 --out results/first/adaptive", "8/255"),
        ("evaluate demo --weights w.bin --data digits --eps 0,03", "decimal comma"),
        ("evaluate demo --weights w.bin --data digits --eps 0.1 --out results/first/adaptive", "--overwrite"),
        ("evaluate demo --weights w.bin --data digits --norm L2", "needs --eps"),
        ("evaluate demo --weights w.bin --data digits --n 9999", "from 1 to 400"),
        ("evaluate demo --weights w.bin --data digits --n x", "--n"),
        ("evaluate demo --weights w.bin --data digits --mean 120 --std 60", "by 255"),
        ("evaluate demo --weights w.bin --data digits --mean 1 --std 1 --claimed-accuracy 0.97", "normalization"),
        ("evaluate demo --weights w.bin --data digits --claimed-accuracy 60%", "normalization"),
        ("evaluate demo --weights w.bin --data digits --classes 12", "number of classes"),
        ("submit demo --weights w.bin --data digits --name first", "already exists"),
        ("submit demo --weights w.bin --data digits --name FIRST --overwrite", "already exists"),
        ("submit demo --weights w.bin --data digits --name ../up", "cannot name an entry"),
        ("submit demo --weights w.bin --data digits --name x --paper-url javascript:alert(1)", "paper_url"),
        ("submit demo --weights w.bin --data digits --name first --overwrite --claimed-accuracy 0.3", "claimed"),
        ("check demo --weights w.bin --baseline nowhere", "make a baseline"),
        ("check demo --weights w.bin --baseline results/first/adaptive --min-robust 30", "fraction"),
        ("verify nowhere", "neither an entry"),
        ("train tardes", "did you mean 'trades'"),
        ("train trades --set betta=1", "did you mean 'beta'"),
        ("train trades --set beta=much", "bad setting beta"),
        ("train ibp --set norm=L2", "Linf only"),
        ("reproduce fast --scale huge", "unknown scale"),
    ],
)
def test_bad_input_gets_one_line_and_damages_nothing(cli, entry, arguments, words):
    before = snapshot()
    outcome = cli(*arguments.split())
    assert outcome.refused(words), outcome
    assert snapshot() == before


def test_a_model_with_other_classes_is_refused(cli, options, digits):
    np.savez("five.npz", x=digits.pixels[digits.labels < 5], y=digits.labels[digits.labels < 5])
    assert "model has 10 classes" in cli("evaluate", "mine.py:net", *options, "--data", "five.npz").err
    assert cli("evaluate", "mine.py:net", *options, "--data", "five.npz", "--classes", 10).status == 0


def test_test_data_is_never_trained_on(cli, digits_train):
    np.savez("all.npz", x=digits_train.pixels, y=digits_train.labels)
    assert cli("reproduce", "plain", "--data", "all.npz", "--test-data", "all.npz").refused("also training images")


def test_submit_ranks_ties_and_reruns(cli, entry, options, trained):
    second = cli("submit", "mine.py:net", *options, "--name", "second", "--json").json
    third = cli("submit", trained("plain"), *options[2:], "--name", "third", "--json").json
    assert (second["rank"], second["tied_with"], third["rank"], third["tied_with"]) == (1, ["first"], 3, [])
    Path("w.bin").unlink(), Path("mine.py").unlink()
    assert (
        cli(*Scored.read(Path("results/second")).entry.rerun[1:], "--json").json["robust_accuracy"]
        == second["robust_accuracy"]
    )
    assert cli("verify", "results/second").refused("--run-code")
    assert cli("verify", "results", "--run-code").status == 0
    assert len(pd.read_csv("results/leaderboard.csv")) == 3


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def inflate(count):
    def change(record):
        for index in [i for i, attack in enumerate(record["broken_by"]) if attack not in (None, "misclassified")][
            :count
        ]:
            record["broken_by"][index] = None
        robust = record["broken_by"].count(None)
        record.update(robust_accuracy=robust / record["n"], robust_interval=interval(robust, record["n"]))

    return change


def inflate_and_hide(entry):
    for protocol in "pgd", "adaptive":
        edit(entry / protocol / "result.json", inflate(99))
        np.savez(
            entry / protocol / "perturbations.npz", format=1, index=np.zeros(0, int), delta=np.zeros((0, 1, 8, 8), "f")
        )


@pytest.mark.parametrize(
    ("tamper", "words"),
    [
        (lambda entry: edit(entry / "adaptive/result.json", lambda r: r.update(robust_accuracy=0.9)), "does not match"),
        (lambda entry: edit(entry / "adaptive/result.json", inflate(1)), "its own adversarial examples"),
        (inflate_and_hide, "fresh attack"),
        (lambda entry: (entry / "adaptive/perturbations.npz").unlink(), "missing"),
        (lambda entry: (entry / "model/weights.pt").write_bytes(b"other"), "SHA-256"),
        (lambda entry: edit(entry / "entry.json", lambda e: e.update(format=99)), "format"),
        (lambda entry: edit(entry / "entry.json", lambda e: e.update(evaluations=["pgd"])), "lacks"),
    ],
)
def test_verify_fails_a_tampered_entry(cli, entry, tamper, words):
    tamper(entry)
    outcome = cli("verify", entry)
    assert (outcome.status, words in outcome.out) == (1, True), outcome


def test_verify_fails_a_hidden_flag(cli, options):
    cli("submit", "mine.py:masked", *options, "--n", 20, "--name", "sly")
    for record in Path("results/sly").glob("*/result.json"):
        edit(record, lambda r: r.update(flags=[]))
    assert "flags that the entry lacks" in cli("verify", "results/sly", "--run-code").out


def test_outside_examples_lower_the_best_known_figure_only_if_they_work(cli, entry, trained, digits):
    honest = Scored.read(entry).robust.mean()
    inflate_and_hide(entry)
    np.save("cheat.npy", digits.pixels[1:121])
    np.save("real.npy", evaluate(zoo.load(trained("fast")), digits[:120], eps=0.15).adversarial)
    assert cli("merge", entry, "cheat.npy", "--json").json["robust_accuracy"] > honest
    assert cli("merge", entry, "real.npy", "--json").json["robust_accuracy"] == pytest.approx(honest, abs=0.01)


def test_concurrent_submits_lose_nothing(options):
    command = [sys.executable, "-m", "leaderboard", "submit", "demo", *map(str, options), "--name"]
    processes = [subprocess.Popen([*command, name], env=ENVIRONMENT) for name in ("a", "b", "a")]
    assert sorted(process.wait() for process in processes) == [0, 0, 2]
    assert sorted(pd.read_csv("results/leaderboard.csv").name) == ["a", "b"]


def test_a_kill_between_the_renames_loses_nothing(cli, entry, options, monkeypatch):
    before, rename = snapshot(), Path.rename

    def dying(self, target):
        if "draft" in self.parts:
            raise KeyboardInterrupt
        return rename(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", dying)
        assert cli("submit", "demo", *options, "--name", "first", "--overwrite", "--seed", 1).status == 130
    assert len(store.read_entries(Path("results"))) == 1
    assert snapshot() == before


@pytest.mark.parametrize(
    "content",
    [
        "title: No\nauthors: Zoë, Li\nextra_data: real\n",
        "\ufefftitle: No\r\nauthors:\r\n\t- Zoë\r\n\t- Li\r\n\r\nExtra data: Real \r\nvenue:",
        '{\n\t"title": "No",\n\t"authors": ["Zoë", "Li"], "extra-data": {"kind": "real"}, "venue": null}',
    ],
)
def test_entry_files_read_alike(content):
    Path("entry").write_bytes(content.encode())
    details = read_details(Path("entry"), {}, {})
    assert (details.title, details.authors, details.extra_data.kind, details.venue) == ("No", "Zoë, Li", "real", "")


@pytest.mark.parametrize(
    ("content", "words"), [("titel: x", "titel"), ("title: a\ntitle: b", "twice"), ("just text", "key: value")]
)
def test_unclear_entry_files_are_refused(content, words):
    Path("entry").write_text(content)
    with pytest.raises(ValueError, match=words):
        read_details(Path("entry"), {}, {})


def test_the_gate(cli, options, trained):
    cli("evaluate", "demo", *options, "--out", "base")
    before, check = snapshot(), ["check", "--baseline", "base", "--weights"]
    assert cli(*check, "w.bin", "demo", "--seed", 5).status == 0
    assert cli(*check, "w.bin", "demo", "--min-robust", 0.99).status == 1
    assert "FAIL  gradient masking" in cli(*check, "w.bin", "mine.py:masked").out
    assert cli(*check, trained("plain") / "weights.safetensors", "demo", "--update").status == 1
    assert snapshot() == before
    cli(*check, trained("plain") / "weights.safetensors", "demo", "--junit", "j.xml", "--markdown", "s.md")
    failed = {case.get("name") for case in ElementTree.parse("j.xml").findall("testcase[failure]")}
    assert failed - {"clean accuracy"} == {"robust accuracy"}
    assert "**FAIL**" in Path("s.md").read_text()
    save_file({key: 0 * value for key, value in load_file("w.bin").items()}, "ruined")
    assert cli(*check, "ruined", "demo").status == 1
    assert cli("check", trained("awp"), "--baseline", "base", "--update").status == 0
    assert "replay" in Record.read(Path("base/result.json")).broken_by


@pytest.mark.parametrize(("version", "statuses"), [(1, (0, 0)), (99, (2, 1))])
def test_earlier_protocol_versions_still_gate_and_verify(cli, entry, version, statuses):
    edit(entry / "adaptive/result.json", lambda record: record.update(protocol_version=version))
    gate = cli("check", "demo", "--weights", "w.bin", "--baseline", entry / "adaptive")
    assert (gate.status, cli("verify", entry).status) == statuses


def test_the_pytest_assertion(trained, digits):
    evaluate(zoo.load(trained("fast")), digits, eps=0.15, out="base")
    assert_no_regression(zoo.load(trained("fast")), "base")
    with pytest.raises(AssertionError, match="FAIL  robust accuracy"):
        assert_no_regression(zoo.load(trained("plain")), "base", digits.pixels, digits.labels)
    with pytest.raises(ValueError, match="not those that were measured"):
        assert_no_regression(zoo.load(trained("fast")), "base", torch.flip(digits.pixels, [3]), digits.labels)


@pytest.mark.parametrize(
    ("lost", "gained", "passes"),
    [(0, 0, True), (5, 0, True), (6, 0, False), (40, 30, True), (70, 50, False), (0, 50, True)],
)
def test_the_gates_rule(lost, gained, passes):
    before = np.arange(1000) < 500
    after = (np.arange(1000) >= lost) & (np.arange(1000) < 500 + gained)
    assert paired_check("", before, after, 0.005, 0).passed == passes


@needs_shared
@pytest.mark.parametrize("name", pretrained_names())
def test_the_zoo_passes_its_own_gate_and_no_attack_got_weaker(cli, name):
    baseline = ROOT / "results" / name / "adaptive"
    outcome = cli("check", name, "--baseline", baseline, "--data", SHARED / "data/cifar10-test-1000.npz", "--json")
    committed = Record.read(baseline / "result.json")
    assert outcome.status == 0
    # No adversarial examples are committed to replay, so a weaker attack shows as a higher figure.
    assert outcome.json["robust_accuracy"] == pytest.approx(committed.robust_accuracy, abs=0.0011)
    assert outcome.json["clean_accuracy"] == pytest.approx(committed.clean_accuracy, abs=0.0011)
