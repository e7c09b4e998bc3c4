"""How to rebuild a model: what the user types, and what an entry stores."""

from harness.storage import Frozen


class ModelSpec(Frozen):
    model: str
    weights: str | None = None
    weights_key: str | None = None
    sha256: str | None = None  # of the weights file
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    activation: str | None = None

    @property
    def runs_code(self) -> bool:
        return ".py:" in self.model

    def arguments(self) -> list[str]:
        """The same, for the command line."""
        words = [self.model]
        for name, value in self.model_dump(exclude={"model"}, exclude_none=True).items():
            words += [f"--{name.replace('_', '-')}", ",".join(map(str, value)) if isinstance(value, tuple) else value]
        return words
