"""npz files whose arrays need not fit in memory."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from harness.storage import cache_folder

IN_MEMORY_BYTES = 2**26


class MappedArchive(Mapping[str, np.ndarray]):
    """np.load cannot map an archive's members, so a large one is unpacked to a nameless file and mapped from there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with zipfile.ZipFile(path) as archive:
            self.sizes = {member.filename.removesuffix(".npy"): member.file_size for member in archive.infolist()}

    def __iter__(self) -> Iterator[str]:
        return iter(self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, key: str) -> np.ndarray:
        size = self.sizes[key]
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as member:
            if size <= IN_MEMORY_BYTES:
                return np.lib.format.read_array(member)
            # In the cache, because the system's temporary folder may itself be memory.
            cache_folder().mkdir(parents=True, exist_ok=True)
            header = np.lib.format.read_array_header_1_0
            if np.lib.format.read_magic(member) != (1, 0):
                header = np.lib.format.read_array_header_2_0
            shape, fortran_order, dtype = header(member)
            if dtype.hasobject:
                raise ValueError(f"{key} holds Python objects, not numbers")
            # Mapped through the open file, which Windows would not let be opened again.
            with tempfile.TemporaryFile(dir=cache_folder()) as unpacked:
                shutil.copyfileobj(member, unpacked)
                unpacked.flush()
                return np.memmap(unpacked, dtype, "r", shape=shape, order="F" if fortran_order else "C")
