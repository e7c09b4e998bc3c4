"""torchvision's classifiers."""

from functools import partial
from pathlib import Path

from torch import nn
from torchvision import models

from harness.resizing import Resizing
from zoo.libraries.common import LibraryModel, class_names, fine_tuned

FIXED_SIZE = ("vit_", "maxvit_")
# With pretrained weights these rescale their input once more, which no state dict shows. Their side heads only train.
INCEPTIONS = ("googlenet", "inception_v3")
INCEPTION_SETTINGS = {"transform_input": True, "aux_logits": False, "init_weights": False}
SIDE_HEADS = r"(aux\d|AuxLogits)\..*"


def describe(member: str, own_weights: bool) -> LibraryModel:
    """`member` is NAME, or NAME.WEIGHTS as in resnet50.IMAGENET1K_V1."""
    name, _, variant = member.lower().partition(".")
    pretrained = models.get_model_weights(name)[variant.upper() or "DEFAULT"]
    steps = pretrained.transforms()
    (scaled,), (size,) = steps.resize_size, steps.crop_size

    def build(weights: Path | None, key: str | None) -> nn.Module:
        if weights is None:
            model: nn.Module = models.get_model(name, weights=pretrained)
            return model
        settings = INCEPTION_SETTINGS if name in INCEPTIONS else {"image_size": size} if name[:4] == "vit_" else {}
        return fine_tuned(partial(models.get_model, name, **settings), weights, key, SIDE_HEADS)

    return LibraryModel(
        build,
        (tuple(steps.mean), tuple(steps.std)),
        Resizing(scaled=scaled, size=(size, size), interpolation=steps.interpolation.value),
        size_known=own_weights or name.startswith(FIXED_SIZE),
        names=class_names(pretrained.meta["categories"]) if own_weights else (),
    )
