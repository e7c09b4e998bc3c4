"""Adversarial images from elsewhere, judged like any attack's."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness.attacks.task import Task
from harness.data import IMAGE_KEYS, as_pixels, as_unit_range, find_key, read_arrays
from harness.engine import Engine
from harness.errors import InputError
from harness.rows import choose
from harness.run import Run

# An image per example, or images by position in the data.
Replay = Tensor | np.ndarray | Mapping[int, Tensor]


def by_position(replay: Replay) -> Mapping[int, Tensor]:
    return replay if isinstance(replay, Mapping) else dict(enumerate(as_pixels(replay)))


def read_images(path: Path) -> Tensor:
    stored = read_arrays(path)
    if isinstance(stored, Mapping):
        stored = stored[
            next(iter(stored)) if len(stored) == 1 else find_key(stored, ("adversarial", "x_adv", "adv", *IMAGE_KEYS))
        ]
    return as_pixels(stored)


def fingerprint(replay: Replay) -> str:
    digest = hashlib.sha256()
    images = by_position(replay)
    for index in sorted(images):
        digest.update(str(index).encode() + as_unit_range(images[index].detach().cpu()).numpy().tobytes())
    return digest.hexdigest()


def replay_on(run: Run, replay: Replay) -> None:
    """Images outside the ball are projected into it, so they count only if they still fool the model there."""
    images = by_position(replay)
    if not isinstance(replay, Mapping) and len(replay) != len(run.data):
        raise InputError(f"there are {len(replay)} adversarial images for {len(run.data)} examples")
    for index, image in images.items():
        if image.shape != run.data.shape or not 0 <= index < len(run.data):
            raise InputError(
                f"adversarial image {index} has shape {tuple(image.shape)}; "
                f"the data is {len(run.data)} images of {run.data.shape}"
            )

    def attack(_: Engine, task: Task) -> Tensor:
        given = torch.stack([as_unit_range(images[index]) for index in task.index.tolist()])
        given = given.to(task.ball.center.device).nan_to_num(0, 0, 0)
        return choose(task.ball.contains(given), given, task.ball.pull_inside(task.ball.project(given)))

    run.attack("replay", attack, run.judge.engine, torch.tensor(sorted(images), dtype=torch.long))
