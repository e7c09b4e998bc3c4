"""What people call images, labels and splits, in keys and in the names of files and folders."""

import re
from collections.abc import Iterable
from typing import Literal

from harness.errors import InputError

Split = Literal["train", "test"]

IMAGE_KEYS = ("x", "image", "images", "img", "imgs", "data", "pixel_values", "inputs", "arr_0")
LABEL_KEYS = ("y", "label", "labels", "target", "targets", "fine_label", "fine_labels", "arr_1")
# In order of preference.
SPLIT_WORDS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "test": ("test", "testing", "t10k", "val", "valid", "validation", "eval", "evaluation", "dev", "holdout"),
}
FILLERS = {"batch", "data", "dataset", "images", "imgs", "partial", "set", "split"}


class Unlabelled(InputError):
    """A split without labels, which another split may stand in for."""


def words_of(name: str) -> list[str]:
    """Lower-case words, without those that say nothing: `TestSet`, `testset` and `test_images` are all `test`."""
    name = re.sub(r"^data_batch_\d$", "train", name)  # CIFAR-10's
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[^\W_]+", re.sub(r"(?<![a-z])(train|test|val)(set|data|\d+)", r"\1 \2", spaced))
    return [word for word in words if word not in FILLERS]


def split_named(name: str) -> Split | None:
    found = [split for split, words in SPLIT_WORDS.items() if set(words) & set(words_of(name))]
    return found[0] if len(found) == 1 else None


def by_preference(names: Iterable[str], split: Split) -> list[list[str]]:
    """The names that stand for a split, best first. Names in one list are equally good."""
    words = {name: words_of(name) for name in sorted(names) if split_named(name) == split}
    tiers = (
        [name for name in words if words[name] == [word]] or [name for name in words if word in words[name]]
        for word in SPLIT_WORDS[split]
    )
    return [tier for tier in tiers if tier]


def key_with(keys: Iterable[str], names: tuple[str, ...], word: str = "") -> str | None:
    """The key that is one of `names` joined with `word`, as `x_test`, `testX` and `test-x` are."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    wanted = {letters(joined) for name in names for joined in (name + word, word + name)}
    matches = [key for key in keys if letters(str(key)) in wanted]
    if len(matches) > 1:
        raise InputError(f"cannot tell which of {', '.join(matches)} to use; keep one")
    return matches[0] if matches else None


def find_key(keys: Iterable[str], names: tuple[str, ...]) -> str:
    """The key that holds images or labels: one of `names`, alone or joined with `test`."""
    keys = list(keys)
    if key := key_with(keys, names, "test") or key_with(keys, names):
        return key
    raise InputError(f"found the keys {', '.join(map(str, keys))}, but expected one of {', '.join(names)}")
