"""A submitter's Python, built as a stranger would build it: in a fresh process, from the entry's files alone."""

import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from harness.calling import engine_for
from harness.errors import InputError, blamed_on, summary
from harness.hardware import best_device
from harness.storage import cache_folder
from harness.subject import weights_sha256
from leaderboard.entry import BUNDLE
from leaderboard.rebuilding import located
from zoo.models import load_model
from zoo.spec import ModelSpec

PACKAGES = [Path(__file__).resolve().parents[1] / name for name in ("harness", "zoo", "leaderboard")]
SYSTEM = "/proc", "/sys", "/dev", "/etc", "/usr", "/System"
VERDICT_FILE = "verdict"
TOLERANCE = 1e-3  # of the logits


def _answers(model: nn.Module, shape: tuple[int, int, int]) -> Tensor:
    images = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0)).to(best_device())
    with blamed_on("its forward pass fails"), engine_for(model, images) as engine:
        return engine.outputs(images).float().cpu()


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, TOLERANCE, TOLERANCE, equal_nan=True)


def rehearse(spec: ModelSpec, files: Mapping[str, Path], model: nn.Module, shape: tuple[int, int, int]) -> None:
    """Refuse a stored spec from which others would not get `model`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / BUNDLE).mkdir()
        for file, path in files.items():
            shutil.copyfile(path, folder / BUNDLE / file)
        paths = os.pathsep.join([str(PACKAGES[0].parent), *filter(None, [os.environ.get("PYTHONPATH")])])
        answers = _answers(model, shape)
        # A model that draws from a generator of its own does not even agree with itself.
        expected = answers.tolist() if _alike(answers, _answers(model, shape)) else None
        task = json.dumps([spec.model_dump(), weights_sha256(model), shape, expected])
        child = subprocess.run(
            [sys.executable, "-m", __name__],
            input=task.encode(),
            cwd=folder,
            env=os.environ | {"PYTHONPATH": paths},
            capture_output=True,
            check=False,
        )
        verdict = folder / VERDICT_FILE
        problem = verdict.read_text(encoding="utf-8") if verdict.exists() else f"it ends with status {child.returncode}"
    if problem:
        raise InputError(
            f"nobody else could rebuild this entry: {problem}. "
            "Its Python must be one file that imports only installed packages, and leaves the weights to --weights"
        )


def _private(paths: set[str], folder: Path) -> list[Path]:
    """Those that are files which a stranger lacks. Downloads count as public."""
    caches = [cache_folder(), torch.hub.get_dir(), os.environ.get("HF_HOME", "~/.cache/huggingface")]
    installed = [sys.prefix, sys.base_prefix, site.getusersitepackages(), *PACKAGES, *SYSTEM]
    public = [Path(str(root)).expanduser().resolve() for root in (folder, *caches, *installed)]
    found = (Path(path).resolve() for path in paths if Path(path).is_file())
    return sorted(path for path in found if not any(map(path.is_relative_to, public)))


def _problem(spec: ModelSpec, sha256: str, shape: tuple[int, int, int], expected: list[list[float]] | None) -> str:
    folder, read = Path.cwd(), set[str]()
    spec = located(spec, folder)

    def noting(reader: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*arguments: Any, **options: Any) -> Any:
            read.update(str(value) for value in (*arguments, *options.values()) if isinstance(value, str | Path))
            return reader(*arguments, **options)

        return noted

    def note(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(details[0], int) and not details[2] & (os.O_WRONLY | os.O_RDWR):
            read.add(os.fsdecode(details[0]))

    sys.addaudithook(note)
    # These readers are compiled, and open files unseen by the hook.
    for module, name in (safetensors, "safe_open"), (safetensors.torch, "safe_open"), (torch.jit, "load"):
        setattr(module, name, noting(getattr(module, name)))
    try:
        model = load_model(spec, shape).model
        if weights_sha256(model) != sha256:
            return "built again, the model has other weights"
        answers = _answers(model, shape)  # a pass may import or read too
    except InputError as error:
        return summary(error).replace(f"{folder}{os.sep}", "")
    if private := _private(read, folder):
        return f"it reads {private[0]}"
    return "built again, it gives other logits" if expected and not _alike(answers, torch.tensor(expected)) else ""


if __name__ == "__main__":
    stored, sha256, shape, expected = json.load(sys.stdin)
    out = Path(VERDICT_FILE).resolve()
    out.write_text(_problem(ModelSpec.model_validate(stored), sha256, tuple(shape), expected), encoding="utf-8")
