"""The models, images and threat models on which the attacks are compared."""

import csv
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from harness.data import load_data

SHARED = Path(__file__).resolve().parents[2] / "shared"
TEST_IMAGES = SHARED / "data/cifar10-test-1000.npz"
TRAIN_IMAGES = SHARED / "data/cifar10-jpeg-train.parquet"
CHECKPOINTS = {
    "cifar_cnn_a_adv": "cifar_cnn_a_adv.model",
    "cifar_conv_small_sigmoid": "cifar_conv_small_sigmoid.pth",
    "deep_plain": "deep_plain.safetensors",
    "masked_rounding": "cifar_cnn_a_adv.model",
    "masked_softmax": "cifar_cnn_a_adv.model",
    "preact_fast": "preact_fast.safetensors",
    "resnet4b": "resnet4b.pth",
}


def checkpoint(name: str) -> nn.Module:
    model: nn.Module = runpy.run_path(str(SHARED / "checkpoints/architectures.py"))[name]()
    path = SHARED / "checkpoints" / CHECKPOINTS[name]
    state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu")
    model.load_state_dict(state.get("state_dict", state))
    return model.eval()


def cifar(n: int, _: nn.Module | None = None) -> tuple[Tensor, Tensor]:
    with np.load(TEST_IMAGES) as arrays:
        images = torch.from_numpy(arrays["x"][:n]).permute(0, 3, 1, 2).contiguous()
        return images / 255, torch.from_numpy(arrays["y"][:n])


def digits(n: int, _: nn.Module) -> tuple[Tensor, Tensor]:
    data = load_data("digits", n=n)
    return data.pixels, data.labels


def imagenet_resnet() -> nn.Module:
    import timm
    from torchvision.transforms import Normalize

    net = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return nn.Sequential(Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD), net).eval()


def enlarged(n: int, model: nn.Module, size: int = 64) -> tuple[Tensor, Tensor]:
    """CIFAR-10 images enlarged for an ImageNet model, labelled by that model."""
    images = nn.functional.interpolate(cifar(n)[0], size, mode="bilinear")
    with torch.no_grad():
        return images, model(images).argmax(1)


@dataclass(frozen=True)
class Case:
    model: str
    norm: str
    eps: str
    n: int
    build: Callable[[], nn.Module] | None = None
    images: Callable[[int, nn.Module], tuple[Tensor, Tensor]] = cifar

    @property
    def name(self) -> str:
        return f"{self.model}-{self.norm}-{self.eps.replace('/', 'of')}"

    def load(self) -> tuple[nn.Module, Tensor, Tensor]:
        model = (self.build or partial(checkpoint, self.model))()
        return model, *self.images(self.n, model)


def reference_cases() -> list[Case]:
    with (SHARED / "reference/cases.csv").open() as rows:
        return [Case(r["model"], r["norm"], r["eps"], int(r["n"])) for r in csv.DictReader(rows)]


def reference_robust(case: Case) -> np.ndarray:
    """Which examples pyautoattack left robust, from the stored reference results."""
    with (SHARED / "reference/examples.csv").open() as rows:
        return np.array([r["outcome"] == "robust" for r in csv.DictReader(rows) if r["case"] == case.name])


def trained_preact_resnet() -> nn.Module:
    """A PreActResNet-18 after a short run of Fast AT, trained on first use."""
    from zoo import load, train

    folder = Path("runs/benchmark-preact-resnet18")
    if not (folder / "model.json").exists():
        settings = {"epochs": 1, "epoch_size": 20_000, "batch_size": 64, "lr": 0.05, "monitor": 32}
        train("fast", "gpu", load_data(TRAIN_IMAGES, "train"), folder, settings=settings)
    return load(folder)


# The search's constants were set on these models, with training images. All other models are held out.
TUNING_MODELS = {"cifar_cnn_a_adv", "preact_fast", "deep_plain"}
DEEP_CASE = Case("preact-resnet18", "Linf", "8/255", 16, trained_preact_resnet)
IMAGENET_CASE = Case("resnet18.a1_in1k", "Linf", "0.1/255", 48, imagenet_resnet, enlarged)
FURTHER_CASES = [
    Case("preact_fast", "Linf", "16/255", 500),
    Case("deep_plain", "Linf", "4/255", 300),
    Case("preact_fast", "L1", "12", 150),
    Case("resnet4b", "Linf", "8/255", 500),
    Case("resnet4b", "L2", "1.0", 300),
    Case("cifar_conv_small_sigmoid", "Linf", "8/255", 500),
    Case("cifar_conv_small_sigmoid", "L1", "8", 200),
    Case("deep_plain", "L2", "0.3", 150),
]
