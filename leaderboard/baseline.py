"""What the gate compares with: the last accepted result, and the best outcomes of all that it has accepted."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from harness.errors import InputError
from harness.record import RECORD_FILE, Record, Sha256
from harness.storage import Document

if TYPE_CHECKING:
    from harness.result import Result

BEST_FILE = "best.json"

Outcomes = dict[str, np.ndarray]  # for each kind of accuracy, whether each example counts


def outcomes_of(record: Record) -> Outcomes:
    certified = {} if record.certified is None else {"certified": np.array(record.certified)}
    return {"clean": record.clean_correct, "robust": record.robust} | certified


def _stamp(record: Record) -> str:
    return hashlib.sha256(repr((record.model.sha256, record.seconds, record.broken_by)).encode()).hexdigest()


class Best(Document):
    # The results that it belongs with. A baseline that `evaluate` has replaced is none of them, and starts afresh.
    stamps: list[Sha256]
    outcomes: dict[str, list[bool]]


@dataclass(frozen=True)
class Baseline:
    folder: Path
    record: Record
    best: Outcomes

    @classmethod
    def read(cls, folder: Path) -> "Baseline":
        if not (folder / RECORD_FILE).is_file():
            raise InputError(
                f"{folder} holds no {RECORD_FILE}; make a baseline with `epsboard evaluate --out {folder}`"
            )
        record = Record.read(folder / RECORD_FILE)
        if not record.known_protocol:
            raise InputError(
                f"{folder} was measured by version {record.protocol_version} of {record.protocol}; upgrade epsboard"
            )
        if record.protocol == "replay":
            raise InputError(f"{folder} only replayed given images, and a baseline needs a protocol that attacks")
        best = outcomes_of(record)
        if (folder / BEST_FILE).exists() and _stamp(record) in (stored := Best.read(folder / BEST_FILE)).stamps:
            if any(len(column) != record.n for column in stored.outcomes.values()):
                raise InputError(f"{folder / BEST_FILE} is damaged: its outcomes do not number {record.n}")
            best |= {kind: np.array(column) for kind, column in stored.outcomes.items()}
        return cls(folder, record, best)

    def move_to(self, result: "Result") -> None:
        best = dict(self.best)
        if result.record.protocol_version != self.record.protocol_version:
            del best["robust"]  # what a weaker attack left is no mark for later models
        for kind, column in outcomes_of(result.record).items():
            if kind not in best or column.sum() >= best[kind].sum():
                best[kind] = column
        # With both stamps, it holds whether or not a kill comes before the result is saved.
        stamps = [_stamp(self.record), _stamp(result.record)]
        Best(stamps=stamps, outcomes={kind: column.tolist() for kind, column in best.items()}).write(
            self.folder / BEST_FILE
        )
        result.save(self.folder)
