"""Finished blocks of work on disk, from which a killed evaluation resumes."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from safetensors.torch import load, save
from torch import Tensor

from harness.errors import InputError, blamed_on
from harness.identity import Identity
from harness.storage import Document, drop_drafts, replacing

Block = dict[str, Tensor]
CLAIM_FILE = "identity.json"


class Claim(Document):
    """What the blocks are valid for. Format 1 did not say enough for its blocks to be trusted."""

    format: Literal[2] = 2  # type: ignore[assignment]
    identity: Identity


class Journal:
    def __init__(self, folder: Path, identity: Identity, overwrite: bool = False) -> None:
        self.folder = folder
        if changed := self._differences(identity):
            if not overwrite:
                raise InputError(
                    f"{folder} holds an unfinished evaluation with another {' and '.join(changed)}; "
                    "choose another output folder, or start again with --overwrite"
                )
            self.discard()
        Claim(identity=identity).write(folder / CLAIM_FILE)

    def _differences(self, identity: Identity) -> list[str]:
        if not any(self.folder.glob("*.safetensors")):
            return []
        try:
            return identity.differences(Claim.read(self.folder / CLAIM_FILE).identity)
        except InputError:
            return ["version of epsboard"]

    def read(self, stage: str) -> Iterator[Block]:
        """One at a time, since together they need not fit in memory."""
        for path in sorted(self.folder.glob(f"{stage}.*.safetensors")):
            with blamed_on(f"the saved state in {self.folder} is damaged; delete it to start again"):
                block = load(path.read_bytes())
            yield block

    def append(self, stage: str, blocks: list[Block]) -> None:
        for block in blocks:
            with replacing(self.folder / f"{stage}.{int(block['index'][0])}.safetensors") as draft:
                draft.write_bytes(save({name: tensor.contiguous() for name, tensor in block.items()}))

    def discard(self) -> None:
        drop_drafts(self.folder)
        for pattern in "*.safetensors", CLAIM_FILE:
            for path in self.folder.glob(pattern):
                path.unlink()
        with suppress(OSError):  # somebody has put a file of their own in it
            self.folder.rmdir()
