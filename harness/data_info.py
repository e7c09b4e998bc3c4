"""What a record says of its data."""

import re
from pathlib import PurePath

from harness.identity import Sha256
from harness.resizing import Resizing
from harness.storage import Frozen

CIFAR10_CLASSES = "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"


class DataInfo(Frozen):
    source: str
    sha256: Sha256
    shape: tuple[int, int, int]
    preprocessing: str
    image_size: int | None = None
    resizing: Resizing | None = None  # where only an image size is given, the usual one
    class_names: list[str] | None = None  # by label

    @property
    def name(self) -> str:
        return PurePath(self.source).name

    @property
    def is_cifar10(self) -> bool:
        """By its name and shape, so a copy counts too."""
        return self.shape == (3, 32, 32) and bool(re.search(r"cifar-?10(?!0)", self.source.lower()))

    def class_name(self, label: int) -> str:
        worded = self.class_names and not all(map(str.isdecimal, self.class_names))
        names = self.class_names if worded else CIFAR10_CLASSES if self.is_cifar10 else None
        return names[label].partition(",")[0] if names and 0 <= label < len(names) else f"class {label}"
