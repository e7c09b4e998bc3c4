"""Everything that determines a training run."""

import math
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from harness.storage import Frozen
from harness.threat import Threat, parse_eps

Share = Annotated[float, Field(ge=0, lt=1)]
# (progress from 0 to 1, value); for the learning rate, the value is a share of its peak
Schedule = tuple[tuple[float, float], ...]
MOMENTUM = 0.9
# Left out of a run's identity while they have their defaults, so that a run which began without them resumes.
LATER_FIELDS = (
    "revision",
    "attack_adam_drop",
    "normalize",
    "norm_momentum",
    "momentum",
    "average_statistics",
    "crop_padding",
    "labelled",
    "pretrained_generator",
    "check_every",
)


class Recipe(Frozen):
    name: str
    scale: str
    seed: int = 0
    revision: PositiveInt = 1  # raised when a defense's step changes, so that earlier runs do not pass for it

    defense: str
    settings: dict[str, Any] = Field(default_factory=dict)  # the defense's own
    norm: str = "Linf"
    eps: Annotated[float, BeforeValidator(parse_eps)]
    attack_steps: PositiveInt = 10
    attack_step_size: PositiveFloat = 0.25  # in radii
    attack_adam: float = 0.0  # above 0, the attack takes Adam steps at this rate
    attack_adam_drop: PositiveFloat = 0.1  # the factor on that rate in the second half of the steps
    attack_statistics: Literal["running", "batch"] = "running"  # BatchNorm's; attacks never update them

    architecture: str
    activation: str = "relu"
    normalize: Literal["channels", "image"] | None = None  # in place of the architecture's own, if it has one
    norm_momentum: float = Field(default=0.1, gt=0, le=1)  # BatchNorm's
    phases: NonNegativeInt = 0  # phase-shifted heads
    parents: tuple[str, ...] = ()
    start_from: str | None = None

    epochs: NonNegativeInt
    epoch_size: PositiveInt | None = None  # examples; by default as many as the training set has
    batch_size: PositiveInt = 128
    optimizer: Literal["sgd", "nesterov", "adam", "muon"] = "sgd"
    lr: float = Field(ge=0)
    schedule: Schedule = Field(min_length=2)
    cosine: bool = False  # falling parts of the schedule follow a cosine
    momentum: Schedule = Field(default=((0.0, MOMENTUM), (1.0, MOMENTUM)), min_length=2)  # SGD's
    weight_decay: float = Field(default=5e-4, ge=0)
    decay_norms: bool = True
    clip: PositiveFloat | None = None
    averaging: Share = 0.0
    average_statistics: bool = False  # BatchNorm's are averaged too, and not taken from the live network
    mixed_precision: bool = True
    compile: bool = True  # on CUDA

    crop: NonNegativeInt = 4
    crop_padding: Literal["zeros", "edge"] = "zeros"
    flip: bool = True
    mirror: bool = False  # with `flip`, the finished model averages over each image and its mirror image
    mix: Literal["mixup", "cutmix", "cutout"] | None = None
    label_smoothing: Share = 0.0
    train_size: PositiveInt | None = None
    held_back: Share = 0.0  # share of the training set whose labels are not used
    labelled: PositiveInt | None = None  # the same as a count of those that are; it also sets an epoch's length

    pool: str | None = None  # a file, or the name of a published pool
    pool_kind: Literal["real", "synthetic"] = "real"  # of that file
    pool_share: Share = 0.0
    generator: Literal["ddpm", "edm"] | None = None  # makes the pool where no file is given
    pool_size: PositiveInt = 1000
    generator_steps: PositiveInt = 1000
    pretrained_generator: bool = True  # `ddpm` samples the public model, where the data is CIFAR-10
    labeller: str | None = None

    validation: PositiveInt = 1000
    monitor: PositiveInt = 256  # examples of each split that are attacked after each epoch
    check_every: PositiveInt = 1  # epochs between those checks, each of which also saves the run
    select: Literal["best", "last"] = "best"
    stop_on_collapse: bool = False
    certify: bool = False
    half_weights: bool = False

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        _ = self.threat
        if self.pool_share and not (self.pool or self.generator or self.held_back or self.labelled):
            raise ValueError("pool_share needs a pool, a generator or held_back labels")
        if self.pool and not self.pool_share:
            raise ValueError("a pool needs a pool_share above 0")
        if self.held_back and self.labelled:
            raise ValueError("give held_back or labelled, not both")
        if not all(0 <= value < 1 for _, value in self.momentum):
            raise ValueError("momentum must be 0 or more, and below 1")
        if self.mirror and (self.phases or self.certify):
            raise ValueError("mirror goes with neither phases nor certify")
        return self

    @property
    def threat(self) -> Threat:
        return Threat.parse(self.norm, self.eps)

    @property
    def identity(self) -> str:
        """All that decides the course of training, in which `mirror` plays no part."""
        unused = {name for name in LATER_FIELDS if getattr(self, name) == type(self).model_fields[name].default}
        return self.model_dump_json(exclude={"mirror", *unused})

    @property
    def outcome(self) -> dict[str, Any]:
        """All that decides the finished model, in which `compile` plays no part."""
        return self.model_dump(mode="json", exclude={"compile"})

    @property
    def needs(self) -> list[str]:
        """The recipes that must be trained first."""
        labeller = self.labeller if self.pool_share else None
        return [name for name in dict.fromkeys((*self.parents, self.start_from, labeller)) if name]

    def learning_rate(self, progress: float) -> float:
        return self.lr * _along(self.schedule, progress, cosine_down=self.cosine, cosine_up=False)

    def momentum_at(self, progress: float) -> float:
        return _along(self.momentum, progress, cosine_down=self.cosine, cosine_up=self.cosine)


def _along(schedule: Schedule, progress: float, cosine_down: bool, cosine_up: bool) -> float:
    for (start, first), (end, last) in pairwise(schedule):
        if start <= progress < end:
            along = (progress - start) / (end - start)
            if cosine_down if last < first else cosine_up:
                along = (1 - math.cos(math.pi * along)) / 2
            return first + (last - first) * along
    return schedule[-1][1]


def peak_at(progress: float) -> Schedule:
    return (0, 0), (progress, 1), (1, 0)


def dip_at(progress: float, high: float = 0.9, low: float = 0.8) -> Schedule:
    """The momentum of torch's cyclic schedulers, which is lowest where the rate peaks."""
    return (0, high), (progress, low), (1, high)


def drops_at(epochs: int, *drops: float, by: float = 0.1) -> Schedule:
    edges = (0, *(epoch / epochs for epoch in drops), 1)
    return tuple((edge, by**level) for level, span in enumerate(pairwise(edges)) for edge in span)
