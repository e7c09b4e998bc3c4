import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import brentq
from torch import nn

from harness.attacks.apgd import checkpoints
from harness.attacks.square import side
from harness.ball import BALLS, L1Ball
from harness.draws import Draws
from harness.frozen_layers import FrozenNorm, ThinConv
from harness.statistics import interval, paired_p
from harness.threat import Threat
from tests.subjects import largest_rise

norms, seeds = st.sampled_from(list(BALLS)), st.integers(0, 2**20)


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@given(norms, seeds, st.floats(1e-4, 0.9))
def test_every_move_ends_in_ball_and_box(norm, seed, eps):
    center, far = (noise(seed, 4, 2, 5, 3) * 0.4 + 0.5).clamp(0, 1), noise(seed + 1, 4, 2, 5, 3)
    ball, order = BALLS[norm](center, eps), {"Linf": np.inf, "L2": 2, "L1": 1}[norm]
    for points in (ball.project(far), ball.sample(Draws(torch.arange(4).int())), ball.tight_step(center, far, 2)):
        points = ball.pull_inside(points)
        assert ball.contains(points).all()
        assert ((points.double() - center).flatten(1).norm(order, 1) <= eps * (1 + 2e-6) + 1e-7).all()


@pytest.mark.parametrize("norm", BALLS)
@pytest.mark.parametrize("value", [float("nan"), 0.62, -0.01])
def test_points_outside_are_told(norm, value):
    ball = BALLS[norm](torch.full((1, 1, 2, 2), 0.5 if value > 0 else 0.0), 0.1)
    points = ball.center.clone()
    points[0, 0, 0, 0] = value
    assert not ball.contains(points).any()


@given(seeds)
def test_l1_projection_is_the_nearest_point(seed):
    center, delta = noise(seed, 1, 1, 6, 6).sigmoid(), noise(seed + 1, 1, 1, 6, 6)
    rooms = torch.where(delta > 0, 1 - center, center)
    level = brentq(lambda t: float(torch.minimum((delta.abs() - t).relu(), rooms).sum()) - 2, 0, 10)
    expected = center + delta.sign() * torch.minimum((delta.abs() - level).relu(), rooms)
    torch.testing.assert_close(L1Ball(center, 2.0).project(center + delta), expected, atol=1e-4, rtol=0)


@given(norms, seeds)
def test_move_to_plane_is_the_shortest(norm, seed):
    center, normal = noise(seed, 1, 1, 8, 8).sigmoid(), noise(seed + 1, 1, 1, 8, 8)
    ball = BALLS[norm](center, 1.0)
    move = ball.move_to_plane(center, normal, torch.full((1, 1, 1, 1), 5.0))
    assert float((move * normal).sum()) == pytest.approx(5, rel=1e-3)
    best = largest_rise(
        normal.flatten().double().numpy(), center.flatten().double().numpy(), norm, float(ball.size(move))
    )
    assert best == pytest.approx(5, rel=1e-3)


def test_draws_have_their_distributions_and_are_independent():
    draws = Draws(torch.arange(200).int())
    assert stats.kstest(draws.uniform(100).flatten(), "uniform").pvalue > 0.01
    assert stats.kstest(draws.normal(100).flatten(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(draws.uniform(100).flatten(), draws.fork(1).uniform(100).flatten())[0, 1]) < 0.03
    assert torch.equal(draws[7:9].uniform(5), draws.uniform(5)[7:9])


def test_schedules_are_autoattacks():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]
    assert [side(query, 32, 32) for query in (10, 11, 51, 201, 501, 1001, 2001, 4001)] == [29, 20, 14, 10, 7, 5, 4, 3]


@given(st.integers(1, 7), st.integers(2, 4), st.integers(0, 3), st.integers(7, 12), st.sampled_from([3, 8]))
def test_thin_convolution_has_torchs_gradient(size, stride, padding, extent, channels):
    layer = nn.Conv2d(channels, 5, size, stride, padding).requires_grad_(False)
    images = noise(0, 2, channels, extent, extent + 1).requires_grad_()
    ours, torchs = (torch.autograd.grad(f(images).square().sum(), images)[0] for f in (ThinConv(layer), layer))
    torch.testing.assert_close(ours, torchs, atol=1e-4, rtol=1e-4)


def test_frozen_norm_has_torchs_gradient():
    layer, images = nn.BatchNorm2d(3).eval().requires_grad_(False), noise(0, 2, 3, 4, 4).requires_grad_()
    layer.weight.copy_(torch.tensor([2, -1, 0.5]))
    layer.running_var.copy_(torch.tensor([4, 0.1, 1]))
    torch.testing.assert_close(
        *(torch.autograd.grad(f(images).square().sum(), images)[0] for f in (FrozenNorm(layer), layer))
    )


@pytest.mark.parametrize(("k", "n"), [(0, 10), (3, 10), (10, 10), (431, 1000)])
def test_statistics_agree_with_scipy(k, n):
    assert interval(k, n) == pytest.approx(tuple(stats.binomtest(k, n).proportion_ci()))
    assert paired_p(k, n - k) == pytest.approx(stats.binomtest(k, n, alternative="greater").pvalue)


@pytest.mark.parametrize(
    ("eps", "text"), [(8 / 255, "8/255"), (" 8 / 255", "8/255"), (0.031, "0.031"), ("0.5/255", "0.5/255")]
)
def test_eps_is_kept_exactly(eps, text):
    assert Threat.parse("linf", eps).eps_text == text
    assert Threat.parse("Linf", text) == Threat.parse("Linf", eps)
