"""The parts of a figure like the review's Figure 1. Pictures are data URIs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Seen:
    picture: str
    label: str
    confidence: float


@dataclass(frozen=True)
class Example:
    index: int
    clean: Seen
    perturbation: str
    gain: float  # by which the perturbation's picture is magnified
    adversarial: Seen
