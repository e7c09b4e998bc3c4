"""What a record says of its data."""

import re
from pathlib import PurePath

from harness.identity import Sha256
from harness.storage import Frozen

CIFAR10_CLASSES = "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"


class DataInfo(Frozen):
    source: str
    sha256: Sha256
    shape: tuple[int, int, int]
    preprocessing: str
    image_size: int | None = None

    @property
    def name(self) -> str:
        return PurePath(self.source).name

    @property
    def is_cifar10(self) -> bool:
        """By its name and shape, so a copy counts too."""
        return self.shape == (3, 32, 32) and bool(re.search(r"cifar-?10(?!0)", self.source.lower()))

    def class_name(self, label: int) -> str:
        return CIFAR10_CLASSES[label] if self.is_cifar10 and label < len(CIFAR10_CLASSES) else f"class {label}"
