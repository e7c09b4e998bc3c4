"""From a model to an entry."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from harness.cluster import Cluster
from harness.data import Data
from harness.data.sampling import sample_rows
from harness.errors import InputError
from harness.evaluation import evaluate
from harness.identity import Identity
from harness.record import PERTURBATIONS_FILE, PROTOCOL_VERSIONS, RECORD_FILE, TRAINING_IMAGES, Record
from harness.replay import Replay
from harness.result import Result, load_perturbations
from harness.storage import file_sha256, write_text
from leaderboard import store
from leaderboard.entry import BOARD_PROTOCOLS, BUNDLE, ENTRY_FILE, PROFILE_FILE, Entry, Scored
from leaderboard.heads import SHORT_BOARD
from leaderboard.rebuilding import check_same_model
from zoo.card import CARD_FILE, LOG_FILE, trained_folder
from zoo.downloads import fetch, is_remote
from zoo.libraries import saved_place
from zoo.spec import ModelSpec

MAX_BUNDLED_BYTES = 50 * 2**20  # GitHub warns of larger files


def portable(
    spec: ModelSpec,
    weights: Path | None,
    url: str | None,
    limit: float = MAX_BUNDLED_BYTES,
    config: Sequence[Path] = (),
) -> tuple[ModelSpec, dict[str, Path]]:
    """The spec as an entry stores it, and the local files that go into the entry with it.

    `weights` and `config` are the files that the model was loaded from.
    """
    files: dict[str, Path] = {}
    changes: dict[str, str | None] = {"sha256": file_sha256(weights) if weights else None}
    if spec.runs_code:
        file, _, factory = spec.model.rpartition(":")
        files["model.py"], changes["model"] = Path(file).expanduser(), f"{BUNDLE}/model.py:{factory}"
    elif folder := trained_folder(spec.model):
        files[CARD_FILE], changes["model"] = folder / CARD_FILE, BUNDLE
    elif config:
        files, changes["model"] = {path.name: path for path in config}, BUNDLE
    # Names between commas need no file, and may be too long to ask the system about.
    if spec.class_names and "," not in spec.class_names and (names := Path(spec.class_names).expanduser()).is_file():
        files["classes.txt"], changes["class_names"] = names, f"{BUNDLE}/classes.txt"
    published = is_remote(spec.weights or saved_place(spec.model) or "") or (
        not spec.weights and spec.model.startswith("robustbench:")
    )
    if url:
        if not is_remote(url):
            raise InputError(f"--weights-url must start with https:// or hf:, but is {url}")
        fetch(url, changes["sha256"])
        changes["weights"] = url
    elif weights and not published:
        if weights.stat().st_size > limit:
            raise InputError(f"{weights} is too large to go into an entry; host it, and say where with --weights-url")
        name = "weights.safetensors" if weights.suffix == ".safetensors" else "weights.pt"
        files[name], changes["weights"] = weights, f"{BUNDLE}/{name}"
    return spec.model_copy(update=changes), files


def add_entry(
    results: Path,
    entry: Entry,
    files: dict[str, Path],
    model: nn.Module,
    data: Data,
    *,
    first: Mapping[str, int] | None = None,
    reuse: bool = False,
    overwrite: bool = False,
    log: Path | None = None,
    cluster: Cluster | None = None,
    certify: bool = False,
    **options: Any,
) -> Scored:
    """Run the entry's evaluations and put it in place. Takes the options of `evaluate`; a killed call resumes.

    `first` limits protocols other than the board's to so many examples, where those are a fair sample. An entry that is
    replaced by one of the same model hands on all that it had found. With `reuse`, such an entry needs no `overwrite`,
    and its current evaluations are not run again.
    """
    cluster, target = cluster or Cluster.join(), results / entry.name
    counts = {name: n for name, n in (first or {}).items() if name not in BOARD_PROTOCOLS and _is_fair_head(data, n)}

    @cache
    def clean(n: int) -> Record:
        return evaluate(model, data[:n], protocol="replay", cluster=cluster, **options).record

    with ExitStack() as stack:
        draft = cluster.from_leader(
            lambda: stack.enter_context(store.drafting(results, entry.name, overwrite or reuse))
        )
        own = clean(len(data))
        if TRAINING_IMAGES in own.flags:
            raise InputError(f"the model was trained on the images of {data.source}; an entry needs test images")
        earlier = cluster.from_leader(lambda: _same_weights(target, own, overwrite))
        kept = dict(earlier.records) if earlier and _same_subject(own, earlier.main) else {}
        certify |= bool(earlier and earlier.main.certified and own.threat.norm == "Linf")
        work = repr((entry, own.function and own.function.sha256, own.model, own.data, options, counts, certify))
        cluster.from_leader(lambda: _drop_other_work(draft, work + repr([*map(file_sha256, files.values())])))

        for name in entry.evaluations:
            stored, bounds = kept.pop(name, None), certify and name == "adaptive"
            n = min(len(data), max(counts.get(name, len(data)), stored.n if stored else 0))
            if reuse and stored and not _identity(clean(n), name, bounds).differences(stored.identity):
                kept[name] = stored
            elif not cluster.from_leader((draft / name / RECORD_FILE).exists):
                evaluate(model, data[:n], protocol=name, certify=bounds, out=draft / name, cluster=cluster, **options)

        def finish() -> None:
            for name in kept:
                shutil.copytree(target / name, draft / name, dirs_exist_ok=True)
            copies = {f"{BUNDLE}/{name}": path for name, path in files.items()} | ({LOG_FILE: log} if log else {})
            if earlier and earlier.profile and _same_subject(own, earlier.main):
                copies[PROFILE_FILE] = target / PROFILE_FILE
            for name, path in copies.items():
                (draft / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, draft / name)
            _write_entry(entry, draft, list(dict.fromkeys([*entry.evaluations, *kept])), data)
            if earlier:
                _keep_found(earlier, Scored.read(draft), model, data)

        cluster.from_leader(finish)
    return cluster.from_leader(lambda: store.read_entry(target))


def _is_fair_head(data: Data, n: int) -> bool:
    """The first examples of a file that is sorted by class do not stand for it."""
    return n < len(data) and isinstance(sample_rows(data.labels, n, data.source, data.in_turn), slice)


def _identity(clean: Record, protocol: str, certify: bool) -> Identity:
    """That of the evaluation which would follow a clean pass."""
    options = clean.identity.options.model_copy(update={"certify": certify})
    return clean.identity.model_copy(
        update={"protocol": protocol, "protocol_version": PROTOCOL_VERSIONS[protocol], "options": options}
    )


def _same_subject(record: Record, stored: Record) -> bool:
    """The same model, code, data and threat model, however each was attacked."""
    attack = {name: getattr(stored.identity, name) for name in ("protocol", "protocol_version", "seed", "options")}
    return not record.identity.model_copy(update=attack).differences(stored.identity)


def _same_weights(folder: Path, own: Record, overwrite: bool) -> Scored | None:
    """The entry that is to be replaced, if what it found may hold for this model too."""
    if not folder.exists():
        return None
    try:
        earlier = Scored.read(folder)
    except InputError:
        if overwrite:
            return None
        raise
    main = earlier.main
    if not overwrite and (main.model, main.data.sha256, main.threat) != (own.model, own.data.sha256, own.threat):
        raise InputError(f"{folder} holds another model, data set or threat model; replace it with --overwrite")
    return earlier if (main.model, main.data.shape) == (own.model, own.data.shape) else None


def _drop_other_work(draft: Path, identity: str) -> None:
    """A draft resumes only the submission that began it."""
    marker = draft.parent / store.RESUMES_FILE
    if not marker.exists() or marker.read_text(encoding="utf-8") != identity:
        shutil.rmtree(draft)
        draft.mkdir()
        write_text(marker, identity)


def _write_entry(entry: Entry, draft: Path, evaluations: list[str], data: Data) -> None:
    counts = {Record.read(draft / name / RECORD_FILE).n for name in evaluations}
    counts |= {SHORT_BOARD} if _is_fair_head(data, SHORT_BOARD) else set()
    heads = {n: data[:n].sha256 for n in sorted(counts) if n < len(data)}
    entry.model_copy(update={"evaluations": evaluations, "heads": heads}).write(draft / ENTRY_FILE)


def _keep_found(earlier: Scored, drafted: Scored, model: nn.Module, data: Data) -> None:
    """Replay the replaced entry's adversarial examples wherever the new one has none."""
    found: dict[int, Tensor] = {}
    for name, record in earlier.records.items():
        path, shared = earlier.folder / name / PERTURBATIONS_FILE, min(record.n, len(data))
        if path.exists() and (drafted.robust[:shared] & ~record.robust[:shared]).any():
            found |= {index: image for index, image in load_perturbations(path, data).items() if drafted.robust[index]}
    if found and (result := _replayed(drafted, model, data, found)).found:
        _add_replay(drafted, result, data)


def _replayed(scored: Scored, model: nn.Module, data: Data, images: Replay) -> Result:
    norm, eps = scored.main.threat.norm, scored.main.threat.eps
    return evaluate(model, data, None, norm, eps, "replay", replay=images, allow_chance=True, cluster=Cluster())


def _add_replay(drafted: Scored, result: Result, data: Data) -> None:
    name = next(name for number in count(1) if (name := f"replay-{number}") not in drafted.records)
    result.save(drafted.folder / name)
    _write_entry(drafted.entry, drafted.folder, [*drafted.records, name], data)


def merge_outside(folder: Path, model: nn.Module, data: Data, images: Replay) -> Scored:
    """Verify adversarial images from elsewhere, and add those that work to the entry's best-known figure."""
    scored = store.read_entry(folder)
    check_same_model(scored, model)
    only_first = not isinstance(images, Mapping) and len(images) in scored.entry.heads
    result = _replayed(scored, model, data[: len(images)] if only_first else data, images)
    with store.amending(folder) as drafted:
        _add_replay(drafted, result, data)
    return store.read_entry(folder)
