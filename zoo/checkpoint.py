"""The state from which a killed run goes on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness.errors import InputError
from harness.storage import replacing
from harness.torch_files import load_torch_file

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    identity: str  # of the run; state from any other is refused
    overwrite: bool = False  # or else ignored, and replaced by the first write

    def read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            saved = load_torch_file(self.path)
        except InputError as error:
            if self.overwrite:
                return None
            raise InputError(f"{error}; choose another folder, or use --overwrite") from error
        if not isinstance(saved, dict) or (saved.get("format"), saved.get("identity")) != (FORMAT, self.identity):
            if self.overwrite:
                return None
            raise InputError(
                f"{self.path} is the state of a run with other settings or data; "
                "choose another folder, or use --overwrite"
            )
        state: dict[str, Any] = saved["state"]
        return state

    def write(self, state: dict[str, Any]) -> None:
        with replacing(self.path) as draft:
            torch.save({"format": FORMAT, "identity": self.identity, "state": state}, draft)
