"""Produces classifiers: one trainer, and a recipe for each defense."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo.batches import Batch
    from zoo.defense import Defense
    from zoo.models import load
    from zoo.training import train

__all__ = ["Batch", "Defense", "load", "train"]

_HOMES = {"Batch": "batches", "Defense": "defense", "load": "models", "train": "training"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that listing recipes does not import torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'zoo' has no attribute {name!r}")
    return getattr(import_module(f"zoo.{_HOMES[name]}"), name)
