"""The description that is stored beside trained weights."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from harness.record import DataInfo, Sha256
from harness.storage import Document, Frozen
from zoo.recipe import Recipe
from zoo.seen import SeenImages

CARD_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
LOG_FILE = "log.csv"
PRETRAINED = Path(__file__).parent / "pretrained"
COLLAPSED = "catastrophic-overfitting"
DIVERGED = "diverged"


class ExtraData(Frozen):
    kind: Literal["none", "synthetic", "real"] = "none"
    images: int | None = None
    note: str = ""

    def __str__(self) -> str:
        return self.kind + (f", {self.images:,} images" if self.images else "")


class Card(Document):
    # Format 1 lacks `parents`, `seen` and the recipe's later fields, whose defaults are what it meant.
    format: Annotated[Literal[1, 2], AfterValidator(lambda _: 2)] = 2  # type: ignore[assignment]
    recipe: Recipe
    data: DataInfo
    classes: int
    # Hashes of the user's own defense and pool, whose names alone do not say whether they have changed.
    inputs: list[Sha256] = Field(default_factory=list)
    parents: dict[str, Sha256] = Field(default_factory=dict)  # the weights of the recipes that it builds on
    extra_data: ExtraData
    weights_sha256: Sha256
    selected_epoch: int
    alarms: list[str]
    # Training steps and the making of a pool. The checks after each epoch are left out.
    own_seconds: float
    parent_seconds: float
    environment: dict[str, str]
    seen: SeenImages | None = None  # the images of `data` that were trained on

    @property
    def train_seconds(self) -> float:
        return round(self.own_seconds + self.parent_seconds, 2)


def pretrained_names() -> list[str]:
    return sorted(path.parent.name for path in PRETRAINED.glob(f"*/{CARD_FILE}"))


def trained_folder(name: str) -> Path | None:
    """The folder that `train` wrote, or that holds a zoo entry."""
    folders = [Path(name).expanduser(), *([PRETRAINED / name] if name in pretrained_names() else [])]
    return next((folder for folder in folders if (folder / CARD_FILE).is_file()), None)
