"""RobustBench's model zoo. Everything that depends on that package's insides is here."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from torch import nn

from harness.errors import InputError, blamed_on, lookup
from harness.storage import replacing
from zoo.weights import find_weights, load_strictly, read_checkpoint

CACHE = Path("models")  # the package's own, so that its downloads are reused
# What its own loader lets pass: constants that the constructors set, and leftovers of training and pruning.
TOLERATED = r"mu|sigma|(normalize\.)?(mean|std)|model_preact_hl\d\..*|.*\.scores"


def _submodule(name: str) -> ModuleType:
    """The release's __init__ imports packages that it does not depend on, so it is registered without being run."""
    if "robustbench" not in sys.modules:
        spec = importlib.util.find_spec("robustbench")
        if spec is None:
            raise InputError('robustbench:NAME needs the robustbench package: pip install ".[robustbench]"')
        sys.modules["robustbench"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"robustbench.{name}")


def load_robustbench(name: str, weights: Path | None, key: str | None) -> tuple[nn.Module, Path]:
    """`name` is NAME for CIFAR-10 under Linf, or DATASET/THREAT/NAME. Returns the model and its weights file."""
    dataset, threat, name = name.split("/") if name.count("/") == 2 else ("cifar10", "Linf", name)
    boards = {
        d.value: {t.value: models for t, models in board.items()}
        for d, board in _submodule("model_zoo").model_dicts.items()
    }
    listed = lookup(
        lookup(lookup(boards, dataset, "RobustBench data set"), threat, "threat model"), name, "RobustBench model"
    )
    if not isinstance(listed.get("gdrive_id"), str):
        raise InputError(f"{name} is an ensemble or has no single weights file; build it in a FILE.py:factory")
    path = weights or CACHE / dataset / threat / f"{name}.pt"
    if not path.exists():
        with blamed_on(f"cannot download {name}; you can place its file at {path}"), replacing(path) as draft:
            importlib.import_module("gdown").download(id=listed["gdrive_id"], output=str(draft), quiet=True)
            read_checkpoint(draft)  # RobustBench publishes no hashes, so at least the file must be whole
    model: nn.Module = listed["model"]()
    saved = read_checkpoint(path)
    found = find_weights(saved, model.state_dict(), key or ("last" if "last" in saved else None), path)
    load_strictly(model, found.state, path, TOLERATED)
    return model, path
