"""What a command measures: the model, the data and the threat models, with the defaults that the model implies."""

import sys
from typing import TYPE_CHECKING

from harness.errors import InputError
from harness.threat import Threat
from zoo.card import CARD_FILE, Card, trained_folder
from zoo.spec import ModelSpec

if TYPE_CHECKING:
    from harness.data import Data
    from zoo.models import Loaded

SAME_RADIUS = 5e-7  # six decimals
NEAR_RADIUS = 0.025  # relative
USUAL_LEVELS = (1, 2, 4, 8, 16, 32)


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
    threats = [Threat.parse(*pair) for pair in zip(norms * len(radii), radii, strict=False)]
    return list(map(_as_meant, threats)) if eps else threats


def _as_meant(threat: Threat) -> Threat:
    """8/255 written out in decimals is 8/255. A coarser rounding is a radius of its own, as TRADES's 0.031 is."""
    levels = round(threat.eps * 255)
    gap = abs(threat.eps - levels / 255)
    if threat.norm != "Linf" or not levels or not gap:
        return threat
    if gap < SAME_RADIUS:
        print(f"note: eps {threat.eps_text} is read as {levels}/255", file=sys.stderr)
        return Threat.parse(threat.norm, levels / 255)
    if levels in USUAL_LEVELS and gap < NEAR_RADIUS * threat.eps and "/" not in threat.eps_text:
        print(f"note: eps {threat.eps_text} is not {levels}/255, and is not compared with it", file=sys.stderr)
    return threat


def one_threat(card: Card | None, norm: str | None, eps: str | None) -> Threat:
    first, *others = threats_of(card, norm, eps)
    if others:
        raise InputError("this command takes one norm and one eps")
    return first


def open_model(spec: ModelSpec, data: "Data") -> "Loaded":
    from harness.image_size import check_own_size
    from zoo.models import load_for

    if spec.mean and (card_of(spec) or spec.model.startswith("robustbench:")):
        raise InputError(
            f"{spec.model} takes [0, 1] images as it is; --mean and --std would add a second normalization"
        )
    loaded = load_for(spec, data)
    if loaded.enlarged and not data.from_pictures:
        check_own_size(loaded.model, loaded.enlarged, data)
    return loaded


def open_data(
    spec: ModelSpec, source: str | None, n: int | None, image_size: int | None, classes: int | None
) -> "Data":
    """The test examples, resized and numbered as the model expects."""
    from harness.data import NAMES, load_data
    from harness.data.classes import numbered_as_stated, numbered_like, numbers
    from harness.image_size import needs_own_size
    from zoo import libraries
    from zoo.models import load_for

    card, library = card_of(spec), libraries.describe(spec)
    if source is None and card and card.data.source not in NAMES and card.data.shape != (3, 32, 32):
        raise InputError(f"{spec.model} was trained on {card.data.source}; name its test data with --data")
    source = source or (card.data.source if card and card.data.source in NAMES else "cifar10")
    resizing = library.resizing if library and spec.resize is not False else None
    names = (card.data.class_names or numbers(card.classes)) if card else library.names if library else ()

    def read(keep_smaller: bool) -> "Data":
        data = load_data(source, "test", n, image_size, resizing, keep_smaller)
        if library and data.resizing and library.channels == 3:
            data = data.in_colour()
        if spec.class_names:
            return numbered_as_stated(data, spec.class_names, classes or (card.classes if card else None))
        return numbered_like(data, names, classes)

    data = read(keep_smaller=bool(library and not (library.size_known or spec.resize)))
    if not resizing or data.resizing or not data.from_pictures:
        return data
    # Small pictures, and weights that do not say at which size they were trained.
    loaded = load_for(spec, data)
    if loaded.enlarged and needs_own_size(loaded.model, loaded.enlarged, data):
        print("note: the pictures keep their size, at which the model does better; --resize enlarges", file=sys.stderr)
        return data
    return read(keep_smaller=False)
