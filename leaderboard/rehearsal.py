"""A submitter's Python, built as a stranger would build it: in a fresh process, from the entry's files alone."""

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
from torch import nn

from harness.errors import InputError, blamed_on, summary
from harness.evaluation import forward_of
from harness.hardware import best_device
from harness.storage import cache_folder
from harness.subject import borrowed, weights_sha256
from leaderboard.entry import BUNDLE
from leaderboard.rebuilding import located
from zoo.models import load_model
from zoo.spec import ModelSpec

PACKAGES = [Path(__file__).resolve().parents[1] / name for name in ("harness", "zoo", "leaderboard")]
SYSTEM = "/proc", "/sys", "/dev", "/etc", "/usr", "/System"
VERDICT_FILE = "verdict"


def rehearse(spec: ModelSpec, files: Mapping[str, Path], model: nn.Module, shape: tuple[int, int, int]) -> None:
    """Refuse a stored spec from which others would not get `model`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / BUNDLE).mkdir()
        for file, path in files.items():
            shutil.copyfile(path, folder / BUNDLE / file)
        paths = os.pathsep.join([str(PACKAGES[0].parent), *filter(None, [os.environ.get("PYTHONPATH")])])
        arguments = [spec.model_dump_json(), weights_sha256(model), *map(str, shape)]
        child = subprocess.run(
            [sys.executable, "-m", __name__, *arguments],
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
    caches = [cache_folder(), torch.hub.get_dir(), os.environ.get("HF_HOME", Path.home() / ".cache" / "huggingface")]
    installed = [sys.prefix, sys.base_prefix, site.getusersitepackages(), *PACKAGES, *SYSTEM]
    public = [Path(root).resolve() for root in (folder, *caches, *installed)]
    found = (Path(path).resolve() for path in paths if Path(path).is_file())
    return sorted(path for path in found if not any(map(path.is_relative_to, public)))


def _problem(spec: ModelSpec, sha256: str, shape: tuple[int, int, int]) -> str:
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
        # A pass may import or read too.
        with blamed_on("its forward pass fails"), borrowed(model, best_device()) as net, torch.no_grad():
            forward_of(net)(torch.full((2, *shape), 0.5, device=best_device()))
    except InputError as error:
        return summary(error).replace(f"{folder}{os.sep}", "")
    private = _private(read, folder)
    return f"it reads {private[0]}" if private else ""


if __name__ == "__main__":
    stored, expected, channels, height, width = sys.argv[1:]
    out = Path(VERDICT_FILE).resolve()
    problem = _problem(ModelSpec.model_validate_json(stored), expected, (int(channels), int(height), int(width)))
    out.write_text(problem, encoding="utf-8")
