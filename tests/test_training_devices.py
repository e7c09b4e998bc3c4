"""Training beyond one CPU process. The meta device stands in for a GPU."""

import re
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness.cluster import Cluster
from harness.data.arrays import from_arrays
from tests.rig import CPU
from tests.subjects import torchrun
from zoo import architectures, batches, recipes, training, updates
from zoo.batches import Batches
from zoo.defenses import DEFENSES
from zoo.network import Network
from zoo.trainer import Trainer

META = torch.device("meta")
READ = torch.ops.aten._local_scalar_dense.default
NATIVE_FUNCTIONS = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"


@cache
def operators():
    table = yaml.load(NATIVE_FUNCTIONS.read_text(encoding="utf-8"), yaml.CSafeLoader)
    return {entry["func"].partition("(")[0]: entry for entry in table}


def runs_on_mps(name):
    entry = operators()[name]
    if "structured_delegate" in entry and runs_on_mps(entry["structured_delegate"]):
        return True
    if "dispatch" not in entry:  # made of other operators, unless its kernels are listed elsewhere
        return "structured_delegate" not in entry
    keys = [key.strip() for keys in entry["dispatch"] for key in keys.split(",")]
    return "MPS" in keys or any(key.startswith("Composite") for key in keys)


class Watch(TorchDispatchMode):
    """Notes the operators that run on the device. A value that is read back from it is made up."""

    def __init__(self):
        super().__init__()
        self.called, self.types, self.from_host = set(), set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        reads = operator is READ and args[0].is_meta
        result = 1.0 if reads else operator(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            name = operator.name().removeprefix("aten::")
            self.called.add(name)
            self.types |= {tensor.dtype for tensor in tensors}
            self.from_host |= {name for tensor in tensors if tensor.is_cpu and tensor.ndim}
        return result


def test_the_table_tells_operators_that_mps_has_from_those_it_lacks():
    assert runs_on_mps("add.Tensor")
    assert not runs_on_mps("cudnn_convolution")


@pytest.mark.parametrize(
    "name", [*(name for name in DEFENSES if name != "soup"), "cutmix-wa", "pgd-at-l2", "pgd-at-l1"]
)
def test_a_step_needs_only_what_mps_and_a_cuda_graph_allow(name, monkeypatch):
    monkeypatch.setattr(training, "seed_globally", lambda *_: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setitem(batches.PIXELS_AT_ONCE, "meta", 1)
    recipe = recipes.recipe(name, "cpu", {"batch_size": 2, "crop": 1, "attack_steps": 1, "epochs": 1})
    data = from_arrays(torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8), torch.arange(4))
    parents = {parent: architectures.of_recipe(recipe, data.shape, 4) for parent in recipe.needs}
    monkeypatch.setattr("zoo.trainer.weights_of", lambda _: {})
    optimizers = updates._optimizers  # of which only CUDA's read their rate on the device
    monkeypatch.setattr(updates, "_optimizers", lambda *given: optimizers(*given[:2], torch.tensor(0.1)))
    with Watch():
        defense = training.build_defense(recipe, data, 4, parents, None, META, Cluster())
        trainer = Trainer(defense, Batches(recipe, data, 4, None, META, Cluster()), data)
    with Watch() as making:
        *_, batch = trainer.batches.epoch(0)
        trainer.step(batch)
    with Watch() as step:
        trainer.step(batch)
    assert "convolution_backward" in step.called
    assert "_local_scalar_dense" not in step.called
    assert not step.from_host
    assert torch.float64 not in making.types | step.types
    assert [name for name in sorted(making.called | step.called) if not runs_on_mps(name)] == []


def test_the_tenth_network_of_a_process_is_still_compiled():
    recipe, compiled = recipes.recipe("plain"), []

    def backend(graph, _):
        compiled.append(graph)
        return graph

    with training._ready_to_train(CPU):
        for classes in range(2, 12):
            net = Network(torch.nn.Linear(2, classes), recipe, CPU, (1, 1, 2))
            torch.compile(net.eager, dynamic=False, backend=backend)(torch.zeros(1, 2))
    assert len(compiled) == 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_that_ran_collectives_outlives_the_job(tmp_path):
    """One that frees a tensor while Python shuts down aborts the process, in some runs only."""
    (tmp_path / "script.py").write_text(
        "import atexit, pathlib, torch\n"
        "from harness.cluster import Cluster\n"
        "def threads():\n"
        "    return set(pathlib.Path('/proc/self/task').iterdir())\n"
        "atexit.register(lambda: print(f'<{len(used)} used, {len(used & threads())} left>'))\n"
        "cluster = Cluster.join()\n"
        "torch.optim.SGD([torch.ones(1, requires_grad=True)])\n"
        "idle = threads()\n"
        "cluster.total(torch.ones(1))\n"
        "used = threads() - idle\n"
    )
    assert re.findall(r"<[1-9]\d* used, (\d+) left>", torchrun(tmp_path / "script.py")) == ["0", "0"]
