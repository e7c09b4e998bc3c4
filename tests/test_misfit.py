"""The preflight stops a model that is fed wrongly, and only such a model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import zoo
from harness import InputError, evaluate
from harness.data import load_data
from harness.layers import Normalize
from harness.misfit import find_misfit
from tests.subjects import SHARED, needs_shared
from zoo.adapters import ChannelsLast
from zoo.card import CARD_FILE, Card

CIFAR = SHARED / "data/cifar10-test-1000.npz"


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


@needs_shared
@pytest.mark.parametrize(
    ("first", "words"),
    [
        (Applied(lambda x: 0.225 * x + 0.45), r"normalization \(--mean 0.4"),
        (Applied(lambda x: (x + 1) / 2), "--mean 0.5 --std 0.5"),
        (Applied(lambda x: x / 255), "up to 255"),
        (Applied(lambda x: x.flip(1)), "BGR"),
        (Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), "ImageNet.*normalized twice"),
    ],
)
def test_a_wrong_normalization_is_named(first, words):
    model, data = nn.Sequential(first, zoo.load("fast")), load_data(CIFAR, n=300)
    with pytest.raises(InputError, match=words):
        evaluate(model, data, protocol="fgsm")


@needs_shared
@pytest.mark.parametrize("name", ["fast", "ibp"])
def test_a_healthy_model_passes_for_few_passes(name):
    model, data, passes = zoo.load(name), load_data(CIFAR, n=200), []

    def classify(images):
        passes.append(len(images))
        return model(images).argmax(1) if images.shape[1] == 3 else torch.full((len(images),), -1)

    assert find_misfit(data, model(data.images(torch.arange(200))).argmax(1), classify) is None
    assert sum(passes) < 700


@needs_shared
def test_a_change_that_only_favours_the_classes_at_hand_is_no_remedy():
    """Any model takes faint images for birds or deer."""
    model, data = zoo.load("free"), load_data(CIFAR)
    data = data[torch.isin(data.labels, torch.tensor([2, 4]))]
    assert evaluate(model, data, eps=0, protocol="fgsm").flags == []


def test_a_colour_model_on_grey_images_is_told_so():
    model = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten())
    with pytest.raises(InputError, match="images are grey"):
        evaluate(model, torch.rand(2, 1, 4, 4), [0, 1])


def test_a_data_set_that_calls_itself_the_training_split_is_flagged():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    dataset = TensorDataset(torch.rand(4, 1, 2, 2), torch.arange(4) % 2)
    dataset.train = True
    flags = [evaluate(model, data, protocol="fgsm").flags for data in (DataLoader(dataset), Subset(dataset, [0, 1]))]
    assert flags == [["training-images"], []]


def test_a_claim_that_holds_lets_the_run_go_on():
    images = torch.linspace(0, 1, 40).view(40, 1, 1, 1)
    model, labels = Applied(lambda x: torch.cat([-x, x], 1).flatten(1)), (images > 0.5).flatten()
    with pytest.raises(InputError, match=r"normalization.*--claimed-accuracy 52%"):
        evaluate(model, images, labels, protocol="fgsm")
    assert evaluate(model, images, labels, protocol="fgsm", claimed_accuracy=0.52).clean_accuracy == 21 / 40


@pytest.mark.parametrize("first", [nn.Identity(), nn.Linear(3, 3)])
def test_a_model_for_nhwc_is_told_from_one_for_nchw(first):
    torch.manual_seed(0)
    model, images = nn.Sequential(first, nn.Flatten(), nn.Linear(108, 4, bias=False)), torch.rand(40, 6, 6, 3)
    model[2].weight.data -= model[2].weight.data.view(4, 36, 3).mean(1).repeat(1, 36)
    labels = model(images).argmax(1)
    with pytest.raises(InputError, match="--channels-last"):
        evaluate(model, images, labels, protocol="fgsm")
    assert evaluate(nn.Sequential(ChannelsLast(), model), images, labels, protocol="fgsm").clean_accuracy == 1


def test_a_trained_model_takes_no_second_normalization(cli, trained):
    assert cli("evaluate", trained("plain"), "--data", "digits", "--mean", 0.5, "--std", 0.5).refused("normalization")


def test_training_images_are_flagged(cli, trained, digits, digits_train):
    def flagged(model, data, *options):
        outcome = cli("evaluate", model, "--data", data, "--protocol", "fgsm", "--json", *options)
        return "training-images" in outcome.json["flags"]

    for name, data in {"mine": digits_train, "part": digits_train[500:600], "new": digits, "train": digits}.items():
        np.savez(name, x=data.pixels, y=data.labels)
    folder = trained("plain")
    assert [flagged(folder, f"{name}.npz") for name in ("part", "new", "train")] == [True, False, True]
    assert (
        "training-images"
        in evaluate(zoo.load(folder), digits_train.pixels[:50], digits_train.labels[:50], protocol="fgsm").flags
    )

    card = Card.read(folder / CARD_FILE)
    Path("model.py").write_text(
        f"import zoo\ndef build(): return zoo.architectures.build({card.recipe.architecture!r}, (1, 8, 8), 10)"
    )
    assert flagged("model.py:build", "part.npz", "--weights", folder / "weights.safetensors")

    without_list = card.model_copy(update={"seen": None, "data": load_data("mine.npz", "train").info})
    without_list.write(shutil.copytree(folder, Path("old")) / CARD_FILE)
    assert [flagged("old", f"{name}.npz", "--n", 50) for name in ("mine", "new")] == [True, False]
