"""What a command measures: the model, the data and the threat models, with the defaults that the model implies."""

from dataclasses import replace
from typing import TYPE_CHECKING

from harness.errors import InputError
from harness.threat import Threat
from zoo.card import CARD_FILE, Card, trained_folder
from zoo.spec import ModelSpec

if TYPE_CHECKING:
    from harness.data import Data
    from zoo.models import Loaded


def card_of(spec: ModelSpec) -> Card | None:
    folder = trained_folder(spec.model)
    return Card.read(folder / CARD_FILE) if folder else None


def threats_of(card: Card | None, norm: str | None, eps: str | None) -> list[Threat]:
    """Several radii for one norm make a curve; a radius for each of several norms, a worst case."""
    own = card.recipe.threat if card else Threat.parse("Linf", "8/255")
    norms = (norm or own.norm).split(",")
    if eps is None and [Threat.parse(name, 0).norm for name in norms] != [own.norm]:
        raise InputError(f"--norm {norm} needs --eps: the default of {own.eps_text} is for {own.norm}")
    radii = (eps or own.eps_text).split(",")
    if len(radii) == 2 and radii[0].strip() == "0" and radii[1].isdigit():
        raise InputError(f"eps {eps} looks like a decimal comma; write {eps.replace(',', '.') if eps else ''}")
    if len(norms) not in (1, len(radii)):
        raise InputError(f"{len(norms)} norms need {len(norms)} radii in --eps")
    return [Threat.parse(*pair) for pair in zip(norms * len(radii), radii, strict=False)]


def one_threat(card: Card | None, norm: str | None, eps: str | None) -> Threat:
    first, *others = threats_of(card, norm, eps)
    if others:
        raise InputError("this command takes one norm and one eps")
    return first


def open_model(spec: ModelSpec, data: "Data") -> "Loaded":
    from harness.hardware import best_device
    from zoo.models import load_model

    loaded = load_model(spec, data.shape, data.classes)
    loaded.model.to(best_device())
    return loaded


def open_data(
    spec: ModelSpec, source: str | None, n: int | None, image_size: int | None, classes: int | None
) -> "Data":
    from harness.data import load_data
    from harness.data.sources import NAMES

    card = card_of(spec)
    if source is None and card and card.data.source not in NAMES and card.data.shape != (3, 32, 32):
        raise InputError(f"{spec.model} was trained on {card.data.source}; name its test data with --data")
    data = load_data(
        source or (card.data.source if card and card.data.source in NAMES else "cifar10"), "test", n, image_size
    )
    return replace(data, classes=classes or data.classes)
