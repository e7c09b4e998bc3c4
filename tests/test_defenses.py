"""Each defense against a naive float64 version of its paper's formula, and against its defining property."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from harness.ball import LinfBall
from harness.bounds import margin_bounds
from tests.rig import CLASSES, EPS, SHAPE, SIZE, ce, input_gradient, kl, prob, project, rig
from zoo import recipes
from zoo.architectures import ACTIVATIONS, build
from zoo.defenses import DEFENSES
from zoo.defenses.ddi import shortest_in_hull
from zoo.defenses.ikl import weighted_squares
from zoo.defenses.llr import nonlinearity
from zoo.muon import Muon
from zoo.network import Network, recording_statistics, reusing_statistics


def on(r, adversarial):
    return ce(r.net(adversarial), r.y).mean()


def kl_attack(r):
    clean = prob(r.net(r.x)).detach()
    return r.pgd(lambda z: kl(clean, prob(z)).sum(), r.near)


def trades(r):
    return on(r, r.x) + 6 * kl(prob(r.net(r.x)), prob(r.net(kl_attack(r)))).mean()


def mart(r):
    p, q = prob(r.net(r.x)), prob(r.net(r.pgd(r.ce_sum, r.near)))
    terms = [
        -q[i, y].log()
        - (1.0001 - max(q[i, k] for k in range(CLASSES) if k != y)).log()
        + 5 * (1 - p[i, y]) * kl(p, q)[i]
        for i, y in enumerate(r.y)
    ]
    return sum(terms) / SIZE


def noisy_step(r, noise):
    noisy = (r.x + noise * r.batch.draws.symmetric(*SHAPE).double()).clamp(0, 1)
    return (noisy + EPS * input_gradient(lambda u: r.ce_sum(r.net(u)), noisy).sign()).clamp(0, 1)


def speedrun(r):
    logits = r.net(noisy_step(r, EPS))
    weights = prob(logits)[range(SIZE), r.y].detach() ** 0.5
    return (weights * ce(logits, r.y)).sum() / weights.sum()


def llr(r):
    slope, clean = input_gradient(lambda u: r.ce_sum(r.net(u)), r.x, True), ce(r.net(r.x), r.y)

    def g(u):
        return (ce(r.net(u), r.y) - clean - ((u - r.x) * slope).sum((1, 2, 3))).abs()

    worst = r.pgd(torch.sum, r.start, net=g)
    return (2 * clean + 4 * g(worst) + 1.2 * ((worst - r.x) * slope).sum((1, 2, 3)).abs()).mean()


def nuat(r):
    def penalty(z):
        return 4.5 * torch.linalg.svdvals(z - r.net(r.x)).sum() / SIZE

    start = project(r.x + EPS / 2 * r.batch.draws.signs(*SHAPE).double(), r.x)
    return on(r, r.x) + penalty(r.net(r.pgd(lambda z: ce(z, r.y).mean() + penalty(z), start, 1, EPS)))


def ikl(r):
    z, moved = r.net(r.x), r.net(kl_attack(r))
    d, s = z - moved, r.defense.class_weights[r.y]
    squares = sum(s[:, j] * s[:, k] * (d[:, j] - d[:, k]) ** 2 for j in range(CLASSES) for k in range(CLASSES))
    return (ce(z, r.y) + 20 / 4 * squares - 4 * (prob(z).detach() * prob(moved).log()).sum(1)).mean()


def cat(r):
    f, g = r.net, r.defense.peer.model
    u, v = kl_attack(r), r.pgd(r.ce_sum, r.start, net=g)
    pairing = (ce(g(r.x), r.y) + ce(g(v), r.y)).mean() / 2 + ((g(v) - g(r.x)) ** 2).mean()
    shared = kl(prob(g(u)).detach(), prob(f(u))) + kl(prob(f(v)).detach(), prob(g(v)))
    return 0.05 * (trades(r) + pairing) + 0.95 * shared.mean()


def ensemble_at(r):
    predicted = r.net(r.x).argmax(1)
    return (on(r, r.x) + on(r, r.pgd(lambda z: ce(z, predicted).sum(), r.x, 1, EPS))) / 2


def intervals(r, eps):
    """Bounds by lower and upper ends, where the product uses centre and radius."""
    low, high, before_relu = (r.x - eps).clamp(0, 1), (r.x + eps).clamp(0, 1), []
    first = ((r.net[0](high) - r.net[0](low)) / 2).mean()
    for layer in r.net[:-1]:
        before_relu += [((high + low) / 2, (high - low) / 2)] * isinstance(layer, nn.ReLU)
        if isinstance(layer, nn.Conv2d | nn.Linear):

            def end(a, b, layer=layer):
                plus, minus = (
                    {"weight": layer.weight.relu()},
                    {"weight": -(-layer.weight).relu(), "bias": 0 * layer.bias},
                )
                return torch.func.functional_call(layer, plus, a) + torch.func.functional_call(layer, minus, b)

            low, high = end(low, high), end(high, low)
        else:
            low, high = layer(low), layer(high)
    w, b = r.net[-1].weight[r.y, None] - r.net[-1].weight, r.net[-1].bias[r.y, None] - r.net[-1].bias
    return torch.minimum(w * low[:, None], w * high[:, None]).sum(2) + b, first, before_relu


def ibp(r):
    return 0.75 * on(r, r.x) + 0.25 * ce(-intervals(r, 0.55 * EPS)[0], r.y).mean()


def fast_ibp(r):
    margins, first, layers = intervals(r, EPS / 2)
    penalty = 0
    for c, radius in layers:
        penalty = penalty + (0.5 - first / radius.mean()).relu() / 0.5
        active, inactive, v = c - radius > 0, c + radius < 0, (c - c.mean()) ** 2
        if active.any() and inactive.any():
            for ratio in c[active].sum() / -c[inactive].sum(), v[active].sum() / v[inactive].sum():
                penalty = penalty + (0.5 - min(ratio, 1 / ratio)).relu() / 0.5
    return ce(-margins, r.y).mean() + 0.5 * 0.5 * penalty / len(layers)


def phase_shifted(r):
    def shifted(u, frequencies):
        parts, t = r.net.backbone(u).view(SIZE, 5, CLASSES), (u.flatten(1) - 0.5) @ r.net.direction
        waves = [
            torch.complex(parts[:, 1 + h], parts[:, 3 + h]) * torch.exp(2j * math.pi * w * t)[:, None]
            for h, w in enumerate(frequencies)
        ]
        return parts[:, 0] + sum(waves).real

    u = r.pgd(r.ce_sum, r.start, 1, 1.25 * EPS, net=lambda u: shifted(u, r.net.frequencies))
    z, z0 = shifted(u, r.net.frequencies), shifted(u, [0, 0])
    return (ce(z, r.y) + (prob(z) * prob(z0)).sum(1).abs() / prob(z).norm(dim=1) / prob(z0).norm(dim=1)).mean()


# Defense: the naive loss, and the settings under which it is written.
FORMULAS = {
    "plain": (lambda r: on(r, r.x), {}),
    "fgsm": (lambda r: on(r, r.pgd(r.ce_sum, r.x, 1, EPS)), {}),
    "pgd-at": (lambda r: on(r, r.pgd(r.ce_sum, r.start)), {}),
    "fast": (lambda r: on(r, r.pgd(r.ce_sum, r.start, 1, 1.25 * EPS)), {}),
    "n-fgsm": (lambda r: on(r, noisy_step(r, 2 * EPS)), {}),
    "speedrun": (speedrun, {"focus": 0.5, "noise": 1, "optimizer": "sgd"}),
    "trades": (trades, {}),
    "mart": (mart, {}),
    "llr": (llr, {}),
    "nuat": (nuat, {}),
    "ikl": (ikl, {"gamma": 0}),
    "cat": (cat, {}),
    "ensemble-at": (ensemble_at, {"parents": []}),
    "ibp": (ibp, {"progress": 0.3}),
    "fast-ibp": (fast_ibp, {"progress": 0.3}),
    "phase-shifted": (phase_shifted, {}),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_loss_and_gradient_follow_the_formula(name):
    formula, settings = FORMULAS[name]
    r = rig(name, **settings)
    if name == "ikl":
        r.defense.class_weights.copy_(torch.rand(CLASSES, CLASSES).double().softmax(1))
    gradient = r.step()
    naive = formula(r)
    assert r.updates.take_mean_loss() == pytest.approx(naive.item(), rel=1e-5)
    assert_close(gradient, r.gradient(naive), atol=1e-7, rtol=1e-5)


def test_muon_steps_along_the_gradients_singular_vectors_whatever_their_values():
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(4, 3, 3, 3))
    left, _, right = torch.linalg.svd(torch.randn(4, 27), full_matrices=False)
    weight.grad = (left * torch.tensor([10, 5, 2, 1]) @ right).view_as(weight)
    at_unit_norm = weight.detach() * 2 / weight.detach().norm()
    Muon([weight], lr=0.1).step()
    step = left.T @ (at_unit_norm - weight.detach()).flatten(1) @ right.T / 0.1
    assert_close(step, torch.diag(step.diag()), atol=0.05, rtol=0)
    assert_close(step.diag(), torch.ones(4), atol=0.35, rtol=0)


def test_every_defense_has_a_naive_version():
    assert set(DEFENSES) - set(FORMULAS) == {"awp", "free", "yopo", "adaptive-eps", "ddi", "soup"}  # each tested below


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
    naive = sum(r.gradient(on(r, r.pgd(r.ce_sum, r.start, steps, inner * EPS / 4))) for steps in range(4))
    r.net[1].register_forward_hook(lambda *_: calls.append("stem"))
    r.net[-1].register_forward_hook(lambda *_: calls.append("body"))
    assert_close(r.step(), naive)
    assert (calls.count("body"), calls.count("stem"), r.updates.done) == (4, 4 + 3 * inner, 1)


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
    r = rig("soup", weights=weights, epochs=1)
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


@pytest.mark.parametrize("architecture", ["small", "resnet18", "preact-resnet18", "wrn-10-1"])
def test_smooth_networks_call_no_relu(architecture):
    activation = recipes.recipe("smooth").activation
    with torch.profiler.profile() as profile:
        build(architecture, SHAPE, 2, activation)(torch.rand(2, *SHAPE))
    called = {event.key for event in profile.key_averages()}
    assert "aten::silu" in called
    assert not {"aten::relu", "aten::relu_"} & called
    left, right = input_gradient(lambda x: ACTIVATIONS[activation]()(x).sum(), torch.tensor([-1e-6, 1e-6]))
    assert abs(left - right) < 1e-5


def test_bounds_hold_through_batch_norm_and_are_exact_at_radius_0():
    torch.manual_seed(0)
    model, images, labels = (
        build("cnn7", SHAPE, 3).double(),
        torch.rand(4, *SHAPE).double(),
        torch.tensor([0, 1, 2, 0]),
    )
    model(images)
    for layer in model.eval():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.data.normal_()

    def margins(points):
        return model(points).gather(1, labels[:, None]) - model(points)

    assert_close(margin_bounds(model, LinfBall(images, 0.0), labels), margins(images))
    bounds = margin_bounds(model, LinfBall(images, 1e-3), labels)
    assert all(
        (margins((images + 1e-3 * torch.randn_like(images).sign()).clamp(0, 1)) >= bounds).all() for _ in range(10)
    )


def test_fast_ibp_starts_with_rows_of_l1_norm_2():
    assert rig("fast-ibp").net[4].weight.abs().sum(1).mean().item() == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("statistics", ["running", "batch"])
@pytest.mark.parametrize("architecture", ["small", "wrn-10-1"])
def test_the_attacks_twin_follows_the_weights_and_disturbs_nothing(architecture, statistics):
    recipe = recipes.recipe("pgd-at", "demo", {"attack_statistics": statistics})
    net, images = (
        Network(build(architecture, SHAPE, 3), recipe, torch.device("cpu")).double(),
        torch.rand(6, *SHAPE).double(),
    )
    net.frozen()
    net(images)
    for parameter in net.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    state, same = copy.deepcopy(net.state_dict()), copy.deepcopy(net.model).train(statistics == "batch")
    _, _, gradient = net.frozen().gradient(images, torch.square)
    assert_close(gradient, input_gradient(lambda u: same(u).square().sum(), images))
    assert_close(net.state_dict(), state)
    assert all(parameter.grad is None for parameter in net.parameters())


def test_recorded_statistics_make_other_passes_per_example():
    model, images = build("small", SHAPE, 3).double(), torch.rand(6, *SHAPE).double()
    with recording_statistics(model) as statistics:
        clean = model(images)
    with reusing_statistics(statistics):
        assert_close(model(images[:2]), clean[:2])
