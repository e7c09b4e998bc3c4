"""The threat model: a norm and a radius."""

import math
from typing import Literal, Self

from pydantic import Field

from harness.errors import InputError, lookup
from harness.storage import Frozen

Norm = Literal["Linf", "L2", "L1"]
NORMS: dict[str, Norm] = {"Linf": "Linf", "L2": "L2", "L1": "L1"}


def parse_eps(eps: float | str) -> float:
    """A radius from a number, or from text such as `8/255`."""
    numerator, slash, denominator = eps.partition("/") if isinstance(eps, str) else (eps, "", "")
    try:
        value = float(numerator) / (float(denominator) if slash else 1)
    except (TypeError, ValueError, ZeroDivisionError):
        raise InputError(f"eps {eps!r} is neither a number nor a fraction such as 8/255") from None
    if not math.isfinite(value) or value < 0:
        raise InputError(f"eps must be finite and not negative, but is {eps}")
    return value


class Threat(Frozen):
    norm: Norm
    eps: float = Field(ge=0)

    @classmethod
    def parse(cls, norm: str, eps: float | str) -> Self:
        threat = cls(norm=lookup(NORMS, str(norm).strip().capitalize(), "norm"), eps=parse_eps(eps))
        if threat.norm == "Linf":
            threat.check_fits(pixels=1)
        return threat

    def check_fits(self, pixels: int) -> None:
        diagonal = {"Linf": 1, "L2": math.sqrt(pixels), "L1": pixels}[self.norm]
        if self.eps >= diagonal:
            raise InputError(
                f"eps {self.eps:g} covers the whole [0, 1] box in {self.norm}; did you mean {self.eps:g}/255?"
            )

    @property
    def eps_text(self) -> str:
        """Text that parses back to exactly this radius."""
        levels = round(self.eps * 255, 3)
        plain = repr(self.eps).removesuffix(".0")
        return f"{levels:g}/255" if len(plain) > 8 and levels / 255 == self.eps else plain

    @property
    def slug(self) -> str:
        return f"{self.norm}-{self.eps_text.replace('/', 'of')}"

    def __str__(self) -> str:
        return f"{self.norm} {self.eps_text}"
