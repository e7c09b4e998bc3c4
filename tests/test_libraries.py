"""A library's model is measured on what the library itself would feed it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import models
from torchvision.transforms.functional import to_tensor

from harness.data.pictures import resized
from harness.resizing import Resizing
from leaderboard.cli.subjects import open_data, open_model
from tests.subjects import save_as_timm_does
from zoo.adapters import Resize
from zoo.libraries.common import LibraryModel
from zoo.spec import ModelSpec

NOISE = np.random.default_rng(0).integers(0, 256, (4, 9, 9, 3), dtype=np.uint8)
SIZES = (57, 44), (45, 70), (47, 43), (61, 48)
PICTURES = [Image.fromarray(noise).resize(size) for noise, size in zip(NOISE, SIZES, strict=True)]


@pytest.fixture(autouse=True)
def _pictures():
    for number, picture in enumerate(PICTURES):
        folder = Path("set", ("cat", "dog")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"{number}.png")


def measured(model, source="set", image_size=None, **options):
    """What the network itself is given, its logits, and the data."""
    spec = ModelSpec(model=model, **options)
    data = open_data(spec, source, None, image_size, None)
    model = open_model(spec, data).model
    fed = model[:-1](data.images(torch.arange(len(data))))
    return fed, getattr(outputs := model[-1](fed), "logits", outputs), data


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x1_5", "efficientnet_b0"])
def test_fine_tuned_torchvision(name):
    torch.save(models.get_model(name, num_classes=2).state_dict(), "w.pt")
    transform = models.get_model_weights(name).DEFAULT.transforms()
    fed, logits, _ = measured(f"torchvision:{name}", weights="w.pt")
    torch.testing.assert_close(fed, torch.stack(list(map(transform, PICTURES))))
    assert logits.shape == (4, 2)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "mobilevit_xxs"])
def test_fine_tuned_timm(name):
    timm = pytest.importorskip("timm")
    if not timm.is_model(name):
        pytest.skip("needs a later timm")
    theirs = timm.create_model(name, num_classes=2).eval()
    torch.save(theirs.state_dict(), "w.pt")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    expected = theirs(torch.stack(list(map(transform, PICTURES))))
    spec = ModelSpec(model=f"timm:{name}", weights="w.pt")
    data = open_data(spec, "set", None, None, None)
    torch.testing.assert_close(open_model(spec, data).model(data.images(torch.arange(4))), expected)


def test_timms_saved_folder_brings_its_settings_and_names():
    timm = pytest.importorskip("timm")
    settings = {"input_size": (3, 32, 32), "mean": (0.2, 0.3, 0.4), "crop_mode": "squash", "crop_pct": 0.9}
    theirs = timm.create_model("mobilenetv3_small_050", num_classes=2, pretrained_cfg_overlay=settings).eval()
    save_as_timm_does(theirs, "saved", {"label_names": ["dog", "cat"]})
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    for model, weights in ("saved", None), ("timm:mobilenetv3_small_050", "saved/model.safetensors"):
        fed, logits, data = measured(model, weights=weights)
        torch.testing.assert_close(fed, torch.stack(list(map(transform, PICTURES))))
        torch.testing.assert_close(logits, theirs(fed))
        assert data.labels.tolist() == [1, 0, 1, 0]


def test_timms_folder_without_names_keeps_the_folders_order():
    timm = pytest.importorskip("timm")
    save_as_timm_does(timm.create_model("mobilenetv3_small_050", num_classes=2), "saved", safe=False)
    assert measured("saved")[2].labels.tolist() == [0, 1, 0, 1]


def saved_vit(kind="ViTImageProcessor", **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, patch_size=8, id2label={0: "dog", 1: "cat"}, **sizes)
    model = transformers.ViTForImageClassification(config).eval()
    processor = getattr(transformers, kind)(**(settings or {"size": {"height": 32, "width": 32}}))
    model.save_pretrained("saved", max_shard_size=4000)
    processor.save_pretrained("saved")
    return model, processor


CROP = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViTImageProcessor", {"size": CROP, "image_mean": [0.1, 0.2, 0.3]}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "crop_pct": 0.9}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "crop_pct": 0.73}),
        ("DeiTImageProcessor", {"size": {"height": 39, "width": 39}, "crop_size": CROP}),
        ("BitImageProcessor", {"size": {"shortest_edge": 35}, "crop_size": CROP}),
        ("LevitImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": CROP}),
        ("MobileViTImageProcessor", {"size": {"shortest_edge": 36}, "crop_size": CROP}),
    ],
)
def test_a_save_pretrained_folder(kind, settings):
    theirs, processor = saved_vit(kind, **settings)
    fed, logits, data = measured("saved")
    expected = torch.cat([processor(picture, return_tensors="pt")["pixel_values"] for picture in PICTURES])
    torch.testing.assert_close(fed, expected, atol=0.04, rtol=0)  # two levels of 255
    torch.testing.assert_close(logits, theirs(fed).logits)
    assert data.labels.tolist() == [1, 0, 1, 0]


def test_arrays_are_resized_inside_the_model_so_that_eps_keeps_its_meaning():
    _, processor = saved_vit()
    np.savez("set.npz", x=NOISE, y=[0, 1, 0, 1])
    fed, _, data = measured("saved", "set.npz")
    expected = processor([Image.fromarray(noise) for noise in NOISE], return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(fed, expected, atol=0.02, rtol=0)
    assert data.shape == (3, 9, 9)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_the_layer_resizes_as_pillow_does(interpolation):
    resizing = Resizing(scaled=35, size=(32, 32), interpolation=interpolation)
    for picture in PICTURES:
        found = Resize(resizing, picture.height, picture.width)(to_tensor(picture)[None])[0]
        torch.testing.assert_close(found, to_tensor(resized(picture, resizing)), atol=1.3 / 255, rtol=0)


def test_grey_pictures_and_arrays_reach_a_colour_model_in_colour(cli):
    _, processor = saved_vit(size=CROP, do_normalize=False)
    for file in Path("set").glob("*/*"):
        Image.open(file).convert("L").save(file)
    fed, _, data = measured("saved", mean=(0.5,), std=(1.0,))
    expected = processor([picture.convert("L").convert("RGB") for picture in PICTURES], return_tensors="pt")
    torch.testing.assert_close(fed + 0.5, expected["pixel_values"], atol=2 / 255, rtol=0)
    assert data.shape == (3, 32, 32)
    assert cli("evaluate", "saved", "--data", "set", "--protocol", "fgsm", "--out", "baseline").status == 0
    assert cli("check", "saved", "--baseline", "baseline", "--data", "set").status == 0

    np.savez("set.npz", x=NOISE[..., 0], y=[0, 1, 0, 1])
    fed, _, data = measured("saved", "set.npz")
    assert (data.shape, fed.shape[1:]) == ((1, 9, 9), (3, 32, 32))


def test_a_folder_is_evaluated_checked_and_refused_where_it_is_incomplete(cli):
    theirs, _ = saved_vit()
    command = "evaluate", "saved", "--data", "set", "--protocol", "fgsm"
    assert "resized to 32x32" in cli(*command, "--out", "baseline", "--json").json["data"]["preprocessing"]
    assert cli("check", "saved", "--baseline", "baseline", "--data", "set").status == 0
    theirs.vit.save_pretrained("saved")
    assert "it lacks classifier" in cli(*command).err
    Path("saved/preprocessor_config.json").unlink()
    assert cli(*command).refused("preprocessor_config.json")


def test_small_pictures_are_enlarged_unless_told():
    torch.save(models.squeezenet1_1(num_classes=2).state_dict(), "w.pt")
    for file in Path("set").glob("*/*"):
        Image.open(file).resize((32, 32)).save(file)
    cases = [({}, 224), ({"resize": False}, 32), ({"image_size": 64}, 64)]
    for options, side in cases:
        assert measured("torchvision:squeezenet1_1", weights="w.pt", **options)[0].shape[2] == side


class NeedsSide(torch.nn.Module):
    """Tells red from green, at one size only."""

    def __init__(self, side):
        super().__init__()
        self.side = side

    def forward(self, images):
        return images.mean((2, 3))[:, :2] * (images.shape[2] == self.side)


@pytest.mark.parametrize("side", [4, 8])
def test_bare_weights_get_the_size_that_they_need_or_are_stopped(monkeypatch, side):
    library = LibraryModel(lambda *_: NeedsSide(side), None, Resizing.usual(8), size_known=False)
    monkeypatch.setattr("zoo.libraries.describe", lambda _: library)
    labels = np.arange(40) % 2
    pixels = np.eye(3, dtype=np.uint8)[labels, None, None] * np.resize(NOISE, (40, 4, 4, 1))
    np.savez("small.npz", x=pixels.transpose(0, 3, 1, 2), y=labels)
    for number, label in enumerate(labels):
        Path("small", str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[number]).save(f"small/{label}/{number}.png")

    def accuracy(source, **options):
        spec = ModelSpec(model="any", **options)
        data = open_data(spec, source, None, None, None)
        return (open_model(spec, data).model(data.images(torch.arange(40))).argmax(1) == data.labels).float().mean()

    assert accuracy("small") == accuracy("small.npz", resize=side == 8 or None) == 1
    if side == 8:
        with pytest.raises(ValueError, match="--resize"):
            accuracy("small.npz")
