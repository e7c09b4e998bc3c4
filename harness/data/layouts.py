"""Finding a split in a file or a folder, however it is laid out."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from harness.data.files import read_arrays, read_file, read_keys
from harness.data.folders import holds_pictures, list_class_folders, pictures_under, split_folders, subfolders
from harness.data.listing import Listing
from harness.data.named import find_download
from harness.data.naming import Split, Unlabelled, by_preference, split_named, words_of
from harness.data.parquet import list_parquet
from harness.errors import InputError
from harness.torch_files import check_file

ARRAY_SUFFIXES = (".npz", ".pt", ".pth", ".safetensors", ".pkl")
# As in test-00001-of-00004-9f3a, part-00000-UUID-c000.snappy and 0000.
SHARD_NUMBER = re.compile(r"^part[-_.].*|(^|[-_.])\d+(-of-\d+)?([-_.][0-9a-f]{4,})*(\.(snappy|gz|zstd))?$")


def list_path(path: Path, split: Split) -> Listing:
    listing = _folder(path, split) if path.is_dir() else _files([path], split)
    name = path.absolute().name
    # A folder's name may say "train" in passing, as `train_run_3` does.
    in_passing = path.is_dir() and not split_named("".join(words_of(name)[-1:]))
    return listing if in_passing else _called(listing, split_named(name))


def _called(listing: Listing, split: Split | None) -> Listing:
    return replace(listing, data=replace(listing.data, split=listing.data.split or split))


def _files(paths: list[Path], split: Split) -> Listing:
    return list_parquet(paths) if check_file(paths[0]).startswith(b"PAR1") else Listing(read_file(paths[0], split))


def _folder(path: Path, split: Split) -> Listing:
    if download := find_download(path, split):
        return Listing(download)
    if splits := split_folders(path):
        return _choose(path, splits, split, lambda name: _folder(splits[name], split))
    folders, files = subfolders(path), _data_files(path)
    if any(map(split_named, files)):
        return _choose(path, files, split, lambda name: _files(files[name], split))
    if sum(any(pictures_under(folder)) for folder in folders) < 2:
        if files:
            return _files(files[_only(path, files)], split)
        if arrays := {file.stem: read_arrays(file) for file in path.glob("[!.]*.npy")}:
            return Listing(read_keys(arrays, split, path))
        # The configurations of a Hugging Face data set, or the one folder that an archive unpacked to.
        inner = [each.name for each in folders if any(each.glob("*.parquet")) or any(each.glob("*/*.parquet"))]
        if inner or (len(folders) == 1 and not holds_pictures(folders[0])):
            return _folder(path / _only(path, inner) if inner else folders[0], split)
    return list_class_folders(path)


def _data_files(folder: Path) -> dict[str, list[Path]]:
    """By the name that the shards of one set share."""
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("[!._]*")):
        if path.suffix == ".parquet":
            found.setdefault(SHARD_NUMBER.sub("", path.stem), []).append(path)
        elif "images" in path.name and "idx3" in path.name:
            found.setdefault(path.name.partition("images")[0].rstrip("-_"), [path])
        elif path.suffix in ARRAY_SUFFIXES or path.name == "test_batch":
            found[path.name if path.stem in found else path.stem] = [path]
    return found


def _only(path: Path, names: Collection[str]) -> str:
    if len(names) > 1:
        raise InputError(f"{path} holds several data sets ({', '.join(names)}); give the file or folder of one")
    return next(iter(names))


def _choose(path: Path, names: Collection[str], split: Split, open_split: Callable[[str], Listing]) -> Listing:
    """The best split that has labels."""
    problem = Unlabelled(f"{path} has no {split} split, only {', '.join(names)}")
    for tier in by_preference(names, split):
        try:
            return _called(open_split(_only(path, tier)), split)
        except Unlabelled as error:
            problem = error
    raise problem
