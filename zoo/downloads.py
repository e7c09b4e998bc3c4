"""From where weights are kept to a local file whose hash has been checked."""

import hashlib
import urllib.request
from contextlib import suppress
from pathlib import Path

from harness.errors import InputError, blamed_on
from harness.storage import cache_folder, file_sha256, replacing
from harness.torch_files import check_file, refuse_placeholder
from zoo.weights import MAX_WEIGHTS_BYTES

HUB_FILES = ("model.safetensors", "pytorch_model.bin")
TIMEOUT_SECONDS = 60


def is_remote(location: str) -> bool:
    return location.startswith(("http://", "https://", "hf:"))


def check_hash(path: Path, expected: str | None, name: str) -> None:
    if expected and (actual := file_sha256(path)) != expected.strip().lower():
        raise InputError(f"{name} has SHA-256 {actual}, but {expected} was expected")


def fetch(location: str, sha256: str | None = None) -> Path:
    """`location` is a path, an http(s) URL, or hf:OWNER/REPO[/FILE][@REVISION]."""
    if location.startswith("hf:"):
        path = _from_hub(location.removeprefix("hf:").lstrip("/"))
    else:
        path = _download(location, sha256) if is_remote(location) else Path(location).expanduser()
    check_file(path, MAX_WEIGHTS_BYTES)
    check_hash(path, sha256, location)
    return path


def _from_hub(location: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    name, _, revision = location.partition("@")
    parts = name.split("/")
    files = ["/".join(parts[2:])] if parts[2:] else HUB_FILES
    with blamed_on(f"cannot get {location} from Hugging Face"):
        for file in files:
            with suppress(EntryNotFoundError):
                return Path(hf_hub_download("/".join(parts[:2]), file, revision=revision or None))
    raise InputError(
        f"found no {' or '.join(files)} in {'/'.join(parts[:2])} on Hugging Face; name the file as hf:OWNER/REPO/FILE"
    )


def _download(url: str, sha256: str | None) -> Path:
    """With no hash to go by, what a URL serves may have changed, so it is fetched again."""
    path = cache_folder() / "weights" / hashlib.sha256((sha256 or url).encode()).hexdigest()
    if sha256 and path.exists():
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
