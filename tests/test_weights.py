import argparse
import collections
import datetime
import enum
import gzip
import http.server
import json
import os
import pickle
import re
import threading
import zipfile
from importlib.util import find_spec
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file, save_model
from torchvision.transforms.functional import normalize

from harness.storage import file_sha256
from zoo import downloads, robustbench_zoo, weights
from zoo.architectures import build
from zoo.card import PRETRAINED
from zoo.models import load_model
from zoo.spec import ModelSpec

STATE = {k: v.half().to(v.dtype) for k, v in build("small", (3, 32, 32), 10).state_dict().items()}
OTHER = {k: v + 1 for k, v in STATE.items()}


def prefixed(prefix, state=STATE):
    return {prefix + key: value for key, value in state.items()}


def loads_state(path, expected=STATE, **spec):
    state = load_model(ModelSpec(model="small", weights=str(path), **spec)).model.state_dict()
    return all(torch.equal(state[key], value) for key, value in expected.items())


class Settings(dict):
    pass


class Mode(enum.Enum):
    FAST = 1


SAVED = {
    "averaged": prefixed("module.") | {"n_averaged": torch.tensor(3)},
    "backbone": {"state_dict": prefixed("backbone.") | {"criterion.weight": torch.ones(10)}},
    "loss-weights": STATE | {"loss_fn.pos_weight": torch.ones(10), "val_acc.tp": torch.ones(1)},
    "twice": {"model": prefixed("module.model.") | prefixed("module.attacker.model.")},
    "objects": {
        "weights": collections.defaultdict(list, STATE),
        "torch": torch.__version__,
        "history": collections.defaultdict(list, loss=[1.0]),
        "recent": collections.deque([1.0], 5),
        "settings": Settings(mode=Mode.FAST, out=PureWindowsPath("C:/x"), optimizer=torch.optim.SGD, steps=range(3)),
        "when": datetime.datetime(2020, 1, 1),
    },
    "functions": {
        "model": STATE,
        "args": argparse.Namespace(init=torch.nn.init.xavier_uniform_, skip=re.compile("bn"), step=Mode.FAST.__str__),
        "generator": np.random.default_rng(0),
        "scheduler": torch.optim.lr_scheduler.OneCycleLR(torch.optim.SGD([torch.ones(1)], 0.1), 0.1, 10),
    },
    "tuple": (STATE, {"lr": 0.1}, 3),
    "bare": STATE,
    "half": {k: v.half() if v.is_floating_point() else v for k, v in STATE.items()},
    **{key: {key: STATE, "epoch": 3} for key in ("state_dict", "model", "model_state_dict", "net")},
    **{prefix: prefixed(prefix) for prefix in ("module.", "model.", "_orig_mod.", "module._orig_mod.")},
    "lightning": {"state_dict": prefixed("model."), "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2)}}}]},
    "clutter": {
        "net": STATE,
        "args": argparse.Namespace(lr=0.1, out=Path("x")),
        "best": np.float64(0.5),
        "rng": torch.get_rng_state(),
        "optimizer": {"state": {0: {"momentum_buffer": torch.ones(2)}}},
    },
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints_load_as_people_save_them(form, zipped):
    torch.save(SAVED[form], "w.safetensors", _use_new_zipfile_serialization=zipped)
    assert loads_state("w.safetensors")


def test_safetensors_under_any_name():
    save_file(STATE, "w.pth")
    assert loads_state("w.pth")


@pytest.mark.parametrize(
    "saved", [{"model": STATE, "ema": OTHER}, {"state_dict": prefixed("model.") | prefixed("ema.", OTHER)}]
)
def test_several_candidates_need_a_key(saved):
    torch.save(saved, "w.pt")
    with pytest.raises(ValueError, match=r"several sets of weights.*ema.*--weights-key"):
        loads_state("w.pt")
    assert loads_state("w.pt", OTHER, weights_key="ema")
    assert loads_state("w.pt", STATE, weights_key="model")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ({"net": STATE, "extra": Payload()}, "could run code"),
        (build("demo", (1, 8, 8), 10), "could run code"),
        (dict(list(STATE.items())[1:]), "it lacks 1.weight"),
        (STATE | {"extra": torch.ones(1)}, "the model has no extra"),
        (build("small", (3, 32, 32), 100).state_dict(), "number of classes"),
        ({"model": build("demo", (1, 8, 8), 10)}, "pickled model"),
        (prefixed("backbone.") | {"head.weight": torch.ones(2)}, "no head.weight.*--weights-key backbone"),
        ({"epoch": 3}, "no state dict"),
    ],
)
def test_loading_is_strict_and_runs_nothing(saved, words):
    torch.save(saved, "w.pt")
    with pytest.raises(ValueError, match=words):
        loads_state("w.pt")
    assert not Path("ran").exists()


def zipped(path, *members):
    with zipfile.ZipFile(path, "w") as archive:
        for member in members:
            archive.writestr(member, "x")


LAYER = torch.nn.Linear(2, 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: torch.jit.script(LAYER).save(path), "TorchScript.*torch.jit.load"),
        (lambda path: torch.export.save(torch.export.export(LAYER, (torch.ones(2),)), path), "torch.export.load"),
        (lambda path: torch.save(STATE, path, pickle_protocol=4), "protocol 4"),
        (lambda path: torch.save(STATE, path, pickle_protocol=4, _use_new_zipfile_serialization=False), "protocol 4"),
        (lambda path: path.write_bytes(pickle.dumps(STATE)), "torch.save"),
        (lambda path: path.write_bytes(pickle.dumps(Payload())), "could run code"),
        (lambda path: path.write_bytes(b"\x08\x08\x12\x07pytorch"), "ONNX"),
        (lambda path: path.write_bytes(gzip.compress(b"x")), "unpack"),
        (lambda path: zipped(path, "config.json", "model.weights.h5"), "Keras"),
        (lambda path: zipped(path, "run/best.pt"), "unpack"),
        (lambda path: path.write_text("lr: 0.1"), "no format"),
    ],
)
def test_a_sound_file_is_named_for_what_it_is(write, words):
    write(Path("w.pt2"))
    with pytest.raises(ValueError, match=words) as error:
        loads_state("w.pt2")
    assert "damaged" not in str(error.value)
    assert not Path("ran").exists()


def test_normalization_beside_the_network_is_used():
    beside = {"normalizer.new_mean": torch.full((3, 1, 1), 0.25), "normalizer.new_std": torch.full((3, 1, 1), 0.5)}
    torch.save(prefixed("model.") | beside, "beside.pt")
    torch.save(STATE, "w.pt")
    found, stated = (
        load_model(ModelSpec(model="small", **more)).model
        for more in ({"weights": "beside.pt"}, {"weights": "w.pt", "mean": (0.25,), "std": (0.5,)})
    )
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(found(images), stated(images))


def test_tied_and_lazy_layers_take_their_weights():
    def tied(layer):
        return torch.nn.Sequential(layer, layer)

    save_model(tied(LAYER), "tied.safetensors")
    torch.save(LAYER.state_dict(), "plain.pt")
    twice, lazy = tied(torch.nn.Linear(2, 2)), torch.nn.LazyLinear(2)
    weights.load_weights(twice, Path("tied.safetensors"))
    weights.load_weights(lazy, Path("plain.pt"))
    assert torch.equal(twice[1].weight, LAYER.weight)
    assert torch.equal(lazy.weight, LAYER.weight)
    with pytest.raises(ValueError, match="it lacks"):
        weights.load_weights(torch.nn.Sequential(torch.nn.Linear(2, 2), twice[0]), Path("tied.safetensors"))


def test_shards_load_and_have_one_hash():
    Path("shards").mkdir()
    homes = {name: f"model-{place % 2}.safetensors" for place, name in enumerate(STATE)}
    for home in set(homes.values()):
        save_file({name: STATE[name] for name in STATE if homes[name] == home}, f"shards/{home}")
    Path("shards/model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    digest = file_sha256(downloads.fetch("shards"))
    assert loads_state("shards/model.safetensors.index.json", sha256=digest)
    save_file({name: OTHER[name] for name in STATE if homes[name] == home}, f"shards/{home}")
    with pytest.raises(ValueError, match="SHA-256"):
        loads_state("shards", sha256=digest)


def test_a_zoo_name_is_pinned_by_its_hash_and_never_hides_the_users_folder():
    digest = file_sha256(PRETRAINED / "fast/weights.safetensors")
    assert load_model(ModelSpec(model="fast", sha256=digest)).weights.parent.name == "fast"
    with pytest.raises(ValueError, match="SHA-256"):
        load_model(ModelSpec(model="fast", sha256="0" * 64))
    Path("fast").mkdir()
    save_file(STATE, "fast/weights.safetensors")
    with pytest.raises(ValueError, match=r"folder fast holds no model\.json"):
        load_model(ModelSpec(model="fast"))


def test_an_exit_in_the_models_code_is_no_success(cli):
    Path("model.py").write_text("import sys; sys.exit(0)")
    assert cli("evaluate", "model.py:build", "--data", "digits").refused("sys.exit(0)")


def test_the_device_can_be_chosen(cli, monkeypatch):
    monkeypatch.setenv("EPSBOARD_DEVICE", "cuda:99")
    torch.save((torch.rand(2, 3, 32, 32), torch.arange(2)), "data.pt")
    command = "evaluate", "fast", "--data", "data.pt", "--protocol", "fgsm"
    assert cli(*command).refused("no device cuda:99")
    assert cli(*command, "--device", "cpu").status == 0


def test_cut_and_oversized_files_are_refused():
    torch.save(STATE, "w.pt")
    os.truncate("w.pt", 5000)
    with pytest.raises(ValueError, match="damaged"):
        loads_state("w.pt")
    os.truncate("w.pt", weights.MAX_WEIGHTS_BYTES + 1)
    with pytest.raises(ValueError, match="past the limit"):
        loads_state("w.pt")
    Path("w.pt").unlink()


def test_mean_and_std_go_inside_the_model():
    torch.save(STATE, "w.pt")
    plain, normalized = (
        load_model(ModelSpec(model="small", weights="w.pt", **more)).model
        for more in ({}, {"mean": (0.1, 0.2, 0.3), "std": (0.5,)})
    )
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(normalized(images), plain((images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5))


@pytest.fixture
def server(tmp_path):
    torch.save(STATE, tmp_path / "w.pt")
    body = (tmp_path / "w.pt").read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = b"\n<!DOCTYPE html><p>Quota exceeded" if self.path == "/page" else body
            self.send_response(404 if self.path == "/missing" else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:1000] if self.path in ("/cut", "/missing") else content)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def test_a_download_is_cached_only_when_whole_and_right(server, tmp_path):
    digest = file_sha256(tmp_path / "w.pt")
    for path, sha256, words in [
        ("/page", None, "HTML page"),
        ("/cut", None, "stopped after|IncompleteRead"),
        ("/missing", None, "404"),
        ("/w", "0" * 64, "SHA-256"),
    ]:
        with pytest.raises(ValueError, match=words):
            downloads.fetch(server + path, sha256)
        assert not list((tmp_path / "cache/weights").iterdir())
    assert loads_state(server + "/w", sha256=digest)
    assert loads_state(server + "/missing", sha256=digest)
    os.truncate(downloads.fetch(server + "/w", digest), 100)
    assert loads_state(server + "/w", sha256=digest)


def test_an_unreachable_hub_is_not_said_to_lack_weights(monkeypatch):
    def offline(*_, **__):
        raise LocalEntryNotFoundError("offline")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(ValueError, match="cannot reach Hugging Face"):
        loads_state("hf:owner/repo")


def test_a_damaged_copy_in_hugging_faces_cache_is_fetched_again(monkeypatch):
    save_file(STATE, "sound")
    blob, link, downloads_made = Path(file_sha256(Path("sound"))), Path("link"), []
    blob.write_bytes(Path("sound").read_bytes()[:100])
    link.symlink_to(blob)

    def download(*_, force_download=False, **__):
        if force_download:
            downloads_made.append(blob.write_bytes(Path("sound").read_bytes()))
        return link

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert loads_state("hf:owner/repo")
    assert loads_state("hf:owner/repo")
    assert len(downloads_made) == 1


def test_hugging_face_locations(monkeypatch):
    save_file(STATE, "w")
    calls = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *args, revision, **_: calls.append((*args, revision)) or "w"
    )
    assert loads_state("hf:owner/repo")
    assert loads_state("hf://owner/repo/sub/w.pt@v1")
    assert calls == [("owner/repo", "model.safetensors", None), ("owner/repo", "sub/w.pt", "v1")]


@pytest.mark.parametrize("name", ["timm:resnet10t", "torchvision:squeezenet1_1"])
def test_library_architectures_take_the_users_weights(name):
    library, _, member = name.partition(":")
    module = pytest.importorskip(library)
    model = (module.create_model if library == "timm" else module.models.get_model)(member, num_classes=7).eval()
    torch.save(model.state_dict(), "w.pt")
    images, spec = torch.rand(1, 3, 32, 32), ModelSpec(model=name, weights="w.pt")
    normalized = normalize(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(load_model(spec).model(images), model(normalized))
    torch.testing.assert_close(load_model(spec.as_released()).model(images), model(images))


needs_robustbench = pytest.mark.skipif(not find_spec("robustbench"), reason="needs the robustbench extra")


@needs_robustbench
def test_robustbench_checkpoint_in_its_cache_folder(cli):
    model = robustbench_zoo._submodule("model_zoo.cifar10").linf["Wong2020Fast"]["model"]().eval()
    Path("models/cifar10/Linf").mkdir(parents=True)
    state = {key: value for key, value in model.state_dict().items() if key not in ("mu", "sigma")}
    torch.save({"state_dict": prefixed("module.", state)}, "models/cifar10/Linf/Wong2020Fast.pt")
    images = torch.rand(2, 3, 32, 32)
    torch.save((images, (model(images).argmax(1) + 1) % 10), "data.pt")
    torch.testing.assert_close(load_model(ModelSpec(model="robustbench:Wong2020Fast")).model(images), model(images))
    assert cli("reproduce", "robustbench:Wong2020Fast", "--test-data", "data.pt", "--out", "out").status == 0
    assert "83.34 / 43.21" in Path("out/site/index.html").read_text()
    assert cli("evaluate", "robustbench:Wong2020Fats", "--data", "data.pt").refused("did you mean 'Wong2020Fast'")


@needs_robustbench
def test_robustbench_checkpoint_with_leftovers_that_its_own_loader_ignores():
    name = "Andriushchenko2020Understanding"
    state = robustbench_zoo._submodule("model_zoo.cifar10").linf[name]["model"]().state_dict()
    torch.save({"last": state | {"model_preact_hl1.1.weight": state["conv1.weight"]}, "best": {}}, "w.pt")
    model = load_model(ModelSpec(model=f"robustbench:{name}", weights="w.pt")).model
    assert torch.equal(model.conv1.weight, state["conv1.weight"])


@needs_robustbench
@pytest.mark.parametrize("name", ["wrn-16-2", "preact-resnet18", "preact-resnet18-wong", "resnet18"])
def test_our_architectures_compute_what_robustbenchs_do(name):
    resnet, wide = (robustbench_zoo._submodule(f"model_zoo.architectures.{file}") for file in ("resnet", "wide_resnet"))
    theirs = {
        "wrn-16-2": lambda: wide.WideResNet(16, 10, 2),
        "preact-resnet18": lambda: resnet.PreActResNet(resnet.PreActBlockV2, [2] * 4, bn_before_fc=True),
        "preact-resnet18-wong": lambda: resnet.PreActResNet(resnet.PreActBlock, [2] * 4, bn_before_fc=True),
        "resnet18": resnet.ResNet18,
    }[name]().eval()
    torch.save(theirs.state_dict(), "w.pt")
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(load_model(ModelSpec(model=name, weights="w.pt")).model(images), theirs(images))
