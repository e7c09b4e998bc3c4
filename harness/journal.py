"""Finished blocks of work on disk, from which a killed evaluation resumes."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file
from torch import Tensor

from harness.errors import InputError, blamed_on
from harness.storage import Document, replacing

Block = dict[str, Tensor]


class Identity(Document):
    """What saved work is valid for."""

    facts: dict[str, str]
    # Hooks and code change a model without changing its weights, so its outputs are compared too.
    margins: list[float]


class Journal:
    def __init__(self, folder: Path, identity: Identity) -> None:
        self.folder = folder
        path = folder / "identity.json"
        if not path.exists():
            identity.write(path)
        saved = Identity.read(path)
        changed = [fact for fact, value in identity.facts.items() if saved.facts.get(fact) != value]
        if not changed and not np.allclose(saved.margins, identity.margins, rtol=1e-3, atol=1e-3):
            changed = ["model"]
        if changed:
            raise InputError(
                f"{folder} holds an unfinished evaluation with another {' and '.join(changed)}; "
                "choose another output folder, or delete that one"
            )

    def read(self, stage: str) -> list[Block]:
        with blamed_on(f"the saved state in {self.folder} is damaged; delete it to start again"):
            return [load_file(path) for path in sorted(self.folder.glob(f"{stage}.*.safetensors"))]

    def append(self, stage: str, blocks: list[Block]) -> None:
        for block in blocks:
            with replacing(self.folder / f"{stage}.{int(block['index'][0])}.safetensors") as draft:
                save_file({name: tensor.contiguous() for name, tensor in block.items()}, draft)

    def discard(self) -> None:
        shutil.rmtree(self.folder)
