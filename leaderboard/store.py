"""The results folder: an entry to a folder, each put in place whole."""

import json
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock

from harness.errors import InputError
from harness.packing import packed
from harness.record import PERTURBATIONS_FILE, RECORD_FILE
from harness.storage import claim_folder, write_text
from leaderboard.entry import BUNDLE, ENTRY_FILE, Entry, Scored, checked_name
from leaderboard.exports import to_csv
from leaderboard.heads import SHORT_BOARD
from leaderboard.table import measured_table

WORK = ".work"
RESUMES_FILE = "identity"  # beside a draft: the work that may resume it
TABLE_FILE = "leaderboard.csv"
PER_EXAMPLE = "labels", "predictions", "broken_by", "certified"


def _restore(results: Path) -> None:
    """Put back any entry that a killed replacement had moved aside."""
    for previous in results.glob(f"{WORK}/*/previous/*"):
        if not (results / previous.name).exists():
            previous.rename(results / previous.name)


@contextmanager
def _locked(results: Path) -> Iterator[None]:
    with FileLock(results / WORK / "store.lock"):
        _restore(results)
        yield


def _read(results: Path) -> list[Scored]:
    return [Scored.read(path.parent) for path in sorted(results.glob(f"[!.]*/{ENTRY_FILE}"))]


def _reading(results: Path) -> AbstractContextManager[None]:
    """A folder that was never written to here may be read-only, and needs no lock."""
    return _locked(results) if (results / WORK).exists() else nullcontext()


def read_entries(results: Path) -> list[Scored]:
    if not results.is_dir():
        raise InputError(f"no such results folder: {results}")
    with _reading(results):
        return _read(results)


def read_entry(folder: Path) -> Scored:
    with _reading(folder.resolve().parent):
        return Scored.read(folder)


def write_table(results: Path, path: Path) -> None:
    _check_table_is_ours(path)
    write_text(path, to_csv(measured_table(read_entries(results))))


def _check_table_is_ours(path: Path) -> None:
    if path.exists() and path.stat().st_size and b"robust_low" not in path.read_bytes():
        raise InputError(f"{path} is a table that epsboard did not write; move it, or choose another folder")


@contextmanager
def drafting(results: Path, name: str, overwrite: bool) -> Iterator[Path]:
    """Yield a folder to fill, which becomes the entry if the block ends well, and is kept for resuming if not."""
    work, target = results / WORK / checked_name(name).lower(), results / name
    _check_table_is_ours(results / TABLE_FILE)
    with claim_folder(work):
        write_text(results / WORK / ".gitignore", "*\n")
        with _locked(results):
            # Case is ignored, since some file systems would merge the two.
            taken = [path.name for path in results.iterdir() if path.name.lower() == name.lower()]
        if taken and (not overwrite or taken != [name] or not (target / ENTRY_FILE).is_file()):
            raise InputError(
                f"{results / taken[0]} already exists; choose another name, or replace an entry with --overwrite"
            )
        # A damaged neighbour would stop the table from being written, so find it before any attack runs.
        with _locked(results):
            for other in results.glob(f"[!.]*/{ENTRY_FILE}"):
                if other.parent != target:
                    Scored.read(other.parent)
        draft = work / "draft" / name
        draft.mkdir(parents=True, exist_ok=True)
        yield draft
        for lock in draft.rglob(".lock"):
            lock.unlink()
        Scored.read(draft)
        with _locked(results):
            shutil.rmtree(work / "previous", ignore_errors=True)
            if target.exists():
                (work / "previous").mkdir()
                target.rename(work / "previous" / name)
            draft.rename(target)
            shutil.rmtree(work / "previous", ignore_errors=True)
            write_text(results / TABLE_FILE, to_csv(measured_table(_read(results))))


def _fill(draft: Path, source: Path, *left_out: str) -> None:
    shutil.rmtree(draft)
    (draft.parent / RESUMES_FILE).unlink(missing_ok=True)
    shutil.copytree(source, draft, ignore=shutil.ignore_patterns(*left_out))


@contextmanager
def amending(folder: Path) -> Iterator[Scored]:
    """Yield a copy of an entry as it is now, which then takes its place. Callers wait their turn."""
    results, name = folder.resolve().parent, folder.resolve().name
    (results / WORK).mkdir(exist_ok=True)
    with FileLock(results / WORK / "amending.lock"), drafting(results, name, overwrite=True) as draft:
        _fill(draft, results / name)
        yield Scored.read(draft)


def file_lean(scored: Scored, results: Path, entry: Entry) -> None:
    """File a zoo row as `entry`, in the form that is committed: no model, no adversarial examples, packed records."""
    with drafting(results, entry.name, overwrite=True) as draft:
        _fill(draft, scored.folder, BUNDLE, PERTURBATIONS_FILE)
        for name, record in scored.records.items():
            fields = record.model_dump(mode="json")
            if record.n > SHORT_BOARD:
                fields |= {column: packed(fields[column]) for column in PER_EXAMPLE if fields[column]}
            lines = (json.dumps({key: value}, separators=(",", ":"))[1:-1] for key, value in fields.items())
            write_text(draft / name / RECORD_FILE, "{\n " + ",\n ".join(lines) + "\n}\n")
        entry.write(draft / ENTRY_FILE)
