"""Files that are whole or absent, and the versioned JSON documents kept in them."""

import errno
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Self
from uuid import uuid4

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict

from harness.errors import InputError, blamed_on

NO_ROOM = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is spent",
    errno.EFBIG: "it is larger than a file may be here (see ulimit -f)",
}
TORCH_NO_ROOM = r"PytorchStreamWriter failed writing|unexpected pos \d+ vs|basic_ios::clear"


@contextmanager
def writing(what: object) -> Iterator[None]:
    """Report a lack of room as what it is, naming the file."""
    try:
        yield
    except Exception as error:
        # safetensors passes on only the system's words, and torch.save not even those.
        causes = [cause for number, cause in NO_ROOM.items() if _tells_of(error, number)]
        causes += ["the disk is full, or files may not be so large"] * bool(re.search(TORCH_NO_ROOM, str(error)))
        if not causes or isinstance(error, InputError):
            raise
        raise InputError(f"cannot write {what}: {causes[0]}. Make room, and run the same command again") from error


def _tells_of(error: Exception, number: int) -> bool:
    return getattr(error, "errno", None) == number or os.strerror(number) in str(error)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `path` once the block has ended well."""
    draft = path.with_name(f".{uuid4().hex}.draft")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def drop_drafts(folder: Path) -> None:
    """Those that a killed process left, in a folder that this one has claimed."""
    for draft in folder.glob(f".{'[0-9a-f]' * 32}.draft"):
        draft.unlink()


@contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    """Create an output folder and hold it against other processes. A kill lets go of it."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and the output must be a folder")
    with blamed_on(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"another epsboard process is writing to {folder}") from None
    with lock:
        yield


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("EPSBOARD_CACHE") or Path.home() / ".cache" / "epsboard")


class Frozen(BaseModel):
    # pydantic 2.9 would warn of every field that begins with "model_".
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


class Document(Frozen):
    """A stored JSON file. `format` is its version."""

    format: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        with blamed_on(f"cannot read {path}"):
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))

    def as_json(self) -> str:
        # A line per field keeps diffs small, though some fields list every example.
        fields = (self.model_dump_json(include={name})[1:-1] for name in type(self).model_fields)
        return "{\n " + ",\n ".join(fields) + "\n}\n"

    def write(self, path: Path) -> None:
        write_text(path, self.as_json())
