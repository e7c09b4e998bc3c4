"""The data sets that are known by name."""

from pathlib import Path

import numpy as np
from filelock import FileLock

from harness.data.arrays import Data, from_arrays
from harness.data.naming import Split
from harness.errors import InputError, blamed_on
from harness.storage import cache_folder

DIGITS_TEST_SIZE = 400
# Name: torchvision's class, the number of classes, and what its download leaves in the root folder.
TORCHVISION = {
    "cifar10": ("CIFAR10", 10, "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", 100, "cifar-100-python"),
    "svhn": ("SVHN", 10, "test_32x32.mat"),
    "mnist": ("MNIST", 10, "MNIST"),
    "fashion-mnist": ("FashionMNIST", 10, "FashionMNIST"),
}
NAMES = ("digits", *TORCHVISION)


def load_named(name: str, split: Split) -> Data:
    if name == "digits":
        return _digits(split)
    root = cache_folder() / "data"
    root.mkdir(parents=True, exist_ok=True)
    # Under torchrun the first process downloads, and the others then find the files.
    with FileLock(root / f".{name}.lock"):
        try:
            return _torchvision(name, root, split, download=True)
        except InputError:
            # torchvision checks MNIST's archives, but never what it has unpacked from them.
            archives = list((root / TORCHVISION[name][2]).glob("raw/*.gz"))
            if not archives:
                raise
            for archive in archives:
                archive.with_suffix("").unlink(missing_ok=True)
            return _torchvision(name, root, split, download=True)


def find_download(path: Path, split: Split) -> Data | None:
    """What torchvision downloaded into this folder, or as this folder."""
    roots = {name: path for name, (*_, left) in TORCHVISION.items() if (path / left).exists()}
    roots |= {name: path.resolve().parent for name, (*_, left) in TORCHVISION.items() if path.resolve().name == left}
    # Folders of pictures are often called MNIST too.
    roots = {
        name: root
        for name, root in roots.items()
        if "mnist" not in name or (root / TORCHVISION[name][2] / "raw").is_dir()
    }
    if len(roots) > 1:
        raise InputError(f"{path} holds several data sets ({', '.join(roots)}); give the folder of one")
    return next((_torchvision(name, root, split, download=False) for name, root in roots.items()), None)


def _digits(split: Split) -> Data:
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))  # a stream that NumPy keeps fixed
    rows = order[:DIGITS_TEST_SIZE] if split == "test" else order[DIGITS_TEST_SIZE:]
    return from_arrays(digits.images[rows].astype(np.float32) / 16, digits.target[rows], classes=10, split=split)


def _torchvision(name: str, root: Path, split: Split, download: bool) -> Data:
    from torchvision import datasets

    kind, classes, _ = TORCHVISION[name]
    which = {"split": split} if name == "svhn" else {"train": split == "train"}
    with blamed_on(f"cannot get {name} in {root}" + ("; to use a local copy, give its path" if download else "")):
        dataset = getattr(datasets, kind)(root, download=download, **which)
    labels = dataset.labels if name == "svhn" else dataset.targets
    names = tuple(map(str, range(classes)) if name in ("svhn", "mnist") else dataset.classes)
    return from_arrays(dataset.data, labels, classes=classes, names=names, split=split)
