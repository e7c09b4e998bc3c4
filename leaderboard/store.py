"""The results folder: an entry to a folder, each put in place whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from harness.errors import InputError
from harness.storage import claim_folder, write_text
from leaderboard.entry import ENTRY_FILE, Scored, checked_name
from leaderboard.exports import to_csv
from leaderboard.table import measured_table

WORK = ".work"
TABLE_FILE = "leaderboard.csv"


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


def read_entries(results: Path) -> list[Scored]:
    if not results.is_dir():
        raise InputError(f"no such results folder: {results}")
    if not (results / WORK).exists():
        return _read(results)
    with _locked(results):
        return _read(results)


def write_table(results: Path, path: Path) -> None:
    write_text(path, to_csv(measured_table(read_entries(results))))


@contextmanager
def drafting(results: Path, name: str, overwrite: bool) -> Iterator[Path]:
    """Yield a folder to fill, which becomes the entry if the block ends well, and is kept for resuming if not."""
    work, target = results / WORK / checked_name(name).lower(), results / name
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
