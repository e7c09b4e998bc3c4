"""From a model to an entry."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from harness.cluster import Cluster
from harness.data import Data
from harness.errors import InputError
from harness.evaluation import evaluate
from harness.hardware import best_device
from harness.record import RECORD_FILE
from harness.replay import Replay
from harness.storage import file_sha256, write_text
from harness.subject import weights_sha256
from leaderboard import store
from leaderboard.entry import ENTRY_FILE, Entry, Scored
from zoo.card import CARD_FILE, LOG_FILE, pretrained_names, trained_folder
from zoo.downloads import fetch, is_remote
from zoo.models import load_model
from zoo.spec import ModelSpec

MAX_BUNDLED_BYTES = 50 * 2**20  # GitHub warns of larger files
BUNDLE = "model"


def portable(
    spec: ModelSpec, weights: Path | None, url: str | None, limit: float = MAX_BUNDLED_BYTES
) -> tuple[ModelSpec, dict[str, Path]]:
    """The spec as an entry stores it, and the local files that go into the entry with it."""
    files: dict[str, Path] = {}
    changes: dict[str, str | None] = {"sha256": file_sha256(weights) if weights else None}
    if spec.runs_code:
        file, _, factory = spec.model.rpartition(":")
        files["model.py"], changes["model"] = Path(file).expanduser(), f"{BUNDLE}/model.py:{factory}"
    elif folder := trained_folder(spec.model):
        files[CARD_FILE], changes["model"] = folder / CARD_FILE, BUNDLE
    if url:
        if not is_remote(url):
            raise InputError(f"--weights-url must start with https:// or hf:, but is {url}")
        fetch(url, changes["sha256"])
        changes["weights"] = url
    elif weights and not is_remote(spec.weights or "") and (spec.weights or not spec.model.startswith("robustbench:")):
        if weights.stat().st_size > limit:
            raise InputError(f"{weights} is too large to go into an entry; host it, and say where with --weights-url")
        name = "weights.safetensors" if weights.suffix == ".safetensors" else "weights.pt"
        files[name], changes["weights"] = weights, f"{BUNDLE}/{name}"
    return spec.model_copy(update=changes), files


def located(spec: ModelSpec, folder: Path) -> ModelSpec:
    """A stored spec, with its local files found in the entry's folder."""
    local = {
        field: str(folder / value)
        for field in ("model", "weights")
        if (value := getattr(spec, field)) and value.partition("/")[0] == BUNDLE
    }
    return spec.model_copy(update=local)


def add_entry(
    results: Path,
    entry: Entry,
    files: dict[str, Path],
    model: nn.Module,
    data: Data,
    *,
    overwrite: bool = False,
    log: Path | None = None,
    cluster: Cluster | None = None,
    **options: Any,
) -> Scored:
    """Run the entry's evaluations and put it in place. Takes the options of `evaluate`; a killed call resumes."""
    cluster, certify = cluster or Cluster.join(), options.pop("certify", False)
    copies = {f"{BUNDLE}/{name}": path for name, path in files.items()} | ({LOG_FILE: log} if log else {})
    identity = repr((entry, weights_sha256(model), data.sha256, options, certify, [*map(file_sha256, files.values())]))
    with ExitStack() as stack:
        draft = cluster.from_leader(lambda: stack.enter_context(store.drafting(results, entry.name, overwrite)))
        cluster.from_leader(lambda: _drop_other_work(draft, identity))
        for protocol in entry.evaluations:
            if not cluster.from_leader((draft / protocol / RECORD_FILE).exists):
                evaluate(
                    model,
                    data,
                    protocol=protocol,
                    certify=certify and protocol == "adaptive",
                    out=draft / protocol,
                    cluster=cluster,
                    **options,
                )
        if cluster.leads:
            for name, path in copies.items():
                (draft / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, draft / name)
            entry.write(draft / ENTRY_FILE)
    return cluster.from_leader(lambda: Scored.read(results / entry.name))


def _drop_other_work(draft: Path, identity: str) -> None:
    """A draft resumes only the submission that began it."""
    marker = draft.parent / "identity"
    if not marker.exists() or marker.read_text(encoding="utf-8") != identity:
        shutil.rmtree(draft)
        draft.mkdir()
        write_text(marker, identity)


def merge_outside(folder: Path, model: nn.Module, data: Data, images: Replay) -> Scored:
    """Verify adversarial images from elsewhere, and add those that work to the entry's best-known figure."""
    scored = Scored.read(folder)
    check_same_model(scored, model)
    threat, earlier = scored.main.threat, sum(record.protocol == "replay" for record in scored.records.values())
    name = f"replay-{earlier + 1}"
    result = evaluate(
        model,
        data,
        norm=threat.norm,
        eps=threat.eps,
        protocol="replay",
        replay=images,
        allow_chance=True,
        cluster=Cluster(),
    )
    with store.drafting(folder.resolve().parent, scored.entry.name, overwrite=True) as draft:
        _drop_other_work(draft, "")
        shutil.copytree(folder, draft, dirs_exist_ok=True)
        result.save(draft / name)
        scored.entry.model_copy(update={"evaluations": [*scored.entry.evaluations, name]}).write(draft / ENTRY_FILE)
    return Scored.read(folder)


def check_may_run(scored: Scored, run_code: bool) -> None:
    if scored.entry.model.runs_code and not run_code:
        raise InputError(
            f"{scored.folder} builds its model with the submitter's Python; read it, then allow it with --run-code"
        )


def check_same_model(scored: Scored, model: nn.Module) -> None:
    if weights_sha256(model) != scored.main.model.sha256:
        raise InputError(f"the weights are not those that {scored.folder} was measured on")


def weights_at_hand(scored: Scored) -> bool:
    """Whether they lie in the entry or in the zoo."""
    spec = scored.entry.model
    return spec.weights.startswith(f"{BUNDLE}/") if spec.weights else spec.model in pretrained_names()


def rebuild(scored: Scored, data: Data) -> nn.Module:
    if scored.entry.model.model == scored.entry.name and scored.entry.scale and not weights_at_hand(scored):
        raise InputError(f"the weights of {scored.entry.name} are too large to ship; its page says how to train them")
    spec = located(scored.entry.model, scored.folder)
    return load_model(spec, data.shape, scored.main.model.classes).model.to(best_device())
