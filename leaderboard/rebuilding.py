"""From an entry back to its model, with nothing but what the entry holds or names in public."""

from dataclasses import replace
from pathlib import Path, PurePosixPath

from torch import nn

from harness.data import Data
from harness.errors import InputError
from harness.subject import weights_sha256
from leaderboard.entry import BUNDLE, Scored
from zoo.card import pretrained_names
from zoo.downloads import is_remote
from zoo.libraries import saved_place
from zoo.models import load_for
from zoo.spec import ModelSpec


def _bundled(value: str) -> bool:
    parts = PurePosixPath(value.replace("\\", "/")).parts
    return parts[:1] == (BUNDLE,) and ".." not in parts


def located(spec: ModelSpec, folder: Path) -> ModelSpec:
    """A stored spec, with its local files found in the entry's folder."""
    local = {
        field: str(folder / value)
        for field in ("model", "weights", "class_names")
        if (value := getattr(spec, field)) and _bundled(value)
    }
    return spec.model_copy(update=local)


def check_self_contained(spec: ModelSpec, folder: Path) -> None:
    """What lies elsewhere on one machine is missing on the next."""
    place = Path(saved_place(spec.model) or spec.model).expanduser()
    local = spec.runs_code or (spec.model not in pretrained_names() and place.exists())
    outside = [spec.model] if local and not _bundled(spec.model) else []
    if spec.weights and not is_remote(spec.weights) and not _bundled(spec.weights):
        outside.append(spec.weights)
    outside += [str(path) for path in folder.rglob("*") if path.is_symlink()]
    if outside:
        raise InputError(f"the entry depends on {outside[0]}, which is not a file of its own")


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
    return _bundled(spec.weights) if spec.weights else spec.model in pretrained_names()


def rebuild(scored: Scored, data: Data) -> nn.Module:
    if not scored.entry.has_weights:
        raise InputError(f"the weights of {scored.entry.name} are not shipped; its page says how to train them")
    return load_for(located(scored.entry.model, scored.folder), replace(data, classes=scored.main.model.classes)).model
