"""Architectures, their bounds, their twins and Muon."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from harness.ball import LinfBall
from harness.bounds import margin_bounds
from tests.rig import SHAPE, input_gradient
from zoo import recipes
from zoo.architectures import ACTIVATIONS, build
from zoo.muon import Muon
from zoo.network import Network, recording_statistics, reusing_statistics


@pytest.mark.parametrize("architecture", ["slim", "small", "resnet18", "preact-resnet18", "wrn-10-1"])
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


@pytest.mark.parametrize("statistics", ["running", "batch"])
@pytest.mark.parametrize("architecture", ["small", "wrn-10-1"])
def test_the_attacks_twin_follows_the_weights_and_disturbs_nothing(architecture, statistics):
    recipe = recipes.recipe("pgd-at", "demo", {"attack_statistics": statistics})
    net, images = (
        Network(build(architecture, SHAPE, 3), recipe, torch.device("cpu"), SHAPE).double(),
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
