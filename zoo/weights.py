"""Weights as people save them, loaded strictly and without running code."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from harness.errors import InputError
from harness.pickles import RESAVE
from harness.torch_files import load_torch_file

MAX_WEIGHTS_BYTES = 64 * 2**30
WRAPPERS = ("module", "model", "_orig_mod", "net")
# What training code keeps beside a network, and plays no part in its answers.
BOOKKEEPING = re.compile(
    r"(\w+_)?(criteri(on|a)|loss(es)?|metrics?|acc|accuracy|f1|class_weights?)(_\w+)?(\..*)?"
    r"|n_averaged|num_updates|decay|initted|step|epoch|(.*\.)?total_(ops|params)"
)
STATISTIC = re.compile(r"(?:\w+\.)*?(?:(?:\w*norm\w*|0)\.)?(?:new_|pixel_|image_|input_)?(mean|mu|std|sigma)")

State = dict[str, Tensor]
Statistics = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class Weights:
    """One network's tensors in a checkpoint, under the model's own names."""

    state: State
    beside: State  # the other tensors of the same state dict


def _states(saved: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, State]]:
    """Every mapping of names to tensors in a checkpoint, with its dotted key."""
    if isinstance(saved, list | tuple) and not depth:
        saved = dict(enumerate(saved))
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


def _candidates(saved: Any, wanted: Mapping[str, Tensor]) -> dict[str, Weights]:
    """Possible weights by key. One dict may hold networks under prefixes, as Lightning's do."""
    found: dict[str, Weights] = {}
    for key, state in _states(saved):
        parts = {
            prefix: part
            for prefix in _prefixes(state, wanted)
            if _required(wanted) <= (part := _renamed(_under(prefix, state), wanted)).keys()
        }
        if not parts or "" in parts:
            found[key] = Weights(_renamed(state, wanted), {})
            continue
        beside = {name: tensor for name, tensor in state.items() if not name.startswith(tuple(parts))}
        found |= {f"{key}.{prefix}".strip("."): Weights(part, beside) for prefix, part in parts.items()}
    return found


def _prefixes(state: State, wanted: Mapping[str, Tensor]) -> list[str]:
    """What stands before the model's first name, wherever that comes up."""
    if state.keys() >= _required(wanted):
        return [""]
    first = "." + _bare(min(_required(wanted)))
    return [name[: 1 - len(first)] for name in state if f".{name}".endswith(first)]


def _under(prefix: str, state: State) -> State:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _required(wanted: Mapping[str, Tensor]) -> set[str]:
    return {name for name in wanted if not name.endswith("num_batches_tracked")}


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _same(first: State, second: State) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def find_weights(saved: Any, wanted: Mapping[str, Tensor], key: str | None, path: Path) -> Weights:
    """`key` chooses among several sets of weights, by any part of their dotted keys."""
    candidates = _candidates(saved, wanted)
    if not candidates:
        values = saved.values() if isinstance(saved, Mapping) else ()
        if any(hasattr(value, "_modules") for value in values):
            raise InputError(f"{path} holds a pickled model, and loading it could run code; {RESAVE}")
        raise InputError(f"{path} holds no state dict")
    names = list(candidates)
    if key is not None:
        key = key.strip(".")
        ways = (lambda name: name == key, lambda name: name.endswith(f".{key}"), lambda name: f".{key}." in f".{name}.")
        if not (names := next(filter(None, (list(filter(way, candidates)) for way in ways)), [])):
            raise InputError(f"{path} has no weights under the key {key!r}; it has {_keys(list(candidates))}")
    fitting = [name for name in names if candidates[name].state.keys() & wanted.keys()]
    if not all(_same(candidates[fitting[0]].state, candidates[name].state) for name in fitting[1:]):
        raise InputError(f"{path} holds several sets of weights ({_keys(fitting)}); choose one with --weights-key")
    chosen = fitting[0] if fitting else max(names, key=lambda name: len(candidates[name].state))
    weights = candidates[chosen]
    others = {name for name in weights.beside if not (_is_bookkeeping(name) or STATISTIC.fullmatch(name))}
    if others and not (key and f".{chosen}".endswith(f".{key}")):
        raise InputError(
            f"{path} does not fit the model: the model has no {_some(others)}; "
            f"if they play no part in it, take only its own weights with --weights-key {chosen}"
        )
    return weights


def largest_state(saved: Any, key: str | None, path: Path) -> State:
    """For a library that matches the names itself."""
    state = max((state for _, state in _states(saved)), key=len, default={})
    return {_bare(name): tensor for name, tensor in find_weights(saved, state, key, path).state.items()}


def _keys(names: list[str]) -> str:
    return ", ".join(name or "." for name in names)


def _is_bookkeeping(name: str) -> bool:
    return bool(BOOKKEEPING.fullmatch(_bare(name)))


def stored_statistics(weights: Weights) -> Statistics | None:
    """The normalization that a checkpoint keeps beside its network, as MadryLab's do."""
    found: dict[bool, set[tuple[float, ...]]] = {True: set(), False: set()}
    for name, tensor in weights.beside.items():
        if match := STATISTIC.fullmatch(name):
            found[match[1] in ("mean", "mu")].add(tuple(tensor.flatten().tolist()))
    if not any(found.values()):
        return None
    if len(found[True]) != 1 or len(found[False]) != 1:
        raise InputError("the checkpoint keeps no single normalization beside its network; give --mean and --std")
    return found[True].pop(), found[False].pop()


def read_checkpoint(path: Path) -> Any:
    return load_torch_file(path, MAX_WEIGHTS_BYTES)


def load_weights(model: nn.Module, path: Path, key: str | None = None) -> Weights:
    weights = find_weights(read_checkpoint(path), model.state_dict(), key, path)
    load_strictly(model, weights.state, path)
    return weights


def load_strictly(model: nn.Module, state: State, path: Path, optional: str = "") -> None:
    """Tensors whose names match the pattern `optional` may be absent or unused."""
    wanted = model.state_dict(keep_vars=True)
    # Safetensors keeps a tensor that has several names under one of them.
    by_identity = {id(wanted[name]): state[name] for name in wanted.keys() & state.keys()}
    state = {name: by_identity[id(own)] for name, own in wanted.items() if id(own) in by_identity} | state
    unused = {name for name in state.keys() - wanted.keys() if not _is_bookkeeping(name)}
    problems = [
        f"{what} {_some(strict)}"
        for what, names in (("it lacks", _required(wanted) - state.keys()), ("the model has no", unused))
        if (strict := {name for name in names if not re.fullmatch(optional, name)})
    ]
    if problems:
        raise InputError(f"{path} does not fit the model: {'; '.join(problems)}")
    for name in wanted.keys() & state.keys():
        if not is_lazy(wanted[name]) and state[name].shape != wanted[name].shape:
            raise InputError(
                f"{path} does not fit the model: {name} has shape {tuple(state[name].shape)}, where the model has "
                f"{tuple(wanted[name].shape)}; check the architecture and the number of classes"
            )
    model.load_state_dict({name: state.get(name, tensor) for name, tensor in wanted.items()})
