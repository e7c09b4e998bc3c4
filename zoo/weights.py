"""Weights as people save them, loaded strictly and without running code."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from harness.errors import InputError
from harness.torch_files import load_torch_file

MAX_WEIGHTS_BYTES = 64 * 2**30
WRAPPERS = ("module", "model", "_orig_mod", "net")

State = dict[str, Tensor]


def _states(saved: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, State]]:
    """Every mapping of names to tensors in a checkpoint, with its dotted key."""
    if isinstance(saved, Mapping) and depth < 4:
        if tensors := {
            name: value for name, value in saved.items() if isinstance(name, str) and isinstance(value, Tensor)
        }:
            yield key, tensors
        for name, value in saved.items():
            yield from _states(value, f"{key}.{name}".removeprefix("."), depth + 1)


def _bare(name: str) -> str:
    """A name without the wrappers of DataParallel, torch.compile and training frameworks."""
    parts = [part for part in name.split(".") if part != "_orig_mod"]
    while len(parts) > 1 and parts[0] in WRAPPERS:
        del parts[0]
    return ".".join(parts)


def _renamed(state: State, wanted: Mapping[str, Tensor]) -> State:
    if state.keys() <= wanted.keys():
        return state
    own = {_bare(name): name for name in wanted}
    renamed = {own.get(_bare(name), name): tensor for name, tensor in state.items()}
    # Two names that differ only by a wrapper are two networks.
    return renamed if len(renamed) == len(state) and len(own) == len(wanted) else state


def _candidates(saved: Any, wanted: Mapping[str, Tensor]) -> dict[str, State]:
    """Possible state dicts by key. One dict may hold several networks under prefixes, as Lightning's do with an EMA."""
    found: dict[str, State] = {}
    for key, state in _states(saved):
        parts: dict[str, State] = {}
        for name, tensor in state.items():
            prefix, _, rest = name.partition(".")
            parts.setdefault(prefix, {})[rest] = tensor
        whole = {
            f"{key}.{prefix}".removeprefix("."): renamed
            for prefix, part in parts.items()
            if _required(wanted) <= (renamed := _renamed(part, wanted)).keys()
        }
        found |= whole if len(whole) > 1 else {key: _renamed(state, wanted)}
    return found


def _required(wanted: Mapping[str, Tensor]) -> set[str]:
    return {name for name in wanted if not name.endswith("num_batches_tracked")}


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def load_weights(model: nn.Module, path: Path, key: str | None = None, optional: frozenset[str] = frozenset()) -> None:
    """`key` chooses among several state dicts in one file. Tensors named in `optional` may be absent or unused."""
    wanted = model.state_dict()
    candidates = _candidates(load_torch_file(path, MAX_WEIGHTS_BYTES), wanted)
    if not candidates:
        raise InputError(f"{path} holds no state dict")
    fitting = [name for name, state in candidates.items() if state.keys() & wanted.keys()]
    if key is None and len(fitting) > 1:
        raise InputError(
            f"{path} holds several sets of weights ({', '.join(name or '.' for name in fitting)}); "
            f"choose one with --weights-key"
        )
    if key is None:
        key = fitting[0] if fitting else max(candidates, key=lambda name: len(candidates[name]))
    named = [name for name in candidates if key.strip(".") in (name, name.partition(".")[0], name.rpartition(".")[2])]
    if key.strip(".") not in candidates and len(named) != 1:
        raise InputError(
            f"{path} has no weights under the key {key!r}; it has {', '.join(name or '.' for name in candidates)}"
        )
    state = candidates.get(key.strip(".")) or candidates[named[0]]

    missing, unexpected = _required(wanted) - state.keys() - optional, state.keys() - wanted.keys() - optional
    if missing or unexpected:
        problems = [
            f"{what} {_some(names)}"
            for what, names in (("it lacks", missing), ("the model has no", unexpected))
            if names
        ]
        raise InputError(f"{path} does not fit the model: {'; '.join(problems)}")
    for name in wanted.keys() & state.keys():
        if state[name].shape != wanted[name].shape:
            raise InputError(
                f"{path} does not fit the model: {name} has shape {tuple(state[name].shape)}, where the model has "
                f"{tuple(wanted[name].shape)}; check the architecture and the number of classes"
            )
    model.load_state_dict({name: state.get(name, tensor) for name, tensor in wanted.items()})
