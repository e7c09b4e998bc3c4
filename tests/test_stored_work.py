"""Stored work stands in only for the same work, and nothing in an output folder is lost unasked."""

import copy
import json
import pickle
import shutil
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from harness import InputError, evaluate, evaluate_curve, image_store, protocols
from harness.data import as_data
from harness.image_store import ImageStore
from harness.journal import Journal
from harness.layers import Normalize
from harness.record import Record
from harness.result import load_perturbations
from harness.storage import replacing
from tests.subjects import linear
from zoo.architectures.mirrored import Mirrored

RELEASED = Path(__file__).parent / "released" / "result"
OUT = Path("out")
QUICK = {"eps": 0.01, "protocol": "fgsm"}
SOURCE = """
import numpy as np, torch
from torch.nn import functional as F
LEVELS = {levels}
class Step(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: {backward})
def model(x):
    {line}
    return net(x)
"""


def written(net, line="pass", levels=255, backward="g"):
    names = {"net": net}
    exec(compile(SOURCE.format(line=line, levels=levels, backward=backward), "model.py", "exec"), names)
    return names["model"]


def identity(model, **options):
    _, images, labels = linear(n=8)
    return evaluate(model, images, labels, **{"eps": 0} | options).record.identity


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@contextmanager
def killed_after_a_block():
    append = Journal.append

    def dying(*arguments):
        append(*arguments)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        yield patch.setattr(Journal, "append", dying)


@contextmanager
def files_limited_to(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"line": "x = x.detach()"}, {}),
        ({"line": "x = x + ((x * LEVELS).round() / LEVELS - x).detach()"}, {}),
        ({"line": "x = x.clamp(-1, LEVELS)"}, {"line": "x = x.clamp(-1, LEVELS)", "levels": 2}),
        ({"line": "x = x.minimum(torch.from_numpy(np.float32([LEVELS])))"}, {"levels": 9, "line": None}),
        ({"line": "x = Step.apply(x)"}, {"line": None, "backward": "-g"}),
        ({"line": "if x.max() > 2: x = -x"}, {"line": "if x.max() > 2: x = x * x"}),
        ({"line": "x = x + torch.randn_like(x) / LEVELS"}, {"line": None, "levels": 256}),
    ],
    ids=["detach", "rounding", "global", "array", "backward", "branch not taken", "noise"],
)
def test_an_edit_that_leaves_the_weights_makes_another_model(before, after):
    net, _, _ = linear()
    after = after | ({"line": before["line"]} if after.get("line", "") is None else {})
    assert not identity(written(net, **before)).differences(identity(written(net, **before)))
    assert identity(written(net, **before)).differences(identity(written(net, **after))) == [
        "model code or preprocessing"
    ]


def test_comments_copies_and_batch_sizes_make_no_other_model():
    net, _, _ = linear()
    first = identity(written(net))
    assert not identity(written(copy.deepcopy(net).train(), "# why\n\n    pass"), batch_size=3).differences(first)


def test_a_model_with_a_generator_of_its_own_is_itself():
    net, _, _ = linear()
    model = written(net, "x = x + torch.tensor(np.random.default_rng().normal(size=x.shape) / 99).float()")
    assert not identity(model).differences(identity(model))


def test_the_record_states_preprocessing_and_options():
    net, images, labels = linear(n=8)
    model = nn.Sequential(Normalize([0.5], [0.25]), Mirrored.of(net))
    record = evaluate(model, images, labels, eps=0, surrogate=net, replay=images, out=OUT).record
    assert record == Record.read(OUT / "result.json")
    assert record.function.steps == ["normalized by mean 0.5 and std 0.25", Mirrored.description]
    assert None not in (record.options.replay, record.options.surrogate)


def test_every_option_is_part_of_the_identity():
    net, images, _ = linear(n=8)
    noisy = written(net, "x = x + torch.randn_like(x) / 99")
    for model, first, second, words in [
        (net, {"surrogate": written(net)}, {"surrogate": written(net, "x = x.flip(3)")}, "surrogate"),
        (net, {"replay": images}, {"replay": images / 2}, "replay"),
        (net, {}, {"certify": True}, "choice to certify"),
        (noisy, {}, {"eot_draws": 3}, "number of EOT draws"),
    ]:
        assert identity(model, **first).differences(identity(model, **second)) == [words]


def test_blocks_of_other_code_are_refused_or_dropped():
    net, images, labels = linear()
    with killed_after_a_block():
        evaluate(written(net, "x = x.detach()"), images, labels, **QUICK, out=OUT)
    with pytest.raises(InputError, match="unfinished evaluation with another model code"):
        evaluate(written(net), images, labels, **QUICK, out=OUT)
    (OUT / f".{'0a' * 16}.draft").touch()
    again = evaluate(written(net), images, labels, **QUICK, out=OUT, overwrite=True)
    assert again.record.broken_by == evaluate(net, images, labels, **QUICK).record.broken_by
    assert {path.name for path in contents(OUT)} == {"result.json", "perturbations.npz"}


def test_blocks_that_the_first_release_left_are_not_trusted():
    with killed_after_a_block():
        evaluate(*linear(), **QUICK, out=OUT)
    (OUT / "epsboard-state/identity.json").write_text(json.dumps({"format": 1, "facts": {}, "margins": []}))
    with pytest.raises(InputError, match="another version of epsboard"):
        evaluate(*linear(), **QUICK, out=OUT)


@pytest.mark.parametrize("option", ["replay", "certify", "surrogate"])
def test_a_weaker_rerun_replaces_nothing_unasked(option):
    net, images, labels = linear(n=8)
    plain = {"eps": 0.3, "out": OUT}
    evaluate(net, images, labels, **plain)
    evaluate(net, images, labels, **plain, **{option: {"replay": images, "certify": True, "surrogate": net}[option]})
    stronger = contents(OUT)
    with pytest.raises(InputError, match=f"stronger result, which had a {option[:6]}"):
        evaluate(net, images, labels, **plain)
    assert contents(OUT) == stronger
    assert evaluate(net, images, labels, **plain, overwrite=True).record == Record.read(OUT / "result.json")


def test_an_unlucky_rerun_keeps_the_examples_that_were_found(monkeypatch):
    first = evaluate(*linear(), **QUICK, out=OUT)
    idle = protocols.Protocol(protocols._alone("idle", lambda _, task: task.ball.center))
    monkeypatch.setitem(protocols.PROTOCOLS, "fgsm", idle)
    assert evaluate(*linear(), **QUICK, out=OUT).robust_accuracy == first.robust_accuracy < 1
    (OUT / "perturbations.npz").unlink()
    with pytest.raises(InputError, match="stronger result"):
        evaluate(*linear(), **QUICK, out=OUT)
    assert Record.read(OUT / "result.json").robust_accuracy == first.robust_accuracy


def test_a_curve_can_be_run_again_with_more_radii():
    evaluate_curve(*linear(), eps=[0.003, 0.01], protocol="fgsm", out=OUT)
    curve = evaluate_curve(*linear(), eps=[0.003, 0.006, 0.01], protocol="fgsm", out=OUT)
    assert curve.table.robust_accuracy.is_monotonic_decreasing


@pytest.mark.parametrize("name", ["result.json", "perturbations.npz"])
def test_a_file_that_is_not_ours_is_not_replaced(name):
    OUT.mkdir()
    (OUT / name).write_text("{}")
    with pytest.raises(InputError, match=rf"{name}.*--overwrite"):
        evaluate(*linear(), **QUICK, out=OUT)
    assert contents(OUT) == {OUT / name: b"{}"}


@pytest.mark.parametrize("name", ["state/mine", "epsboard-state/notes.txt", ".lock", ".thesis.draft"])
def test_other_files_are_left_alone(name):
    (OUT / name).parent.mkdir(parents=True)
    (OUT / name).write_text("mine")
    evaluate(*linear(), **QUICK, out=OUT, overwrite=True)
    assert (OUT / name).read_text() == "mine"


def test_a_result_of_the_first_release_opens_whole_but_is_not_reused():
    net = nn.Sequential(nn.Flatten(), nn.Linear(12, 3))
    net[1].weight.data, net[1].bias.data = (torch.arange(36.0).view(3, 12) ** 2 % 7 - 2) / 4, torch.zeros(3)
    images = (torch.arange(96.0).view(8, 3, 2, 2) ** 2 % 17) / 16
    data, options = as_data(images, net(images).argmax(1)), {"eps": 0.125, "protocol": "pgd", "out": OUT}
    shutil.copytree(RELEASED, OUT)
    old, stored = Record.read(OUT / "result.json"), json.loads((OUT / "result.json").read_text())
    assert old.model_dump(mode="json", exclude_unset=True) == stored
    found = load_perturbations(OUT / "perturbations.npz", data)
    assert [int(net(image[None]).argmax()) != old.labels[index] for index, image in found.items()] == [True] * 5
    with pytest.raises(InputError, match="had a certificate"):
        evaluate(net, data, **options)
    new = evaluate(net, data, **options, certify=True).record
    assert (new.format, new.model, new.data.sha256, new.broken_by) == (2, old.model, old.data.sha256, old.broken_by)
    assert new.identity.differences(old.identity) == ["model code or preprocessing"]


def test_perturbations_are_a_plain_npz_file():
    net, images, labels = linear()
    result = evaluate(net, images, labels, **QUICK, out=OUT)
    with np.load(OUT / "perturbations.npz") as stored:
        assert np.array_equal(stored["delta"], (result.adversarial - images)[stored["index"]])
    with pytest.raises(InputError, match="perturbation of shape"):
        load_perturbations(OUT / "perturbations.npz", as_data(images[:, :1], labels))


def test_many_images_are_held_on_disk(monkeypatch):
    monkeypatch.setattr(image_store, "IN_MEMORY_BYTES", 2**16)
    images, store = torch.rand(200, 3, 32, 32), ImageStore()
    tracemalloc.start()
    for index, image in enumerate(images):
        store[index] = image
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < images.nbytes / 8
    assert torch.equal(torch.stack(list(pickle.loads(pickle.dumps(store)).values())), images)


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
class TestWithoutRoom:
    def test_the_earlier_result_stays_and_the_run_resumes(self):
        evaluate(*linear(), **QUICK, out=OUT)
        earlier = contents(OUT)
        with files_limited_to(4000), pytest.raises(InputError, match=r"cannot write out.*larger than a file may be"):
            evaluate(*linear(), eps=0.1, protocol="fgsm", out=OUT, overwrite=True)
        assert earlier.items() <= contents(OUT).items()
        assert evaluate(*linear(), eps=0.1, protocol="fgsm", out=OUT, overwrite=True).robust_accuracy == 0

    def test_images_name_the_cache(self, monkeypatch):
        monkeypatch.setattr(image_store, "IN_MEMORY_BYTES", 100)
        with files_limited_to(4000), pytest.raises(InputError, match="EPSBOARD_CACHE"):
            evaluate(*linear(), **QUICK)

    @pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
    def test_every_writers_error_is_understood(self, save):
        with files_limited_to(4000), pytest.raises(InputError, match="cannot write"), replacing(OUT / "a") as draft:
            save({"values": torch.zeros(10**5)}, draft)
        assert not contents(OUT)
