"""Files that are whole or absent, and the versioned JSON documents kept in them."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Self
from uuid import uuid4

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict

from harness.errors import InputError, blamed_on


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `path` once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}.draft")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Document(Frozen):
    """A stored JSON file. `format` is its version."""

    format: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        with blamed_on(f"cannot read {path}"):
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))

    def write(self, path: Path) -> None:
        # A line per field keeps diffs small, though some fields list every example.
        fields = (self.model_dump_json(include={name})[1:-1] for name in type(self).model_fields)
        write_text(path, "{\n " + ",\n ".join(fields) + "\n}\n")
