import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import zoo
from benchmarks.cases import given_outcomes
from harness import evaluate, fast_copy
from harness.cluster import Cluster
from harness.hardware import true_float32
from tests.subjects import exactly_robust, linear, needs_shared
from zoo import architectures, network, recipes
from zoo.batches import Batches
from zoo.defenses import DEFENSES
from zoo.trainer import Trainer
from zoo.training import build_defense

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CUDA = torch.device("cuda", 0)


def weights_after_an_epoch(name, data, **settings):
    recipe = recipes.recipe(name, "demo", {"epochs": 1, "lr": 0.002, "crop": 1} | settings)
    torch.manual_seed(0)
    parents = {parent: architectures.build(recipe.architecture, data.shape, 10) for parent in recipe.parents}
    defense = build_defense(recipe, data, 10, parents, None, CUDA, Cluster())
    trainer = Trainer(defense, Batches(recipe, data, 10, None, CUDA, Cluster()), data)
    for batch in trainer.batches.epoch(0):
        trainer.step(batch)
    assert bool(getattr(trainer.step, "graphs", None)) == recipe.compile
    return trainer.modules.state_dict()


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {}) for name in [*DEFENSES, "cutmix-wa"] if name != "soup"]
    + [("trades", {"attack_adam": 0.1}), ("pgd-at", {"norm": "L1", "eps": 1.5, "architecture": "small"})],
)
def test_replayed_steps_give_the_weights_of_plain_ones(name, settings, digits_train, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    with true_float32(CUDA):
        replayed, plain = (weights_after_an_epoch(name, digits_train, compile=on, **settings) for on in (True, False))
    assert_close(replayed, plain, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["trades", "llr", "yopo", "fast-ibp", "mine.py:Mine"])
def test_compiled_training_learns(name, digits_train, monkeypatch, tmp_path):
    (tmp_path / "mine.py").write_text("from zoo.defenses.pgd_at import PgdAt\nclass Mine(PgdAt): ...\n")
    monkeypatch.setattr(network, "COMPILE_WORK", 0)
    settings = {"architecture": "small", "mixed_precision": name != "fast-ibp", "epochs": 15}
    zoo.train(name, "demo", digits_train, "out", settings=settings)
    assert pd.read_csv("out/log.csv").validation_pgd.iloc[-1] > 0.3


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.01), ("L2", 0.1), ("L1", 0.5)])
@pytest.mark.parametrize("protocol", ["adaptive", "autoattack"])
def test_attacks_meet_the_closed_form(protocol, norm, eps):
    model, images, labels = linear(n=16)
    result = evaluate(model, images, labels, norm, eps, protocol, device=CUDA)
    assert result.examples.robust.tolist() == exactly_robust(model, images, labels, norm, eps)


@needs_shared
@pytest.mark.parametrize(
    "case", [case for case in given_outcomes() if case.data != "fashion"], ids=lambda case: case.name
)
def test_graphed_attacks_leave_no_more_robust_than_the_reference(case, monkeypatch):
    monkeypatch.setattr(fast_copy, "GRAPH_PASSES", 0)
    result = evaluate(*case.load(), case.norm, case.eps, device=CUDA)
    assert bool(result.flags) == case.model.startswith("masked")
    assert result.record.robust.sum() <= given_outcomes()[case].sum() + 1
