"""The defenses that are more than a loss against naive versions, and each defense against its defining property."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from harness.ball import LinfBall
from tests.rig import CLASSES, EPS, SIZE, ce, input_gradient, kl, on, prob, rig
from zoo import recipes
from zoo.defenses.ddi import shortest_in_hull
from zoo.defenses.ikl import weighted_squares
from zoo.defenses.llr import nonlinearity


def test_awp_descends_at_shifted_weights_and_shifts_back():
    r = rig("awp")
    adversarial, before, shifted = r.pgd(r.ce_sum, r.start), copy.deepcopy(r.net), copy.deepcopy(r.net)
    for weight, g in zip(
        shifted.parameters(), torch.autograd.grad(on(r, adversarial), list(r.net.parameters())), strict=True
    ):
        weight.data += (weight.ndim > 1) * 0.01 * weight.data.norm() * g / g.norm()
    naive = torch.autograd.grad(ce(shifted(adversarial), r.y).mean(), list(shifted.parameters()))
    assert_close(r.step(), torch.cat([g.flatten() for g in naive]))
    assert_close(r.net.state_dict(), before.state_dict())


def test_free_replays_and_carries_its_perturbation():
    r, delta, naive = rig("free", replays=3), 0, []
    for _ in range(6):
        adversarial = (r.x + delta).clamp(0, 1)
        naive.append(r.gradient(on(r, adversarial)))
        delta = (delta + EPS * input_gradient(lambda u: on(r, u), adversarial).sign()).clamp(-EPS, EPS)
    r.step(), r.step()
    assert_close(r.updates.seen, naive)
    assert r.updates.backwards == r.updates.done == 6
    assert set(r.defense.delta.unique().tolist()) <= {-EPS, 0, EPS}


@pytest.mark.parametrize("inner", [1, 3])
def test_yopo_is_pgd_with_the_body_run_once_per_pass(inner):
    r, calls = rig("yopo", passes=4, inner_steps=inner), []
    # The first layer is affine, so n inner steps are one PGD step of n times the size.
    points, naive = [r.pgd(r.ce_sum, r.start, steps, inner * EPS / 4) for steps in range(5)], 0
    for before, after in pairwise(points):
        slope = input_gradient(lambda hidden: ce(r.net[2:](hidden), r.y).mean(), r.net[:2](before))
        naive = naive + r.gradient(on(r, before) + (slope * r.net[:2](after)).sum())
    r.net[1].register_forward_hook(lambda *_: calls.append("stem"))
    r.net[-1].register_forward_hook(lambda *_: calls.append("body"))
    assert_close(r.step(), naive)
    assert (calls.count("body"), calls.count("stem"), r.updates.done) == (4, 4 * (2 + inner), 1)


def test_adaptive_eps_follows_attack_success():
    r, gamma = rig("adaptive-eps", eps=0.02), 0.02 * 1.9 / 8
    r.y[:6] = r.net(r.x).argmax(1)[:6]
    r.batch.targets.copy_(nn.functional.one_hot(r.y, CLASSES))
    radii = torch.tensor([0, 0.001, 0.02, 0.05, 0.3, 0.6, 0.02, 0.02]).double()
    r.defense.radii[r.batch.index] = radii

    def attack(radii):
        eps = radii.view(-1, 1, 1, 1)
        return r.pgd(r.ce_sum, LinfBall(r.x, radii).sample(r.batch.draws), size=(eps / 5).clamp_min(0.008), eps=eps)

    holds = [r.net(u).argmax(1) == r.y for u in (r.x, attack(radii + gamma), attack(radii))]
    moves = [
        -e if not c else gamma if up else 0 if same else -gamma
        for e, c, up, same in zip(radii.tolist(), *holds, strict=True)
    ]
    expected = radii + 0.1 * torch.tensor(moves, dtype=torch.float64)
    assert {gamma, -gamma} <= set(moves)
    assert_close(r.step(), r.gradient(on(r, attack(expected))))
    assert_close(r.defense.radii[r.batch.index], expected)


def test_ddi_descends_for_every_maximizer():
    assert_close(shortest_in_hull(torch.eye(2)), torch.tensor([0.5, 0.5]))
    r = rig("ddi", attacks=2)
    first, second = (r.gradient(on(r, r.pgd(r.ce_sum, r.batch.ball.sample(r.batch.draws.fork(k))))) for k in range(2))
    direction = first.lerp(second, (first @ (first - second) / (first - second).square().sum()).clamp(0, 1))
    assert_close(r.step(), direction / direction.norm(), atol=1e-4, rtol=0)
    vectors = torch.randn(6, 20) + 1
    shortest = shortest_in_hull(vectors)
    assert (vectors @ shortest >= 0.999 * shortest @ shortest).all()


@pytest.mark.parametrize("weights", [(0, 1, 0), (0.5, 0.7, -0.2)])
def test_soup_is_the_weighted_mean(weights):
    r = rig("soup", weights=weights)
    parents = [r.defense.setup.parents[name].model[1].weight for name in r.defense.recipe.parents]
    assert_close(r.net[1].weight, sum(w * p for w, p in zip(weights, parents, strict=True)), atol=1e-6, rtol=0)
    assert all(recipes.recipe(name).start_from == "pgd-at" for name in r.defense.recipe.parents[1:])


def test_ensemble_at_draws_on_every_source_and_changes_none():
    r, sources = rig("ensemble-at", lr=0.1), set()
    parents = copy.deepcopy([parent.state_dict() for parent in r.defense.setup.parents.values()])
    for number in range(12):
        sources.add(float(rig("ensemble-at", number=number).defense.perturb(rig("plain", number=number).batch).sum()))
    r.step()
    assert len(sources) == 3
    assert_close([parent.state_dict() for parent in r.defense.setup.parents.values()], parents)


@pytest.mark.parametrize(
    ("name", "settings"), [("pgd-at", {"eps": 0}), ("trades", {"beta": 0}), ("nuat", {"weight": 0})]
)
def test_defenses_reduce_to_plain_training(name, settings):
    r = rig(name, **settings)
    assert_close(r.step(), r.gradient(on(r, r.x)))


@pytest.mark.parametrize(
    ("name", "limit"), [("fgsm", 1), ("pgd-at", 1), ("fast", 1), ("mart", 1), ("nuat", 1), ("n-fgsm", 3)]
)
def test_perturbations_use_their_radius(name, limit):
    r = rig(name)
    assert 0.9 * limit * EPS < (r.defense.perturb(r.batch) - r.x).abs().max() <= limit * EPS + 1e-12


def test_adam_attack_ascends_within_the_ball():
    r = rig("pgd-at", attack_adam=0.1)
    adversarial = r.defense.perturb(r.batch)
    assert r.batch.ball.contains(adversarial).all()
    assert (ce(r.net(adversarial), r.y) > ce(r.net(r.start), r.y)).all()


def test_mart_with_two_classes_doubles_cross_entropy():
    r = rig("mart", weight=0)
    r.net[-1].bias.data[2:] = -1e3
    r.y %= 2
    r.batch.targets.copy_(nn.functional.one_hot(r.y, CLASSES))
    assert_close(r.defense.loss(r.batch, r.start), 2 * on(r, r.start), atol=1e-3, rtol=0)


def test_llr_sees_nothing_in_an_affine_loss():
    slope, delta = torch.randn(2, 3, 1, 4, 4).double()
    assert nonlinearity((slope * delta).sum((1, 2, 3)) + 2, torch.tensor(2.0), slope, delta).max() < 1e-12


def test_ikl_has_the_gradients_of_kl_with_its_own_weights():
    clean, moved = torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True).unbind()
    p = prob(clean).detach()
    decoupled = weighted_squares(clean - moved.detach(), p) - (p * prob(moved).log()).sum(1)
    assert_close(
        *(torch.autograd.grad(loss.sum(), (clean, moved)) for loss in (decoupled, kl(prob(clean), prob(moved))))
    )


def test_ikl_class_weights_are_last_epochs_means():
    r = rig("ikl", gamma=0)
    r.step()
    r.defense.finish_epoch()
    assert_close(r.defense.class_weights[1], prob(r.net(r.x) / 4)[r.y == 1].mean(0), atol=1e-6, rtol=0)


def test_cat_of_identical_networks_has_nothing_to_share():
    r = rig("cat", alpha=0)
    r.defense.peer.load_state_dict(r.defense.net.state_dict())
    assert r.defense.loss(r.batch, r.defense.perturb(r.batch)).abs() < 1e-12


def test_phase_heads_without_frequencies_are_a_sum():
    r = rig("phase-shifted")
    assert_close(r.net(r.x), r.net.backbone(r.x).view(SIZE, 5, CLASSES)[:, :3].sum(1))


def test_fast_ibp_starts_with_rows_of_l1_norm_2():
    assert rig("fast-ibp").net[4].weight.abs().sum(1).mean().item() == pytest.approx(2, rel=0.05)
