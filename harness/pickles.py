"""Pickles, read for their tensors and arrays alone. Nothing that they name is imported or run."""

import codecs
import pickle
import re
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.errors import InputError

RESAVE = "save only the tensors, as with torch.save(model.state_dict(), ...)"
MAX_CLASSES = 64
# Harmless things whose names, unlike those of most classes, are in lower case.
PLAIN = re.compile(
    r"(builtins\.)?(bool|dict|float|frozenset|getattr|int|list|object|range|slice|str|tuple|type)"
    r"|(__main__|collections|copyreg|datetime|functools|numpy\.random|torch\.(nn|optim|functional))\..+"
    r"|re\._compile|logging\.getLogger"
)


def _numpy_globals() -> dict[str, Any]:
    functions = {
        "multiarray.scalar": np.float64(0).__reduce__()[0],
        "multiarray._reconstruct": np.zeros(0).__reduce__()[0],
        "numeric._frombuffer": np.zeros(1).__reduce_ex__(5)[0],
    }
    packages = ("core", "_core")  # as NumPy 1 and NumPy 2 spell it
    renamed = {f"numpy.{package}.{name}": function for name, function in functions.items() for package in packages}
    return renamed | {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray}


def _refusal(path: Path, name: str) -> InputError:
    return InputError(f"{path} holds a pickled {name}, and loading it could run code; {RESAVE}")


class _Attributes(dict[str, Any]):
    """Ignores a state that is no mapping, such as that of a class with slots."""

    def update(self, state: object) -> None:  # type: ignore[override]
        super().update(state if isinstance(state, dict) else {})


class _StandIn:
    """Takes the place of the settings, paths and versions that training scripts save beside their weights."""

    def __new__(cls, *_: object) -> Any:
        # The one type to which torch's reader gives both items and attributes.
        inert: OrderedDict[Any, Any] = OrderedDict()
        inert.__dict__ = _Attributes()
        return inert


def load_torch_pickle(path: Path) -> Any:
    """Through torch's restricted reader, again with one more stand-in for each class at which it stops."""
    allowed: list[Any] = [(value, name) for name, value in _numpy_globals().items()]
    allowed += [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]
    allowed += [(lambda *_: [], "collections.deque")]
    replaced: list[str] = []
    while True:
        stand_ins = [(_StandIn, spelling) for name in replaced for spelling in (name, f"builtins.{name}")]
        try:
            # Through an open file, so that torch does not guess the format from the extension.
            with (
                torch.serialization.safe_globals([*allowed, *stand_ins]),
                warnings.catch_warnings(action="ignore"),
                path.open("rb") as file,
            ):
                saved = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if not (found := re.search(r"GLOBAL (\S+)", str(error))):
                raise
            name = found[1]
            is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper() and not name.startswith("subprocess.")
            if not (is_class or PLAIN.fullmatch(name)) or name in replaced or len(replaced) == MAX_CLASSES:
                raise _refusal(path, name) from None
            replaced.append(name)
            continue
        if replaced and isinstance(saved, OrderedDict) and not saved:
            raise _refusal(path, f"model ({replaced[0]})" if hasattr(saved, "_modules") else replaced[0])
        return saved


def load_array_pickle(path: Path) -> Any:
    """What pickle.dump wrote, if it is only NumPy arrays in plain containers, as CIFAR's batches are."""
    allowed = _numpy_globals() | {"_codecs.encode": codecs.encode, "collections.OrderedDict": OrderedDict}

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in allowed:
                raise _refusal(path, f"{module}.{name}")
            return allowed[f"{module}.{name}"]

    with path.open("rb") as file:
        return Restricted(file, encoding="latin1").load()
