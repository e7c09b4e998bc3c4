"""Reading safetensors and torch files, without running any code in them."""

import argparse
import pickle
import re
import types
import zipfile
from collections import defaultdict
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from harness.errors import InputError, blamed_on, summary

MAX_FILE_BYTES = 2**40


def _plain_data() -> list[Any]:
    """Types that training scripts save beside their weights, and that only hold data."""
    scalar, rebuild = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    renamed = [
        (function, f"numpy.{package}.multiarray.{name}")
        for function, name in ((scalar, "scalar"), (rebuild, "_reconstruct"))
        for package in ("core", "_core")  # as NumPy 1 and NumPy 2 spell it
    ]
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]
    return [
        *renamed,
        *dtypes,
        np.dtype,
        np.ndarray,
        argparse.Namespace,
        types.SimpleNamespace,
        PosixPath,
        defaultdict,
        dict,
        list,
        int,
        float,
    ]


def check_file(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Refuse what is plainly not a usable file, and return its first bytes."""
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(256)
    if head.startswith(b"PK") and zipfile.is_zipfile(path):
        with blamed_on(f"cannot read {path}"), zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > limit:
        raise InputError(f"{path} holds {size / 2**30:,.0f} GiB, past the limit of {limit / 2**30:,.0f} GiB")
    if not size:
        raise InputError(f"{path} is empty")
    refuse_placeholder(head, str(path))
    return head


def refuse_placeholder(head: bytes, name: str) -> None:
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        raise InputError(f"{name} is an HTML page, such as an error or a sign-in page, and not the file itself")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer; fetch the file with `git lfs pull`")


def load_torch_file(path: Path, limit: int = MAX_FILE_BYTES) -> Any:
    """The format is told by the content, since people use any extension."""
    head = check_file(path, limit)
    with blamed_on(f"{path} is damaged, or is neither a safetensors nor a torch file"):
        if head[8:9] == b"{":
            return load_file(path)
        try:
            # Through an open file, so that torch does not guess the format from the extension.
            with torch.serialization.safe_globals(_plain_data()), path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if not (found := re.search(r"GLOBAL (\S+)", str(error))):
                raise ValueError(summary(error).split(". ")[0]) from error
            raise InputError(
                f"{path} holds a pickled {found[1]}, and loading it could run code; "
                "save only the tensors, as with torch.save(model.state_dict(), ...)"
            ) from None
