"""The folder of `evaluate --out`, in which nothing is lost unasked."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from harness.data import Data
from harness.errors import InputError
from harness.identity import Identity
from harness.journal import Journal
from harness.record import PERTURBATIONS_FILE, RECORD_FILE, Record
from harness.result import Result, load_perturbations
from harness.storage import drop_drafts

STATE_FOLDER = "epsboard-state"
ADVICE = "choose another folder, or replace it with --overwrite"


class OutFolder:
    """A rerun may replace a result of the same evaluation, if it is at least as strong."""

    def __init__(self, path: Path, identity: Identity, predictions: list[int], overwrite: bool) -> None:
        self.path = path
        self.earlier = None if overwrite else self._replaceable(identity, predictions)
        self.journal = Journal(path / STATE_FOLDER, identity, overwrite)
        drop_drafts(path)

    def _replaceable(self, identity: Identity, predictions: list[int]) -> Record | None:
        if not (self.path / RECORD_FILE).exists():
            # Ours stands alone only if a kill came before its record, and then the blocks are still there.
            if (self.path / PERTURBATIONS_FILE).exists() and not any(self.path.glob(f"{STATE_FOLDER}/*.safetensors")):
                raise InputError(f"{self.path / PERTURBATIONS_FILE} belongs to no result; {ADVICE}")
            return None
        try:
            earlier = Record.read(self.path / RECORD_FILE)
        except InputError as error:
            raise InputError(f"{error}. It is no result that this epsboard can read; {ADVICE}") from error
        # Format 1 does not describe the function, so its clean answers must do. Its figure is not reused.
        function = earlier.function or (identity.function if earlier.predictions == predictions else None)
        stored = earlier.identity.model_copy(update={"function": function, "options": identity.options})
        if changed := identity.differences(stored):
            raise InputError(f"{self.path} holds a result for another {' and '.join(changed)}; {ADVICE}")
        if lost := identity.options.lacks(earlier.identity.options):
            raise InputError(f"{self.path} holds a stronger result, which had a {' and a '.join(lost)}; {ADVICE}")
        return earlier

    def known_examples(self, data: Data, standing: np.ndarray) -> Mapping[int, Tensor]:
        """The earlier result's adversarial images for the examples that still stand."""
        path = self.path / PERTURBATIONS_FILE
        missed = np.flatnonzero(standing & ~self.earlier.robust).tolist() if self.earlier and path.exists() else []
        stored = load_perturbations(path, data) if missed else {}
        return {index: stored[index] for index in missed if index in stored}

    def finish(self, result: Result) -> None:
        if self.earlier and result.robust_accuracy > self.earlier.robust_accuracy:
            raise InputError(
                f"{self.path} holds a stronger result: {self.earlier.robust_accuracy:.2%} robust, where this run "
                f"left {result.robust_accuracy:.2%}. To replace it all the same, run again with --overwrite"
            )
        result.save(self.path)
        self.journal.discard()
