"""The models, images and threat models on which the attacks are compared."""

import csv
import runpy
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import zoo
from benchmarks.datasets import SHARED, examples
from benchmarks.networks import NETWORKS, own
from zoo.card import CARD_FILE

REFERENCE = Path(__file__).parent / "reference.csv"
CHECKPOINTS = {
    "cifar_cnn_a_adv": "cifar_cnn_a_adv.model",
    "cifar_conv_small_sigmoid": "cifar_conv_small_sigmoid.pth",
    "deep_plain": "deep_plain.safetensors",
    "masked_rounding": "cifar_cnn_a_adv.model",
    "masked_softmax": "cifar_cnn_a_adv.model",
    "preact_fast": "preact_fast.safetensors",
    "resnet4b": "resnet4b.pth",
}
OUTSIDE_DATA = {"trades_mnist": "mnist", "wong_mnist": "mnist", "wong_fashion": "fashion"}


def outside() -> dict:
    return runpy.run_path(str(SHARED / "outside/models.py"))


def checkpoint(name: str) -> nn.Module:
    if name in NETWORKS:
        return own(name)
    if Path(name, CARD_FILE).exists():
        return zoo.load(name)
    if name not in CHECKPOINTS:
        return outside()["load"](name)
    model: nn.Module = runpy.run_path(str(SHARED / "checkpoints/architectures.py"))[name]()
    path = SHARED / "checkpoints" / CHECKPOINTS[name]
    state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu")
    model.load_state_dict(state.get("state_dict", state))
    return model.eval()


@dataclass(frozen=True)
class Case:
    model: str
    norm: str
    eps: str
    n: int

    @property
    def name(self) -> str:
        return f"{self.model}-{self.norm}-{self.eps.replace('/', 'of')}"

    @property
    def data(self) -> str:
        return NETWORKS[self.model].data if self.model in NETWORKS else OUTSIDE_DATA.get(self.model, "cifar10")

    def load(self, split: str = "test") -> tuple[nn.Module, Tensor, Tensor]:
        return checkpoint(self.model), *examples(self.data, split, self.n)

    def reference(self) -> dict[int, np.ndarray]:
        """By seed, the examples that pyautoattack left robust."""
        with REFERENCE.open() as rows:
            mine = [row for row in csv.DictReader(rows) if row["case"] == self.name]
        given = dict(enumerate(robust for case, robust in given_outcomes().items() if case.name == self.name))
        own = {int(row["seed"]): np.array(list(row["robust"])) == "R" for row in mine}
        return {seed: robust[: self.n] for seed, robust in (given | own).items()}


@cache
def given_outcomes() -> dict[Case, np.ndarray]:
    """The cases that come with ../shared, and the examples that pyautoattack left robust in its runs there."""

    def rows(name: str) -> list[dict[str, str]]:
        return list(csv.DictReader((SHARED / name).read_text().splitlines())) if SHARED.exists() else []

    def case(row: dict[str, str]) -> Case:
        return Case(row["model"], row["norm"], row["eps"], int(row["n"]))

    examples = rows("reference/examples.csv")
    return {
        case(row): np.array([example["outcome"] == "robust" for example in examples if example["case"] == row["case"]])
        for row in rows("reference/cases.csv")
    } | {case(row): np.array(list(row["robust_by_example"])) == "R" for row in rows("outside/cases.csv")}


def _cases(**threats: str) -> list[Case]:
    return [
        Case(model, norm, eps, int(n))
        for model, listed in threats.items()
        for norm, eps, n in map(str.split, listed.split(","))
    ]


# The protocol's constants were set on these models, with training images.
TUNING = _cases(
    digits_lenet="Linf 0.3 100, L2 2.0 100",
    mnist_lenet="Linf 0.3 100, L2 2.0 100",
    trades_mnist="Linf 0.3 100, L2 2.0 100, L1 10 100",
    wong_mnist="Linf 0.15 100, L2 1.0 300, L1 8 100",
    mnist_plain="Linf 0.1 100",
    fashion_lenet="Linf 0.1 100, L2 1.5 100",
    cifar_pooled="Linf 4/255 100, L2 0.5 100",
    cifar_cnn_a_adv="Linf 2/255 500, L1 6.0 200",
    preact_fast="Linf 8/255 500, L2 0.5 200",
    deep_plain="Linf 1/255 300",
    resnet20_at="Linf 8/255 200",
)
HELD_OUT = _cases(
    mnist_fast="Linf 0.3 100, L2 2.0 100",
    mnist_l2="Linf 0.2 100, L2 2.0 100, L1 12 100",
    mnist_ibp="Linf 0.23 100, L2 1.5 100",
    mnist_transformer="Linf 0.2 60, L2 1.5 60",
    wong_fashion="Linf 0.1 300, L2 1.0 100, L1 8 100",
    fashion_elu="Linf 0.2 100, L2 2.0 100",
    fashion_ensemble="Linf 0.1 60",
    cifar_ibp="Linf 8/255 150, L2 1.0 150",
    cifar_transformer="Linf 4/255 100, L2 1.0 100",
    cifar_ensemble="Linf 8/255 100",
    cifar_conv_small_sigmoid="Linf 2/255 500",
    resnet4b="Linf 2/255 500",
)
CASES = {case.name: case for case in TUNING + HELD_OUT}


def matching(patterns: list[str]) -> list[Case]:
    return [case for name, case in CASES.items() if not patterns or any(pattern in name for pattern in patterns)]
