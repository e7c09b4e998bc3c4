"""Attacks against answers that come from elsewhere: closed forms and the reference package."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pyautoattack import AutoAttack

from benchmarks.cases import reference_cases, reference_robust
from harness import evaluate, evaluate_curve, evaluate_union
from harness.attacks.apgd import apgd
from harness.attacks.fab import fab
from harness.attacks.square import square
from harness.attacks.task import each_target
from harness.data import as_data
from harness.evaluation import prepared
from harness.objectives import dlr
from harness.threat import Threat
from tests.subjects import SHARED, exactly_robust, linear, needs_shared

RADII = {"Linf": 0.01, "L2": 0.12, "L1": 0.7}
CASES = reference_cases() if SHARED.exists() else []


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
    attack = {"apgd-t": each_target(apgd(dlr), 9), "fab-t": each_target(fab, 9), "square": each_target(square(1000))}[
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


@needs_shared
@pytest.mark.parametrize("case", [case for case in CASES if "masked" not in case.name], ids=lambda case: case.name)
def test_adaptive_is_as_strong_as_the_reference_and_far_cheaper(case):
    result = evaluate(*case.load(), case.norm, case.eps)
    robust = reference_robust(case).sum()
    assert result.record.robust.sum() <= robust
    assert result.flags == []
    if case.norm != "L1":
        assert result.forward_passes + result.backward_passes < 9767 * robust / 50


@needs_shared
@pytest.mark.parametrize("name", ["cifar_cnn_a_adv-Linf-2of255", "cifar_conv_small_sigmoid-Linf-2of255"])
def test_autoattack_is_as_strong_as_the_reference(name):
    case = next(case for case in CASES if case.name == name)
    result = evaluate(*replace(case, n=100).load(), case.norm, case.eps, "autoattack")
    assert result.record.robust.sum() <= reference_robust(case)[:100].sum()


@needs_shared
@pytest.mark.parametrize("case", [case for case in CASES if "masked" in case.name], ids=lambda case: case.name)
def test_masked_checkpoints_are_flagged_and_broken(case):
    with torch.no_grad():
        result = evaluate(*replace(case, n=80).load(), case.norm, case.eps)
    unmasked = reference_robust(next(case for case in CASES if case.name == "cifar_cnn_a_adv-Linf-2of255"))
    assert result.flags
    assert result.record.robust.sum() <= unmasked[:80].sum() + 1 < reference_robust(case)[:80].sum()
