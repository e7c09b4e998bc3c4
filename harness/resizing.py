"""How images are brought to the size that a model takes."""

from typing import Literal, Self

from harness.storage import Frozen

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]


class Resizing(Frozen):
    """Scale, then crop the centre."""

    scaled: int | tuple[int, int]  # the shorter side, or height and width
    size: tuple[int, int]
    interpolation: Interpolation = "bilinear"
    # Libraries differ in where an odd margin puts the crop.
    crop_rounds_down: bool = False

    @classmethod
    def usual(cls, size: int) -> Self:
        """ImageNet's customary 256 and 224, in proportion."""
        return cls(scaled=round(size * 256 / 224), size=(size, size))

    def to(self, size: int) -> Self:
        """The same steps, in proportion, for another size."""
        if isinstance(self.scaled, int):
            scaled: int | tuple[int, int] = self.scaled * size // self.size[0]
        else:
            scaled = self.scaled[0] * size // self.size[0], self.scaled[1] * size // self.size[1]
        return self.model_copy(update={"scaled": scaled, "size": (size, size)})

    def scaled_size(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.scaled, int):
            return self.scaled
        shorter = min(height, width)
        return self.scaled * height // shorter, self.scaled * width // shorter

    def corner(self, height: int, width: int) -> tuple[int, int]:
        """The top and left of the crop in a scaled image."""
        whole = int if self.crop_rounds_down else round
        return whole((height - self.size[0]) / 2), whole((width - self.size[1]) / 2)

    def __str__(self) -> str:
        height, width = self.size
        crop = f"centre crop of {height}" + (f"x{width}" if width != height else "")
        if isinstance(self.scaled, int):
            return f"shorter side resized to {self.scaled} ({self.interpolation}), {crop}"
        resized = f"resized to {self.scaled[0]}x{self.scaled[1]} ({self.interpolation})"
        return resized if self.scaled == self.size else f"{resized}, {crop}"
