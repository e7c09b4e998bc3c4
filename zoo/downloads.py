"""From where weights are kept to a local file whose hash has been checked."""

import hashlib
import json
import re
import urllib.request
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from safetensors.torch import save_file

from harness.errors import InputError, blamed_on
from harness.storage import cache_folder, file_sha256, replacing
from harness.torch_files import check_file, refuse_placeholder
from zoo.weights import MAX_WEIGHTS_BYTES, read_checkpoint

INDEX = ".index.json"
WEIGHTS_FILES = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
TIMEOUT_SECONDS = 60


def is_remote(location: str) -> bool:
    return location.startswith(("http://", "https://", "hf:"))


def check_hash(path: Path, expected: str | None, name: str) -> None:
    if expected and (actual := file_sha256(path)) != expected.strip().lower():
        raise InputError(f"{name} has SHA-256 {actual}, but {expected} was expected")


def fetch(location: str, sha256: str | None = None) -> Path:
    """`location` is a file, a `save_pretrained` folder, an http(s) URL, or hf:OWNER/REPO[/FILE][@REVISION]."""
    if location.startswith(("http://", "https://")):
        path = _download(location, sha256)
    else:
        path = _whole(location)
        check_hash(path, sha256, location)
    check_file(path, MAX_WEIGHTS_BYTES)
    return path


def split_location(location: str) -> tuple[str, str]:
    """The local folder or Hub repository, and the file in it, if one is named."""
    if location.startswith("hf:"):
        name, at, revision = location.removeprefix("hf:").lstrip("/").partition("@")
        parts = name.split("/")
        return f"hf:{'/'.join(parts[:2])}{at}{revision}", "/".join(parts[2:])
    path = Path(location).expanduser()
    return (str(path), "") if path.is_dir() else (str(path.parent), path.name)


def find_file(place: str, names: Sequence[str]) -> Path | None:
    """The first of these files that a local folder or a Hub repository has."""
    if not place.startswith("hf:"):
        return next(filter(Path.is_file, (Path(place, name) for name in names)), None)
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repository, _, revision = place.removeprefix("hf:").partition("@")
    unreachable = False
    for name in names:
        with blamed_on(f"cannot get {repository} from Hugging Face"):
            try:
                get = partial(hf_hub_download, repository, name, revision=revision or None)
                path = Path(get())
                return Path(get(force_download=True)) if _damaged_in_cache(path) else path
            except EntryNotFoundError as error:
                unreachable |= isinstance(error, LocalEntryNotFoundError)
    if unreachable:
        raise InputError(f"cannot reach Hugging Face, and its cache holds no {names[0]} of {repository}")
    return None


def _damaged_in_cache(path: Path) -> bool:
    """Hugging Face's cache links a large file to a blob that is named by its SHA-256."""
    name = path.readlink().name if path.is_symlink() else ""
    return bool(re.fullmatch(r"[0-9a-f]{64}", name)) and file_sha256(path) != name


def _whole(location: str) -> Path:
    place, name = split_location(location)

    def get(*names: str) -> Path:
        if path := find_file(place, names):
            return path
        if len(names) == 1:
            raise InputError(
                f"no such file: {names[0]} in {place}" if "hf:" in place else f"no such file: {Path(place, *names)}"
            )
        raise InputError(f"found no {names[0]} or {names[2]} in {place}; name the file of weights, as {place}/FILE")

    path = get(name) if name else get(*WEIGHTS_FILES)
    check_file(path, MAX_WEIGHTS_BYTES)
    return (
        _merged(path, lambda shard: get((Path(name).parent / shard).as_posix())) if path.name.endswith(INDEX) else path
    )


def _merged(index: Path, get: Callable[[str], Path]) -> Path:
    """Shards as one file, so that one hash pins them and an entry can hold them."""
    with blamed_on(f"cannot read the shards that {index} lists"):
        shards = [get(name) for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        state = {
            name: tensor.clone().contiguous() for shard in shards for name, tensor in read_checkpoint(shard).items()
        }
    name = hashlib.sha256(str(index.absolute()).encode()).hexdigest()
    with replacing(path := cache_folder() / "weights" / f"{name}.safetensors") as draft:
        save_file(state, draft)
    return path


def _download(url: str, sha256: str | None) -> Path:
    """With no hash to go by, what a URL serves may have changed, so it is fetched again."""
    path = cache_folder() / "weights" / hashlib.sha256((sha256 or url).encode()).hexdigest()
    if sha256 and path.exists() and file_sha256(path) == sha256.strip().lower():
        return path
    with blamed_on(f"cannot download {url}"), replacing(path) as draft:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, draft.open("wb") as file:
            announced = int(response.headers.get("Content-Length", 0))
            while max(announced, file.tell()) <= MAX_WEIGHTS_BYTES and (chunk := response.read(2**20)):
                if not file.tell():
                    refuse_placeholder(chunk, url)
                file.write(chunk)
            if max(announced, file.tell()) > MAX_WEIGHTS_BYTES:
                raise InputError(f"{url} is past the limit of {MAX_WEIGHTS_BYTES // 2**30} GiB")
            if file.tell() < announced:
                raise InputError(f"the download of {url} stopped after {file.tell():,} of {announced:,} bytes")
        check_hash(draft, sha256, url)
    return path
