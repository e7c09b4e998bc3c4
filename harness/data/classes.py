"""Numbering the data's classes as the model's outputs are numbered."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from harness.data.arrays import Data
from harness.errors import InputError, blamed_on

ADVICE = "list the data's names for the model's classes, in the order of its outputs, with --class-names"
NUMBERS = "numbers"
SYNSET = re.compile(r"n\d{8}")


def read_class_names(text: str) -> tuple[str, ...]:
    """Names between commas, or a file: a name per line, or JSON with a list, `class_to_idx` or `id2label`."""
    with blamed_on(f"cannot read the class names {text}"):
        if "," in text:
            names = text.strip("[]() ").split(",")
        elif (content := Path(text).expanduser().read_text(encoding="utf-8-sig").strip()).startswith(("[", "{")):
            names = names_in_order(json.loads(content))
        else:
            names = content.splitlines() if "\n" in content else content.split(",")
    return tuple(filter(None, (name.strip().strip("'\"") for name in names)))


def names_in_order(names: Sequence[object] | dict[str, object]) -> list[str]:
    """From a list, or from a mapping of names to numbers or of numbers to names."""
    if isinstance(names, dict):
        inverse = all(isinstance(value, int) for value in names.values())
        numbered = {int(str(b if inverse else a)): a if inverse else b for a, b in names.items()}
        if sorted(numbered) != list(range(len(names))):
            raise ValueError("the classes must be numbered from 0, without gaps")
        names = [numbered[number] for number in range(len(names))]
    return [", ".join(map(str, name)) if isinstance(name, list) else str(name) for name in names]


def numbers(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def numbered_as_stated(data: Data, stated: str, classes: int | None) -> Data:
    """`stated` is what --class-names was given. Data whose classes have no names calls them by their labels."""
    own = data.names or numbers(data.classes or int(data.labels.max()) + 1)
    if stated == NUMBERS:
        names = numbers(classes or max(int(name) if name.isdecimal() else 0 for name in own) + 1)
    else:
        names = read_class_names(stated)
    if classes not in (None, len(names)):
        raise InputError(f"--class-names lists {len(names)} classes, but the model has {classes}")
    places = _places(own, names)
    if None in places and not data.labels_by_name and all(map(str.isdecimal, names)):
        places = _places(numbers(len(own)), names)
    if None in places:
        raise InputError(f"--class-names must list each class of {data.source} once, as {own[places.index(None)]!r}")
    return _renumbered(data, places, names)


def numbered_like(data: Data, names: Sequence[str], classes: int | None) -> Data:
    """By the model's `names` where they are the data's. Else labels stay, unless there is reason to doubt them."""
    own, worded = data.names, not all(map(str.isdecimal, names))
    places = _places(own, names)
    if own and None not in places:
        return _renumbered(data, places, names)
    if not data.labels_by_name:
        if worded and len(names) == len(own) and any(place not in (None, label) for label, place in enumerate(places)):
            raise _mismatch(data, own[places.index(None)])
        return replace(data, classes=classes or data.classes)

    classes = classes or len(names)
    # Numbers are the labels, unless the model learnt them as names, which sort 0, 1, 10, 11, 2.
    if classes and (worded or len(own) < classes <= 10) and None not in (by_number := _places(own, numbers(classes))):
        return _renumbered(data, by_number, names or numbers(classes))
    if classes not in (0, len(own)):
        raise InputError(
            f"{data.source} has {len(own)} classes and the model {classes}, so their order says nothing; {ADVICE}"
        )
    agreeing = [place == label for label, place in enumerate(places) if place is not None]
    if worded and not (all(agreeing) and 2 * len(agreeing) > len(own)) and not all(map(SYNSET.fullmatch, own)):
        raise _mismatch(data, own[places.index(None)])
    return data


def _mismatch(data: Data, name: str) -> InputError:
    return InputError(f"the model names its classes, but none of them {name!r}, which {data.source} has; {ADVICE}")


def _plain(name: str) -> str:
    return str(int(name)) if name.isdecimal() else " ".join(re.split(r"[\s_-]+", name.casefold().strip()))


def _places(own: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Where each name is among `names`: as written, in another spelling, or among synonyms between commas."""
    written, spelled, synonyms = (defaultdict[str, set[int]](set) for _ in range(3))
    for place, name in enumerate(names):
        written[name].add(place)
        spelled[_plain(name)].add(place)
        for synonym in name.split(","):
            synonyms[_plain(synonym)].add(place)
    found = [written[name] or spelled[_plain(name)] or synonyms[_plain(name)] for name in own]
    return [min(places) if len(places) == 1 and found.count(places) == 1 else None for places in found]


def _renumbered(data: Data, places: Sequence[int | None], names: Sequence[str]) -> Data:
    if (highest := int(data.labels.max())) >= len(places):
        raise InputError(f"label {highest} is out of range: {data.source} names {len(places)} classes")
    return replace(data, labels=torch.tensor(places)[data.labels], names=tuple(names), classes=len(names))
