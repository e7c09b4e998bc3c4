"""Pictures in a folder per class."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from harness.data.arrays import check_size
from harness.data.listing import Listing
from harness.data.naming import SPLIT_WORDS, Unlabelled, by_preference, split_named, words_of
from harness.data.pictures import SUFFIXES

HIDDEN = (".", "__MACOSX", "__pycache__")  # the starts of names, as of .ipynb_checkpoints


def subfolders(root: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(root) if entry.is_dir() and not entry.name.startswith(HIDDEN))


def holds_pictures(folder: Path) -> bool:
    """Directly, and not in folders of its own."""
    return any(_is_picture(path) for path in folder.iterdir())


def split_folders(root: Path) -> dict[str, Path]:
    """Those named for a split. Classes such as `train` and `test_tube` are told from them by their company."""
    named = {folder.name: folder for folder in subfolders(root) if split_named(folder.name)}
    split_words = {word for words in SPLIT_WORDS.values() for word in words}
    rest = {name: [word for word in words_of(name) if word not in split_words] for name in named}
    return {
        name: folder
        for name, folder in named.items()
        if sum(other == rest[name] for other in rest.values()) > 1 or not (rest[name] or holds_pictures(folder))
    }


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def pictures_under(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(HIDDEN)]
        yield from filter(_is_picture, (Path(parent, name) for name in files))


def _training_classes(root: Path) -> set[str]:
    """The classes of the training split beside a test split, which may lack some of them."""
    place = root.absolute()
    if split_named(place.name) != "test":
        return set()
    splits = split_folders(place.parent)
    beside = [splits[name] for tier in by_preference(splits, "train")[:1] for name in tier]
    return {folder.name for split in beside for folder in subfolders(split)} if place.name in splits else set()


def list_class_folders(root: Path) -> Listing:
    """Classes are numbered by sorted name, as ImageFolder does. Their images take turns, so any head is balanced."""
    folders = subfolders(root)
    if {folder.name for folder in folders} == set(map(str, range(len(folders)))):
        folders.sort(key=lambda folder: int(folder.name))
    files = sorted(
        (turn, place, path)
        for place, folder in enumerate(folders)
        for turn, path in enumerate(sorted(pictures_under(folder)))
    )
    if len(folders) < 2 or not files:
        raise Unlabelled(
            f"{root} holds no data set with labels: "
            "expected a folder per class, parquet, NumPy or IDX files, or a torchvision download"
        )
    check_size(len(files), 1, 1)
    own, trained = {folder.name for folder in folders}, _training_classes(root)
    names = sorted(own | trained if own & trained else own)
    labels = torch.tensor([names.index(folder.name) for folder in folders])[[place for _, place, _ in files]]
    return Listing.of_pictures(
        labels,
        lambda rows: ((str(files[row][2]), files[row][2]) for row in rows),
        names,
        labels_by_name=True,
        in_turn=True,
    )
