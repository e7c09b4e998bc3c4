"""Each view against the gradient that it should recover."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from benchmarks.cases import checkpoint
from benchmarks.datasets import examples
from benchmarks.masks import DEFENSES, MASKS, Diffusion, Masked, int8
from harness.rows import cosines
from harness.views.bypassing import bypassed, secant
from harness.views.dequantizing import dequantized
from harness.views.members import Inside
from harness.views.reconnecting import attached, straight_through
from harness.views.softening import softened


@pytest.fixture(scope="module")
def images():
    return examples("digits", n=16)[0] * 0.8 + 0.1


@pytest.fixture(scope="module")
def net():
    return checkpoint("mnist_l2").requires_grad_(False)


def gradient(forward, images):
    leaf = images.clone().requires_grad_()
    logits = forward(leaf)
    return torch.autograd.grad((logits[:, 3] - logits[:, 5]).sum(), leaf)[0]


@pytest.mark.parametrize(
    ("view", "before"),
    [
        (straight_through, lambda x: (x * 255).round() / 255),
        (straight_through, lambda x: (x * 255).floor_() / 255),
        (attached, torch.Tensor.detach),
        (attached, lambda x: x.data),
        (attached, torch.no_grad()(torch.clone)),
        (bypassed, MASKS["numpy"]["before"]),
        (bypassed, lambda x: F.conv2d(x, torch.ones(1, 1, 1, 1)).detach()),
        (bypassed, Diffusion()),
        (lambda forward: secant(forward, 1 / 32), DEFENSES["thermometer"].keywords["before"]),
    ],
)
def test_a_cut_gradient_is_recovered(net, images, view, before):
    torch.manual_seed(0)
    expected = gradient(net, before(images).detach())
    torch.manual_seed(0)
    assert cosines(gradient(view(Masked(net, before)), images), expected).median() > 0.999


def test_an_int8_model_has_its_float_originals_gradient(net, images):
    assert cosines(gradient(dequantized(int8(net, images)), images), gradient(net, images)).median() > 0.95


@pytest.mark.parametrize("name", ["vote", "most-confident", "smoothing"])
def test_the_members_of_a_hard_decision_are_found_and_decide_as_it_does(net, images, name):
    defense = DEFENSES[name](net)
    logits = Inside.of(defense, images).logits(defense)
    blends = images.lerp(images.roll(1, 0), 0.5)
    decisions = [(torch.manual_seed(0), forward(blends).argmax(1))[1] for forward in (defense, logits)]
    assert torch.equal(*decisions)
    assert cosines(gradient(logits, images), gradient(net, images)).median() > 0.8


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.Hardtanh(0, 1), lambda x: x.clamp(min=0)],
)
def test_softening_keeps_the_values_and_cools_to_the_true_slope(activation):
    inputs = torch.tensor([[-3.0, -0.1, 0.2, 0.7, 2.0, 7.0]])

    def value_and_slope(forward):
        leaf = inputs.clone().requires_grad_()
        outputs = forward(leaf * 1)
        return outputs, torch.autograd.grad(outputs.sum(), leaf)[0]

    true, warm, cold = map(value_and_slope, (activation, softened(activation, 0.5), softened(activation, 1e-4)))
    assert_close(cold, true)
    assert_close(warm[0], true[0])
    assert warm[1][0, 1] > true[1][0, 1] + 0.1
