"""Measures the robustness of any classifier. It knows no defense, so it can favour none."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from harness.errors import InputError

if TYPE_CHECKING:
    from harness.diagnosis import diagnose
    from harness.evaluation import evaluate
    from harness.threat_sets import evaluate_curve, evaluate_union

__all__ = ["InputError", "diagnose", "evaluate", "evaluate_curve", "evaluate_union"]

_HOMES = {
    "diagnose": "diagnosis",
    "evaluate": "evaluation",
    "evaluate_curve": "threat_sets",
    "evaluate_union": "threat_sets",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that reading a record does not import torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(f"harness.{_HOMES[name]}"), name)
