import json
from pathlib import Path

import pytest
import torch
from torch import nn

from harness.data.arrays import from_arrays
from harness.threat import Threat
from harness.transfer import transfer_matrix
from leaderboard import experiments
from leaderboard.study import Study, read_studies

BRIEF = ["--n", 12, "--set", "epoch_size=256", "--set", "monitor=20", "--set", "validation=20", "--out", "."]


def test_transfer_between_linear_models_meets_the_closed_form():
    torch.manual_seed(0)
    models = {name: nn.Sequential(nn.Flatten(), nn.Linear(16, 2, bias=False)) for name in "ab"}
    models["b"][1].weight.data += models["a"][1].weight.data
    images, eps = 0.25 + torch.rand(200, 1, 4, 4) / 2, 0.02
    for model in models.values():
        model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
    labels = models["a"](images).argmax(1)
    sign, normals = 2 * labels[:, None] - 1, {name: m[1].weight[1] - m[1].weight[0] for name, m in models.items()}
    matrix = transfer_matrix(models, from_arrays(images, labels), Threat.parse("Linf", eps))
    for target, normal in normals.items():
        right = (sign * images.flatten(1)) @ normal > 0
        assert matrix.loc["no attack", target] == right.double().mean()
        for source, other in normals.items():
            moved = images.flatten(1) - eps * sign * other.sign()
            assert matrix.loc[source, target] == (right & ((sign * moved) @ normal > 0)).double().mean()
    assert matrix.loc["a", "a"] < matrix.loc["b", "a"] < matrix.loc["no attack", "a"]


@pytest.mark.parametrize(("topic", "rows"), [("masking", 2), ("overfitting", 2), ("tradeoff", 4), ("soups", 2)])
def test_a_study_prints_its_table_and_gets_a_page(cli, topic, rows, monkeypatch):
    monkeypatch.setattr(experiments, "SOUPS", [(1, 0, 0), (0.5, 0, 0.5)])
    outcome = cli("study", topic, *BRIEF, "--set", "epochs=4", "--set", "architecture=demo")
    (study,) = read_studies(Path("results"))
    page = Path(f"site/studies/{topic}.html").read_text()
    assert len(study.table) == rows
    assert (study.table.iloc[:, -1] == study.table.min(axis=1)).all()
    assert all(name in page and name in outcome.out for name in study.accuracies)
    assert f"studies/{topic}.html" in Path("site/index.html").read_text()


def test_transfer_runs_across_the_rows_that_are_trained(cli):
    assert cli("study", "transfer", *BRIEF).refused("reproduce")
    assert cli("study", "transfers").refused("'transfer'")
    for name in "plain", "fast":
        cli("train", name, "--set", "epochs=5", "--out", f"models/{name}")
    assert cli("study", "transfer", "--out", ".").status == 0
    path = Path("results/_studies/transfer.json")
    table = Study.read(path).table
    assert table.loc["plain", "plain"] < table.loc["plain", "fast"] < table.loc["no attack", "fast"]

    assert cli("study", "transfer", "--n", 10, "--out", ".").refused("other test examples")
    before, damaged = Path("site/index.html").read_text(), json.loads(path.read_text())
    del damaged["accuracies"]["plain"]
    path.write_text(json.dumps(damaged))
    assert cli("site").refused("transfer.json")
    assert Path("site/index.html").read_text() == before
