"""Small networks of the kinds that the zoo lacks. `python -m benchmarks.train_networks` made their weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from harness.layers import Normalize

WEIGHTS = Path(__file__).parent / "weights"


def lenet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(256, 96), nn.ReLU(), nn.Linear(96, 10),
    )  # fmt: skip


def strided(channels: int = 1, side: int = 28, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    return nn.Sequential(
        Normalize([0.4], [0.3]),
        nn.Conv2d(channels, 16, 4, 2, 1), activation(), nn.Conv2d(16, 24, 4, 2, 1), activation(),
        nn.Flatten(), nn.Linear(24 * (side // 4) ** 2, 48), activation(), nn.Linear(48, 10),
    )  # fmt: skip


def pooled() -> nn.Module:
    return nn.Sequential(
        Normalize([0.47], [0.25]),
        nn.Conv2d(3, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.ReLU(),
        nn.Conv2d(16, 48, 3, 1, 1), nn.BatchNorm2d(48), nn.MaxPool2d(2), nn.ReLU(),
        nn.Flatten(), nn.Linear(768, 10),
    )  # fmt: skip


class Transformer(nn.Module):
    def __init__(self, channels: int = 1, side: int = 28, width: int = 48) -> None:
        super().__init__()
        self.patches = nn.Conv2d(channels, width, side // 4, side // 4)
        self.places = nn.Parameter(0.02 * torch.randn(16, width))
        block = partial(nn.TransformerEncoderLayer, width, 4, 2 * width, 0, "gelu", batch_first=True, norm_first=True)
        self.blocks, self.head = nn.Sequential(block(), block(), nn.LayerNorm(width)), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(4 * x - 2).flatten(2).mT + self.places).mean(1))


class Ensemble(nn.Module):
    """The logarithm of three members' mean probability."""

    def __init__(self, member: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(member() for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x).log_softmax(1) for member in self.members]).logsumexp(0)


@dataclass(frozen=True)
class Network:
    data: str
    build: Callable[[], nn.Module]
    method: str = "pgd"  # or "ibp"
    norm: str = "Linf"
    eps: float = 0.0
    attack_steps: int = 5
    updates: int = 1500


NETWORKS = {
    "digits_lenet": Network("digits", lenet, eps=0.3, attack_steps=10, updates=800),
    "mnist_lenet": Network("mnist", lenet, eps=0.3, attack_steps=10),
    "mnist_plain": Network("mnist", lenet, attack_steps=0),
    "mnist_fast": Network("mnist", lenet, eps=0.3, attack_steps=1, updates=3000),
    "mnist_l2": Network("mnist", strided, norm="L2", eps=2.0),
    "mnist_ibp": Network("mnist", strided, "ibp", eps=0.2, updates=3000),
    "mnist_transformer": Network("mnist", Transformer, eps=0.2, attack_steps=3, updates=1000),
    "fashion_lenet": Network("fashion", lenet, eps=0.1, updates=1000),
    "fashion_elu": Network("fashion", partial(strided, activation=nn.ELU), eps=0.2, updates=1000),
    "fashion_ensemble": Network("fashion", partial(Ensemble, strided), eps=0.1, attack_steps=3, updates=1000),
    "cifar_pooled": Network("cifar10", pooled, norm="L2", eps=0.5, attack_steps=2),
    "cifar_ibp": Network("cifar10", partial(strided, 3, 32), "ibp", eps=4 / 255, updates=3000),
    "cifar_transformer": Network("cifar10", partial(Transformer, 3, 32), eps=4 / 255, attack_steps=1),
    "cifar_ensemble": Network("cifar10", partial(Ensemble, pooled), eps=4 / 255, attack_steps=1, updates=800),
}


def imagenet_resnet() -> nn.Module:
    import timm

    net = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return nn.Sequential(Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD), net).eval()


def own(name: str) -> nn.Module:
    model = NETWORKS[name].build()
    model.load_state_dict(load_file(WEIGHTS / f"{name}.safetensors"))
    return model.eval()
