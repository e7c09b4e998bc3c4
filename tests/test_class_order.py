"""Labels are numbered as the model's outputs are, or the run is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from harness.data import load_data
from harness.data.classes import numbered_like, read_class_names

# It reads its answer from the first pixel, which `folders` sets to the output that the class should have.
ORACLE = """
import torch
class Oracle(torch.nn.Module):
    def forward(self, x):
        return -(255 * x[:, 0, 0, :1] - 10 * torch.arange({})).abs()
"""


def folders(root, outputs, each=2):
    for name, output in outputs.items():
        Path(root, name).mkdir(parents=True)
        for number in range(each):
            Image.fromarray(np.array([[10 * output, number]], np.uint8)).save(Path(root, name, f"{number}.png"))


@pytest.fixture
def run(cli):
    def call(classes, *options, data="set"):
        Path("model.py").write_text(ORACLE.format(classes))
        return cli("evaluate", "model.py:Oracle", "--data", data, "--protocol", "fgsm", "--eps", 0, "--json", *options)

    return call


def test_folders_are_numbered_as_image_folder_does(run):
    folders("set", {name: place for place, name in enumerate(sorted(map(str, range(12))))})
    assert list(load_data("set").names) == ImageFolder("set").classes
    assert run(12).json["clean_accuracy"] == 1


def test_folders_named_by_label_can_say_so_and_are_told_to(run):
    folders("set", {str(label): label for label in range(12)}, each=1)
    assert run(12).refused("--class-names numbers")
    assert run(12, "--class-names", "numbers").json["clean_accuracy"] == 1


def test_a_missing_folder_shifts_nothing(run):
    folders("set", {"0": 0, "1": 1, "8": 8, "9": 9})
    assert run(10).refused("--classes 10")
    assert run(10, "--classes", 10).json["clean_accuracy"] == 1
    assert run(12, "--classes", 12).refused("--class-names")
    folders("pets/val", {"cat": 0, "fish": 2})
    assert run(3, "--classes", 3, data="pets").refused("--class-names")
    folders("pets/train", {"cat": 0, "dog": 1, "fish": 2})
    assert [run(3, data=data).json["clean_accuracy"] for data in ("pets", "pets/val")] == [1, 1]


def test_another_order_is_noticed_and_can_be_stated(run, cli):
    folders("set", {"ant": 0, "bee": 2, "cow": 1}, each=10)
    assert run(3).refused("another order: the model takes 'bee' for its class 2")
    assert run(3, "--class-names", "ant,cow,wasp").refused("'bee'")
    assert run(3, "--class-names", "Ant, Cow, Bee", "--out", "baseline").json["clean_accuracy"] == 1
    assert cli("check", "model.py:Oracle", "--baseline", "baseline", "--data", "set").status == 0


def test_the_order_can_be_stated_for_arrays(run):
    np.savez("set.npz", x=np.array([20, 0, 10], np.uint8).reshape(3, 1, 1, 1), y=[0, 1, 2])
    assert run(3, "--class-names", "1,2,0", data="set.npz").json["clean_accuracy"] == 1


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffdog\r\ncat \r\n\r\n",
        "dog,cat\n",
        json.dumps(["dog", "cat"]),
        json.dumps({"cat": 1, "dog": 0}),
        json.dumps({"1": "cat", "0": "dog"}),
    ],
)
def test_class_names_from_a_file(content):
    Path("names").write_bytes(content.encode())
    assert read_class_names("names") == ("dog", "cat")


def test_the_models_own_names_decide():
    folders("set", {"golden_retriever": 0, "tabby": 0}, each=1)
    data = load_data("set")
    assert numbered_like(data, ["tabby, tabby cat", "ant", "Golden Retriever"], None).labels.tolist() == [2, 0]
    for names in ["Katze", "Hund"], ["tabby", "dog"], ["tabby, cat", "tabby, moth", "golden retriever"]:
        with pytest.raises(ValueError, match="--class-names"):
            numbered_like(data, names, None)
