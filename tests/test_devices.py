"""Other devices, as far as they can be checked without one."""

import re
from contextlib import contextmanager, suppress
from functools import cache
from importlib.resources import files

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness import evaluate
from harness.fixed_shapes import FixedShapes, graphed
from harness.hardware import out_of_memory
from harness.run import Run
from tests.subjects import linear


def test_fixed_shapes_pad_and_fall_back():
    sizes = []

    def prepare(forward, sample):
        if len(sample) == 4:
            raise RuntimeError("cannot compile")
        return lambda images: sizes.append(len(images)) or forward(images)

    model, images, _ = linear()
    fixed = FixedShapes(model, prepare, [4, 8])
    for count in 1, 3, 6, 8, 20:
        assert_close(fixed(images[:count]), model(images[:count]))
    assert (set(sizes), fixed.sizes) == ({8}, [8])


@pytest.mark.parametrize("stale", ["logits", "gradient"])
def test_a_graph_that_replays_stale_values_is_dropped(stale):
    def prepare(forward, sample):
        def replay(images):
            values, slopes = (sample, images) if stale == "logits" else (images, sample + 0 * images)
            return forward(values).detach() + (forward(slopes) - forward(slopes).detach())

        return replay

    model, images, _ = linear()
    fixed = FixedShapes(model, prepare, [8])
    for batch in images.split(8):
        leaf = batch.clone().requires_grad_()
        assert_close(logits := fixed(leaf), model(batch))
        assert torch.autograd.grad(logits[:, 0].sum(), leaf)[0].any()


def test_graphs_are_captured_on_the_models_card(monkeypatch):
    current = ["cuda:0"]

    @contextmanager
    def on(device):
        current.append(str(device))
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", on)
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", lambda *_: current[-1])
    assert graphed(None, type("Sample", (), {"device": torch.device("cuda", 1)})) == "cuda:1"


@cache
def kernels():
    """torch's own table: the backends of each operator. One that lists none is made of others."""
    table = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    entries = {entry.split("(")[0]: entry for entry in table.split("\n- func: ")[1:]}

    def backends(entry):
        delegate = re.search(r"structured_delegate: (\S+)", entry)
        listed = " ".join(re.findall(r"^    ([\w, ]+):", entry, re.MULTILINE)).replace(",", " ").split()
        listed += ["CPU"] * ("ufunc_inner_loop" in entry)
        return {*listed, *(backends(entries[delegate[1]]) if delegate else ())}

    return {name: backends(entry) for name, entry in entries.items()}


class Enough(BaseException):
    """An attack repeats its steps, so its first operations show them all."""


class LackingOnMps(TorchDispatchMode):
    """Notes the operations that an Apple GPU could not run."""

    def __init__(self):
        super().__init__()
        self.found, self.left = set(), 10

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.left -= 1
        if self.left < 0:
            raise Enough
        output, name = func(*args, **(kwargs or {})), func.__name__.removesuffix(".default")
        backends = kernels().get(name, set())
        if "CPU" in backends and not any(each == "MPS" or each.startswith("Composite") for each in backends):
            self.found.add(name)
        dtypes = {each.dtype for each in tree_leaves(output) if isinstance(each, torch.Tensor)}
        if torch.float64 in dtypes or (name.startswith("scatter_reduce") and torch.int64 in dtypes):
            self.found.add(f"{name} in 64 bits")
        return output


def test_the_table_knows_what_mps_lacks():
    with LackingOnMps() as lacking:
        torch.ones(1).to_mkldnn()
        torch.ones(1, dtype=torch.float64)
    assert lacking.found == {"to_mkldnn", "ones in 64 bits"}


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.01), ("L2", 0.1), ("L1", 0.5)])
@pytest.mark.parametrize("protocol", ["adaptive", "autoattack", "pgd"])
def test_the_attacks_have_mps_kernels(protocol, norm, eps, monkeypatch):
    lacking, attack = LackingOnMps(), Run.attack

    def cut_short(run, name, whole, *arguments, **options):
        def beginning(engine, task):
            lacking.left = 3000
            with suppress(Enough), lacking:
                return whole(engine, task)
            return task.ball.center

        return attack(run, name, beginning, *arguments, **options)

    monkeypatch.setattr(Run, "attack", cut_short)
    evaluate(*linear(n=4), norm, eps, protocol)
    assert not lacking.found


@pytest.mark.parametrize(
    "words",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 12 bytes.",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 12 bytes.",
        "MPS backend out of memory (MPS allocated: 9.00 GB)",
    ],
)
def test_each_systems_lack_of_memory_is_recognized(words):
    assert out_of_memory(RuntimeError(words))
    assert not out_of_memory(ValueError(words))
