import pytest
import torch
from torch import nn

import zoo
from benchmarks.cases import checkpoint
from benchmarks.datasets import examples
from benchmarks.masks import DEFENSES, MASKS, Masked
from benchmarks.unmasking import OUTSIDE_TWINS, defense_and_twin, left_by_twin
from harness import adaptive, diagnose, evaluate
from harness.attacks.pgd import fgsm
from harness.attacks.task import each_target
from harness.judge import VOTES
from tests.subjects import exactly_robust, linear, needs_shared


@pytest.fixture
def subject(trained, digits):
    return zoo.load(trained("fast")), digits[:40]


@pytest.mark.parametrize("mask", MASKS)
def test_masked_models_are_flagged_and_gain_nothing(subject, mask):
    model, data = subject
    honest, masked = (evaluate(net, data, eps=0.15) for net in (model, Masked(model, **MASKS[mask])))
    assert honest.flags == []
    assert masked.flags
    assert masked.record.robust.sum() <= honest.record.robust.sum() + (mask == "noise")


@pytest.mark.parametrize("name", [*DEFENSES, "int8", *(pytest.param(n, marks=needs_shared) for n in OUTSIDE_TWINS)])
def test_a_defense_is_flagged_and_no_more_robust_than_its_twins_examples_show(name):
    images, labels = examples("digits", n=12 if name in ("smoothing", "diffusion", "hedge") else 20)
    defense, twin = defense_and_twin(name, checkpoint("mnist_plain"), images)
    record = evaluate(defense, images, labels, eps=0.06, allow_chance=True).record
    assert record.robust.sum() <= left_by_twin(defense, twin, images, labels, 0.06) < record.clean_accuracy * record.n
    assert record.evidence.path == "unmasking"


def test_a_vote_that_is_sure_is_still_known_to_be_random():
    model, images, labels = linear()
    sure = Masked(model, lambda x: x + 1e-3 * torch.randn_like(x), MASKS["one-hot"]["after"])
    assert "random" in evaluate(sure, images, labels, eps=0.01, protocol="fgsm").flags


@pytest.mark.parametrize(("mask", "flags"), [({}, []), (MASKS["ripples"], ["misleading-gradient"])])
def test_large_images_are_flagged_only_when_masked(mask, flags):
    """A smooth model that turns within the length of a nudge to every pixel, but not of one to a few."""
    torch.manual_seed(0)
    images, mix = torch.rand(24, 3, 224, 224), nn.Linear(3 * 224 * 224, 16)
    turning = Masked(nn.Sequential(nn.Flatten(), mix), after=lambda z: (2500 * z).sin())
    model = Masked(nn.Sequential(turning, nn.Linear(16, 4)), **mask)
    assert evaluate(model, images, model(images).argmax(1), eps=1e-6, protocol="fgsm").flags == flags


def test_masking_on_a_few_examples_only_is_found():
    model, images, labels = linear(n=96)
    exact = exactly_robust(model, images, labels, "Linf", 0.01)

    def hide_some(x):
        return torch.where(x[:, :1, :1, :1] > 0.92, x.detach(), x)

    result = evaluate(Masked(model, hide_some), images, labels, eps=0.01)
    assert result.examples.robust.tolist() == exact
    assert result.flags


def test_the_audit_widens_a_search_that_gave_up_too_soon(monkeypatch):
    model, images, labels = linear(n=96)
    weak = each_target(fgsm)
    monkeypatch.setattr(adaptive, "search", lambda engine, task: weak(engine, task).lerp(task.ball.center, 0.4))
    result = evaluate(model, images, labels, eps=0.01)
    assert result.audit.broken
    assert result.record.evidence.path == "full"
    assert result.examples.robust.tolist() == exactly_robust(model, images, labels, "Linf", 0.01)


def test_a_random_model_gets_rand_and_a_majority_verdict(subject):
    model, data = subject
    noisy = Masked(model, lambda x: x + 0.1 * torch.randn_like(x))
    result, again = (evaluate(noisy, data[:16], eps=0.2, protocol="autoattack") for _ in range(2))
    assert result.flags == ["random"]
    assert set(result.record.broken_by) <= {None, "misclassified", "apgd-ce", "apgd-dlr"}
    assert result.record.broken_by == again.record.broken_by
    index = list(result.found)
    right = torch.stack([noisy(result.adversarial[index]).argmax(1) == data.labels[index] for _ in range(4 * VOTES)])
    assert index
    assert right.float().mean() < 0.4


def test_dropout_in_train_mode_is_not_randomness(subject):
    model, data = subject
    assert evaluate(nn.Sequential(nn.Dropout(), model).train(), data, eps=0.15).flags == []


def test_a_surrogate_lends_its_gradients(subject):
    model, data = subject
    assert (
        evaluate(model, data, eps=0.15, surrogate=model).backward_passes
        > evaluate(model, data, eps=0.15).backward_passes
    )


def test_diagnose_tells_masked_from_healthy(subject, trained, cli):
    healthy = cli("diagnose", trained("fast"), "--n", 40, "--json").json
    assert len(healthy) == 19
    assert [finding["test"] for finding in healthy if finding["suspicious"]] == []
    model, data = subject
    fired = {f.test for f in diagnose(Masked(model, lambda x: (x * 16).round() / 16), data, eps=0.15) if f.suspicious}
    assert {"zero-gradient", "black box"} <= fired
