"""Which path the adaptive protocol took, and why."""

from typing import Literal

from harness.storage import Frozen


class Evidence(Frozen):
    path: Literal["short", "full", "unmasking"]
    reason: str
    measured: dict[str, float]
