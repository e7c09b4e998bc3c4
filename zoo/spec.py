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
    class_names: str | None = None
    resize: bool | None = None  # to a library model's own size; by default, where its weights are known to need it
    channels_last: bool | None = None

    @property
    def runs_code(self) -> bool:
        return ".py:" in self.model

    def arguments(self) -> list[str]:
        """The same, for the command line."""
        words = [self.model]
        for name, value in self.model_dump(exclude={"model"}, exclude_none=True).items():
            option = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{option}" if value else f"--no-{option}")
            else:
                words += [f"--{option}", ",".join(map(str, value)) if isinstance(value, tuple) else value]
        return words

    def as_released(self) -> "ModelSpec":
        """What this meant in an entry of format 2 or less: a library resized nothing, nor normalized for --weights."""
        if not self.model.startswith(("timm:", "torchvision:")):
            return self
        raw = {"mean": (0.0,), "std": (1.0,)} if self.weights and self.mean is None else {}
        return self.model_copy(update={"resize": False, **raw})
