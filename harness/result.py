"""A record together with its adversarial images, and the folder that holds both."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from harness.data import Data
from harness.errors import InputError, blamed_on
from harness.image_store import ImageStore
from harness.record import PERTURBATIONS_FILE, RECORD_FILE, Audit, Record
from harness.storage import replacing

if TYPE_CHECKING:
    import pandas as pd

PERTURBATIONS_FORMAT = 1
COMPRESSION = 4  # zlib's default takes about four times as long, for a tenth less


@dataclass(frozen=True, repr=False)
class Result:
    record: Record
    data: Data
    # The verified adversarial images, by position in the data.
    found: Mapping[int, Tensor]

    @property
    def clean_accuracy(self) -> float:
        return self.record.clean_accuracy

    @property
    def robust_accuracy(self) -> float:
        return self.record.robust_accuracy

    @property
    def certified_accuracy(self) -> float | None:
        return self.record.certified_accuracy

    @property
    def flags(self) -> list[str]:
        return self.record.flags

    @property
    def audit(self) -> Audit | None:
        return self.record.audit

    @property
    def forward_passes(self) -> int:
        return self.record.forward_passes

    @property
    def backward_passes(self) -> int:
        return self.record.backward_passes

    @cached_property
    def examples(self) -> "pd.DataFrame":
        return self.record.examples

    @cached_property
    def adversarial(self) -> Tensor:
        """For each example its verified adversarial image, else the clean one."""
        images = self.data.images(torch.arange(len(self.data)))
        for index, image in self.found.items():
            images[index] = image
        return images.to(self.data.pixels.device)

    def __repr__(self) -> str:
        return f"Result({self.record})"

    def save(self, folder: Path | str) -> None:
        # Neither file is replaced until both are written. The record comes last: with it, a folder is a result.
        with replacing(Path(folder) / RECORD_FILE) as draft:
            draft.write_bytes(self.record.as_json().encode())
            self.save_perturbations(Path(folder) / PERTURBATIONS_FILE)

    def save_perturbations(self, path: Path) -> None:
        """Differences only, which compress well and hold no picture of the data. Written an image at a time."""
        index = np.array(sorted(self.found), np.int64)
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(index), *self.data.shape)}
        with replacing(path) as draft, ZipFile(draft, "w", ZIP_DEFLATED, compresslevel=COMPRESSION) as archive:
            for name, values in ("format", np.array(PERTURBATIONS_FORMAT)), ("index", index):
                with archive.open(f"{name}.npy", "w") as member:
                    npy.write_array(member, values)
            with archive.open("delta.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                for example in index.tolist():
                    member.write((self.found[example] - _clean(self.data, example)).numpy().tobytes())


def _clean(data: Data, example: int) -> Tensor:
    return data.images(torch.tensor([example]))[0]


def load_perturbations(path: Path, data: Data) -> Mapping[int, Tensor]:
    """The stored adversarial images for those examples that `data` holds."""
    found = ImageStore()
    with blamed_on(f"cannot read {path}"), np.load(path) as stored, ExitStack() as stack:
        if stored["format"] != PERTURBATIONS_FORMAT:
            raise InputError(f"{path} has format {stored['format']}; upgrade epsboard to read it")
        member = stack.enter_context(stored.zip.open("delta.npy"))
        npy.read_magic(member)
        index, (shape, transposed, dtype) = stored["index"].tolist(), npy.read_array_header_1_0(member)
        if shape != (len(index), *data.shape) or transposed or min(index, default=0) < 0:
            raise InputError(f"{path} does not hold a perturbation of shape {data.shape} for each of its examples")
        for example in index:
            delta = np.frombuffer(member.read(dtype.itemsize * math.prod(data.shape)), dtype).reshape(data.shape)
            if example < len(data):
                found[example] = _clean(data, example).add_(torch.tensor(delta)).clamp_(0, 1)
    return found
