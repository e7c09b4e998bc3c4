"""The pools of extra CIFAR-10 images that authors have published. Users fetch them; a recipe names the one it needs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.errors import InputError
from harness.storage import cache_folder


@dataclass(frozen=True)
class PublishedPool:
    file: str
    kind: Literal["real", "synthetic"]
    images: int
    origin: str
    where: str


PUBLISHED_POOLS = {
    "tiny-images-500k": PublishedPool(
        "ti_500K_pseudo_labeled.pickle",
        "real",
        500_000,
        "Carmon et al.'s model-labelled Tiny Images",
        "https://github.com/yaircarmon/semisup-adv",
    ),
    "ddpm-1m": PublishedPool(
        "cifar10_ddpm.npz",
        "synthetic",
        1_000_000,
        "DeepMind's samples of a DDPM that had seen CIFAR-10's training set",
        "https://storage.googleapis.com/dm-adversarial-robustness/cifar10_ddpm.npz",
    ),
    "edm-50m": PublishedPool(
        "50m.npz",
        "synthetic",
        50_000_000,
        "Wang et al.'s samples of an EDM that had seen CIFAR-10's training set",
        "https://github.com/wzekai99/DM-Improves-AT, in four parts which its merge-data.py joins",
    ),
}


def pool_path(pool: str) -> Path:
    """The file of a recipe's `pool`."""
    if not (published := PUBLISHED_POOLS.get(pool)):
        return Path(pool).expanduser()
    path = cache_folder() / "pools" / published.file
    if not path.is_file():
        raise InputError(
            f"the recipe needs {published.origin}, from {published.where}; "
            f"save that as {path}, or name a pool with --set pool=FILE"
        )
    return path
