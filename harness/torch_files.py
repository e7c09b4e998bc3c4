"""Reading safetensors, torch and pickle files without running code in them, and naming the files that are none."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from harness.errors import InputError, blamed_on, summary
from harness.pickles import RESAVE, load_array_pickle, load_torch_pickle

MAX_FILE_BYTES = 2**40
TORCH_MAGIC = b"l\xfc\x9cF\xf9 j\xa8P\x19"  # starts the format from before torch 1.6
IN_A_FACTORY = "bring it as FILE.py:factory, with a factory that returns"
CONVERT = f"only torch models can be attacked, so {IN_A_FACTORY} it converted to torch"
UNPACK = "an archive; unpack it first"
# Sound files that are not loaded, by their first bytes or by a member of their zip archive.
OTHER_HEADS = {
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]": f"an ONNX model; {IN_A_FACTORY} onnx2torch.convert(PATH)",
    rb"\x89HDF": f"an HDF5 file; save data as npz. If it is a Keras model: {CONVERT}",
    rb"GGUF": f"a GGUF model; {CONVERT}",
    rb"....TFL3": f"a TensorFlow Lite model; {CONVERT}",
    rb"\x93NUMPY": f"a NumPy array; {RESAVE}",
    rb"MATLAB": "a MATLAB file; save its arrays as npz",
    rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|.{257}ustar": UNPACK,
    rb"\x89PNG|\xff\xd8\xff": "one picture; give a folder with a folder of pictures for each class",
}
OTHER_MEMBERS = {
    r"[^/]+/constants\.pkl": f"a TorchScript model, which holds code; {IN_A_FACTORY} torch.jit.load(PATH)",
    r"([^/]+/)?(archive_format|serialized_exported_program\.json)": (
        f"an exported program, which holds code; {IN_A_FACTORY} torch.export.load(PATH).module()"
    ),
    r"model\.weights\.h5": f"a Keras model; {CONVERT}",
    r"[^/]+\.npy": f"a NumPy archive; {RESAVE}",
}


def check_file(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Refuse what is plainly not a usable file, and return its first bytes."""
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(512)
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
    with blamed_on(f"{path} is damaged"):
        if head[8:10] in (b'{"', b"{}"):
            return load_file(path)
        if head.startswith(b"PK"):
            return _from_zip(path)
        if TORCH_MAGIC in head[:32]:
            return _from_torch(path, head[1])
        if kind := next((kind for start, kind in OTHER_HEADS.items() if re.match(start, head, re.DOTALL)), None):
            raise InputError(f"{path} is {kind}")
        if re.match(rb"\x80[\x02-\x05]", head):
            return load_array_pickle(path)
    raise InputError(f"{path} is in no format that is read here, such as safetensors, or what torch.save writes")


def _from_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
        for pattern, kind in OTHER_MEMBERS.items():
            if any(re.fullmatch(pattern, member) for member in members):
                raise InputError(f"{path} is {kind}")
        pickled = next((member for member in members if re.fullmatch(r"[^/]+/data\.pkl", member)), None)
        if not pickled:
            raise InputError(f"{path} is {UNPACK}")
        opening = archive.read(pickled)[:2]  # read whole, which checks its CRC
    return _from_torch(path, opening[1] if opening[0] == pickle.PROTO[0] else 1)


def _from_torch(path: Path, protocol: int) -> Any:
    try:
        return load_torch_pickle(path)
    except (pickle.UnpicklingError, TypeError) as error:
        cause = re.search(r"WeightsUnpickler error:\s*(.*)", str(error))
        what = f"pickle protocol {protocol}" if protocol != 2 else f"objects ({cause[1] if cause else summary(error)})"
        raise InputError(
            f"{path} was saved with {what} that torch cannot read without running code; "
            f"{RESAVE}, with the default protocol"
        ) from None
