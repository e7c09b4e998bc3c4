"""Whether a trained model is about to be measured on images that it has learnt."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.data import Data, load_data
from harness.errors import InputError
from harness.storage import file_sha256
from zoo.card import CARD_FILE, Card

DUPLICATES = 0.01  # public data sets hold a few


@dataclass(frozen=True)
class TrainingImages:
    card: Card

    def __call__(self, data: Data) -> bool:
        trained = self.card.data
        if data.sha256 == trained.sha256:
            return True
        if self.card.seen:
            return self.card.seen.overlap(data.digests) > DUPLICATES
        # The card has only the hash of all the images, so `data` is known as a part of them by its file.
        source = Path(data.source).expanduser()
        may_be_part = data.split is None and data.shape == trained.shape and source.name == trained.name
        return may_be_part and source.exists() and load_data(source, "train").sha256 == trained.sha256


def card_beside(weights: Path | None) -> Card | None:
    """That of a trained folder, when only its weights were named."""
    if weights and (file := weights.with_name(CARD_FILE)).is_file():
        with suppress(InputError):  # other tools use the name too
            if (card := Card.read(file)).weights_sha256 == file_sha256(weights):
                return card
    return None
