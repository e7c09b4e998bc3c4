"""Logits computed from a window, against the whole network."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import fx, nn
from torchvision.models import ResNet
from torchvision.models.resnet import BasicBlock

from harness import fast_copy
from harness.attacks.square import square
from harness.attacks.task import each_target
from harness.data import as_data
from harness.evaluation import prepared, search_engine
from harness.patching import Patcher
from harness.threat import Threat
from harness.windows import Window
from zoo.architectures import build

SHAPE = 3, 21, 18


class Shifted(nn.Module):
    """Its mean differs by position, and it pools in the middle."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 6, (1, 5), (3, 1), groups=3), nn.Conv2d(6, 4, 2, padding=1)
        self.register_buffer("mean", torch.rand(6, 7, 14))

    def forward(self, images):
        hidden = self.first(images).tanh()
        return self.second(hidden - self.mean + hidden.mean((2, 3), keepdim=True)).flatten(1)


NETWORKS = {
    "slim": lambda: build("slim", SHAPE, 5, "silu"),
    "wide": lambda: build("wrn-10-1", SHAPE, 5),
    "torchvision": lambda: ResNet(BasicBlock, [1, 1, 1, 1], 5),
    "shifted": Shifted,
}


def spans(side):
    return st.lists(st.integers(0, side), min_size=2, max_size=2, unique=True).map(lambda ends: range(*sorted(ends)))


@pytest.mark.parametrize("name", NETWORKS)
def test_a_run_of_changes_gives_the_networks_logits(name):
    torch.manual_seed(0)
    net = fx.symbolic_trace(NETWORKS[name]().double().eval().requires_grad_(False))

    @given(st.lists(st.builds(Window, spans(SHAPE[1]), spans(SHAPE[2])), min_size=3, max_size=3))
    def check(windows):
        images = torch.rand(2, *SHAPE).double()
        patcher = Patcher(net, nullcontext, images)
        for window in windows:
            changed = images.clone()
            patch = window.of(changed).uniform_()
            torch.testing.assert_close(patcher.logits((window, patch)), net(changed).float())
            patcher.keep(torch.tensor([1]))
            images[1] = changed[1]

    check()


@pytest.fixture
def searched(monkeypatch):
    """The ledger and the engine of a long attack on a model."""
    monkeypatch.setattr(fast_copy, "PATCH_FLOPS", 0)
    torch.manual_seed(0)
    images = torch.rand(8, 3, 32, 32)

    def attack(model):
        data = as_data(images, model.eval()(images).argmax(1))
        with prepared(model, data, Threat.parse("Linf", 0.002), 0) as (run, net, cost):
            engine = search_engine(run, net, cost, 8000)
            run.attack("square", each_target(square(400)), engine)
            return run, engine

    return attack


def test_square_finds_the_same_with_a_patcher(searched, monkeypatch):
    monkeypatch.setattr(fast_copy, "fast_dtype", lambda _: torch.float32)
    model = build("slim", (3, 32, 32), 10, "silu")
    patched, engine = searched(model)
    monkeypatch.setattr(fast_copy, "PATCH_FLOPS", float("inf"))
    whole, plain = searched(model)
    assert (bool(engine.patcher), plain.patcher) == (True, None)
    gains = [float((run.clean_margins - run.margins).mean()) for run in (patched, whole)]
    assert gains[0] == pytest.approx(gains[1], rel=0.01)


def test_a_patcher_that_disagrees_is_not_used(searched, monkeypatch):
    monkeypatch.setattr(Patcher, "keep", lambda *_: None)
    monkeypatch.setattr(fast_copy, "fast_dtype", lambda _: torch.float32)
    assert searched(build("slim", (3, 32, 32), 10, "silu"))[1].patcher is None


def test_a_network_that_is_called_twice_is_copied_exactly(searched, monkeypatch):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = build("slim", (3, 32, 32), 10, "silu")
            self.net[2].running_var.fill_(0.98)  # so near 1 that folding it twice would pass for rounding

        def forward(self, images):
            return self.net(images) + self.net(images.flip(3))

    monkeypatch.setattr(fast_copy, "fast_dtype", lambda _: torch.float32)
    _, engine = searched(Twice())
    assert engine.original
    assert engine.noise < 2 * engine.exact.noise
