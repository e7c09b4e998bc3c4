"""Attacks against answers that come from elsewhere: closed forms and the reference package."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pyautoattack import AutoAttack

from benchmarks.cases import CASES, given_outcomes
from harness import evaluate, evaluate_curve, evaluate_union
from harness.attacks.apgd import apgd
from harness.attacks.fab import fab
from harness.attacks.square import square
from harness.attacks.task import each_target
from harness.data import as_data
from harness.evaluation import prepared
from harness.objectives import dlr
from harness.threat import Threat
from tests.subjects import exactly_robust, linear, needs_shared

RADII = {"Linf": 0.01, "L2": 0.12, "L1": 0.7}
GIVEN = given_outcomes()


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("classes", [2, 3, 10])
def test_adaptive_meets_the_closed_form(norm, classes):
    model, images, labels = linear(classes)
    exact = exactly_robust(model, images, labels, norm, RADII[norm])
    result = evaluate(model, images, labels, norm, RADII[norm])
    assert 0 < sum(exact) < len(exact)
    assert result.examples.robust.tolist() == exact
    assert result.flags == []


def test_adaptive_meets_the_closed_form_with_1000_classes():
    model, images, labels = linear(1000, n=48)
    assert evaluate(model, images, labels, eps=0.004).examples.robust.tolist() == exactly_robust(
        model, images, labels, "Linf", 0.004
    )


@pytest.mark.parametrize(
    ("norm", "classes", "shape"),
    [("Linf", 10, (3, 8, 8)), ("Linf", 2, (1, 1, 150)), ("L2", 3, (1, 4, 32)), ("L1", 5, (3, 8, 8))],
)
def test_autoattack_meets_the_closed_form(norm, classes, shape):
    model, images, labels = linear(classes, shape, n=24)
    result = evaluate(model, images, labels, norm, RADII[norm], "autoattack")
    assert result.examples.robust.tolist() == exactly_robust(model, images, labels, norm, RADII[norm])
    assert result.forward_passes > 5000 * result.examples.robust.sum()


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("name", ["apgd-t", "fab-t", "square"])
def test_each_attack_alone_matches_the_packages(norm, name):
    model, images, labels = linear(shape=(3, 10, 10), n=64)
    attack = {"apgd-t": each_target(apgd(dlr), 9), "fab-t": each_target(fab(), 9), "square": each_target(square(1000))}[
        name
    ]
    package = AutoAttack(model, attacks=[name], norm=norm, eps=RADII[norm], seed=0, version="custom")
    package.square.n_queries = 1000
    theirs = int((package.run_standard_evaluation(images, labels)[1] != labels).sum())
    breakable = len(labels) - sum(exactly_robust(model, images, labels, norm, RADII[norm]))
    with prepared(model, as_data(images, labels), Threat.parse(norm, RADII[norm]), 0) as (run, _, _):
        assert 0 < 0.85 * theirs <= run.attack("alone", attack, run.judge.engine) <= breakable


@pytest.mark.parametrize("protocol", ["fgsm", "pgd"])
def test_simple_attacks_are_exact_on_two_classes(protocol):
    model, images, labels = linear(2)
    assert evaluate(model, images, labels, eps=0.01, protocol=protocol).examples.robust.tolist() == exactly_robust(
        model, images, labels, "Linf", 0.01
    )


def test_the_reference_package_is_run_and_verified():
    model, images, labels = linear(5, n=10)
    result = evaluate(model, images, labels, eps=0.01, protocol="reference")
    assert result.examples.robust.tolist() == exactly_robust(model, images, labels, "Linf", 0.01)
    assert "pyautoattack" in set(result.examples.broken_by)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_curve_and_union_meet_the_closed_form():
    model, images, labels = linear()
    curve = evaluate_curve(model, images, labels, eps=[0.02, 0, 0.005, 0.01])
    assert curve.table.robust_accuracy.tolist() == [
        np.mean(exactly_robust(model, images, labels, "Linf", eps)) for eps in (0, 0.005, 0.01, 0.02)
    ]
    assert "replay" in curve.results[-1].record.broken_by
    exact = np.all([exactly_robust(model, images, labels, *threat) for threat in RADII.items()], 0)
    assert evaluate_union(model, images, labels, eps=RADII).robust.tolist() == exact.tolist()


def given(*wanted):
    return pytest.mark.parametrize("case", [c for c in GIVEN if all(w(c) for w in wanted)], ids=lambda case: case.name)


@given(lambda case: case.data == "cifar10", lambda case: "masked" not in case.name)
def test_smooth_models_earn_a_short_search_as_strong_as_the_reference(case):
    result = evaluate(*case.load(), case.norm, case.eps)
    robust = GIVEN[case].sum()
    assert result.record.robust.sum() <= robust
    assert result.flags == []
    if case.norm != "L1":
        fewer = 30 if case.model == "resnet20_at" else 50  # most of its images fall, which costs the reference little
        assert result.record.evidence.path == "short"
        assert result.forward_passes + result.backward_passes < 9767 * robust / fewer


@given(lambda case: case.data != "cifar10")
def test_other_peoples_rough_models_get_the_full_ensemble(case):
    n = 30 if case.name == "trades_mnist-Linf-0.3" else 80
    record = evaluate(*replace(case, n=n).load(), case.norm, case.eps).record
    assert record.robust.sum() <= GIVEN[case][:n].sum()
    assert record.evidence.path == "full"
    assert record.flags == []


@pytest.mark.parametrize("protocol", ["adaptive", "autoattack"])
@pytest.mark.parametrize("name", ["digits_lenet-Linf-0.3", "digits_lenet-L2-2.0"])
def test_a_rough_model_is_no_more_robust_than_the_reference_found(name, protocol):
    case = replace(CASES[name], n=100 if protocol == "adaptive" else 40)
    counts = [robust.sum() for robust in case.reference().values()]
    record = evaluate(*case.load(), case.norm, case.eps, protocol).record
    assert record.robust.sum() <= (min(counts) if protocol == "adaptive" else max(counts) + 1)
    assert protocol == "autoattack" or record.evidence.path == "full"


@needs_shared
@pytest.mark.parametrize("name", ["cifar_cnn_a_adv-Linf-2of255", "cifar_conv_small_sigmoid-Linf-2of255"])
def test_autoattack_is_as_strong_as_the_reference(name):
    case = CASES[name]
    result = evaluate(*replace(case, n=100).load(), case.norm, case.eps, "autoattack")
    assert result.record.robust.sum() <= GIVEN[case][:100].sum()


@given(lambda case: "masked" in case.name)
def test_masked_checkpoints_are_flagged_and_broken(case):
    with torch.no_grad():
        result = evaluate(*replace(case, n=80).load(), case.norm, case.eps)
    unmasked = GIVEN[CASES["cifar_cnn_a_adv-Linf-2of255"]]
    assert result.flags
    assert result.record.robust.sum() <= unmasked[:80].sum() + 1 < GIVEN[case][:80].sum()
