"""Each defense's loss against a naive float64 version of its paper's formula."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.rig import CLASSES, EPS, SHAPE, SIZE, ce, input_gradient, kl, on, prob, project, rig
from zoo.defenses import DEFENSES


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


def noisy_step(r, noise, eps=EPS, sharpness=1):
    noisy = (r.x + noise * r.batch.draws.symmetric(*SHAPE).double()).clamp(0, 1)
    return (noisy + eps * input_gradient(lambda u: r.ce_sum(sharpness * r.net(u)), noisy).sign()).clamp(0, 1)


def speedrun(r):
    logits = r.net(noisy_step(r, 0.75 * EPS, 0.75 * EPS, 8))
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
    grown = (0.25**4 + 4 * 0.25**3 * 0.25) / (0.25**4 + 4 * 0.25**3 * 0.75)  # half-way along the smoothed ramp
    margins, first, layers = intervals(r, grown * EPS)
    penalty = 0
    for c, radius in layers:
        penalty = penalty + (0.5 - first / radius.mean()).relu() / 0.5
        active, inactive, v = c - radius > 0, c + radius < 0, (c - c.mean()) ** 2
        if active.any() and inactive.any():
            for ratio in c[active].sum() / -c[inactive].sum(), v[active].sum() / v[inactive].sum():
                penalty = penalty + (0.5 - min(ratio, 1 / ratio)).relu() / 0.5
    return ce(-margins, r.y).mean() + 0.5 * (1 - grown) * penalty / len(layers)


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
    "speedrun": (speedrun, {"focus": 0.5, "radii": (0.5, 1.5), "sharpness": 8, "progress": 0.125, "optimizer": "sgd"}),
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


def test_every_defense_has_a_naive_version():
    assert set(DEFENSES) - set(FORMULAS) == {"awp", "free", "yopo", "adaptive-eps", "ddi", "soup"}  # in test_defenses


def test_trades_can_start_from_half_an_fgsm_step():
    r = rig("trades", start="fgsm")
    clean, start = prob(r.net(r.x)).detach(), r.pgd(r.ce_sum, r.x, 1, EPS / 2)
    assert_close(r.defense.perturb(r.batch), r.pgd(lambda z: kl(clean, prob(z)).sum(), start))
