"""For weights that may have been trained at the data's size, or at the one to which `enlarged` resizes."""

import torch
from torch import Tensor, nn

from harness.data import Data
from harness.engine import Engine, Meter
from harness.errors import InputError
from harness.misfit import Classify, accuracy_if_better, clearly_more, predictions_of
from harness.subject import as_logits, device_of

SAMPLE = 128


def _classifier(net: nn.Module) -> Classify:
    engine = Engine(lambda images: as_logits(net(images)), Meter(batch_size=8))
    return lambda images: predictions_of(engine, images.to(device_of(net)))


def _sample(data: Data) -> tuple[Data, Tensor]:
    sample = data[data.keys.argsort(stable=True)[:SAMPLE]]
    return sample, sample.images(torch.arange(len(sample)))


def needs_own_size(model: nn.Module, enlarged: nn.Module, data: Data) -> bool:
    sample, images = _sample(data)
    own, large = (_classifier(net)(images) == sample.labels for net in (model, enlarged))
    return clearly_more(large, own, errors=2)


def check_own_size(model: nn.Module, enlarged: nn.Module, data: Data) -> None:
    sample, images = _sample(data)
    predictions = _classifier(model)(images)
    if accuracy := accuracy_if_better(sample, predictions, _classifier(enlarged)):
        raise InputError(
            f"clean accuracy is about {(predictions == sample.labels).float().mean():.0%} at the data's own size, "
            f"but {accuracy:.0%} at that of the model's library; say --resize for that, or --no-resize"
        )
