"""What `evaluate` promises, whatever the attack."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import zoo
from benchmarks.masks import Masked
from harness import evaluate, fast_copy, protocols, run
from harness.engine import Engine
from harness.journal import Journal
from harness.objectives import cross_entropy
from harness.record import Record
from tests.subjects import exactly_robust, linear, torchrun
from zoo.architectures import build


@pytest.fixture
def subject(trained, digits):
    return zoo.load(trained("fast")), digits.images(torch.arange(100)), digits.labels[:100]


def convnet():
    torch.manual_seed(0)
    model, images = build("small", (3, 16, 16), 10), torch.rand(24, 3, 16, 16)
    for _ in range(30):
        model(images)
    return model, images, model.eval()(images).argmax(1)


def test_adversarial_images_stand_up(subject):
    model, images, labels = subject
    result = evaluate(model, images, labels, eps=0.15)
    assert (result.adversarial - images).abs().max() <= 0.15 + 1e-7
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    assert (model(result.adversarial).argmax(1) == labels).tolist() == result.examples.robust.tolist()
    assert torch.equal(result.adversarial[result.record.robust], images[result.record.robust])
    assert len(result.audit.examples) >= 3


def test_model_and_generators_are_left_as_found():
    model, images, labels = convnet()
    expected = evaluate(model, images, labels, eps=0.002)
    model.train()
    model[2].eval()
    state, modes = ({k: v.clone() for k, v in model.state_dict().items()}, [m.training for m in model.modules()])
    generators, threads = (
        (torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()),
        torch.get_num_threads(),
    )
    with torch.inference_mode(), torch.autocast("cpu"):
        result = evaluate(model, images.to(memory_format=torch.channels_last), labels.int(), eps=0.002)
    assert result.record.broken_by == expected.record.broken_by
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert modes == [m.training for m in model.modules()]
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    assert torch.equal(generators[0], torch.get_rng_state())
    assert generators[1:] == (random.getstate(), np.random.get_state()[1].tolist())
    assert threads == torch.get_num_threads()


@pytest.mark.parametrize("protocol", ["adaptive", "pgd"])
def test_order_and_batch_size_change_nothing(subject, protocol):
    model, images, labels = subject
    first = evaluate(model, images, labels, eps=0.15, protocol=protocol)
    second = evaluate(model, images.flip(0), labels.flip(0), eps=0.15, protocol=protocol, batch_size=7)
    assert first.record.broken_by == second.record.broken_by[::-1]
    assert (first.forward_passes, first.backward_passes) == (second.forward_passes, second.backward_passes)


def test_passes_are_those_that_the_model_saw(subject):
    model, images, labels = subject
    seen = {"forward": 0, "backward": 0}

    def count(logits):
        seen["forward"] += len(logits)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: seen.update(backward=seen["backward"] + len(gradient)))
        return logits

    result = evaluate(Masked(model, after=count), images, labels, eps=0.15)
    assert seen == {"forward": result.forward_passes, "backward": result.backward_passes}


@pytest.mark.parametrize("cheat", [lambda x: 1 - x, lambda x: x * float("nan"), lambda x: x.roll(1, 0)])
def test_the_verdict_ignores_points_that_break_the_rules(monkeypatch, cheat):
    cheating = protocols.Protocol(protocols._alone("cheat", lambda _, task: cheat(task.ball.center)))
    monkeypatch.setitem(protocols.PROTOCOLS, "pgd", cheating)
    assert evaluate(*linear(), eps=0.01, protocol="pgd").robust_accuracy == 1


def test_low_precision_and_lanes_lose_nothing(monkeypatch):
    model, images, labels = linear(n=64)
    model.append(nn.Linear(10, 10, bias=False))
    model[2].weight.data = torch.eye(10)
    monkeypatch.setattr(fast_copy, "LOW_PRECISION_FLOPS", 0)
    monkeypatch.setattr(fast_copy, "LANE_PASSES", 0)
    monkeypatch.setattr(fast_copy, "fast_dtype", lambda _: torch.bfloat16)
    for eps in 0.002, 0.01:
        assert evaluate(model, images, labels, eps=eps).examples.robust.tolist() == exactly_robust(
            model, images, labels, "Linf", eps
        )


def test_float16_gradients_do_not_underflow():
    model, images, labels = convnet()
    half = Engine(fast_copy._copy(model, images.device, torch.float16, True))

    def tiny(logits):
        return 1e-9 * cross_entropy(labels)(logits)

    ours, true = (engine.gradient(images, tiny)[2].flatten() for engine in (half, Engine(model)))
    assert (ours - true).norm() < 0.2 * true.norm()


def test_datasets_and_loaders_are_the_same_data():
    model, images, labels = linear()
    dataset = TensorDataset(images, labels)
    sources = [(images, labels), (images.numpy(), labels.tolist()), (dataset,), (DataLoader(dataset, 5),)]
    assert len({evaluate(model, *source, eps=0).record.data.sha256 for source in sources}) == 1


def test_eps_0_and_float_slack():
    model, images, labels = linear()
    labels[:4] = (labels[:4] + 1) % 10
    result = evaluate(model, images - 3e-8, labels, eps=0)
    assert result.robust_accuracy == result.clean_accuracy == 28 / 32


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m, x, y: {"images": (x - 0.5) / 0.25}, "normalized"),
        (lambda m, x, y: {"images": x * 255}, "divide by 255"),
        (lambda m, x, y: {"images": x * float("nan")}, "NaN"),
        (lambda m, x, y: {"images": x[:0], "labels": y[:0]}, "empty"),
        (lambda m, x, y: {"images": x[:, :1]}, "fails on images of shape 1x8x8"),
        (lambda m, x, y: {"images": torch.zeros(1, dtype=torch.uint8).expand(64, 3, 5000, 5000)}, "past the limit"),
        (lambda m, x, y: {"labels": y + 1}, "out of range"),
        (lambda m, x, y: {"labels": y - 1}, "out of range"),
        (lambda m, x, y: {"labels": y[1:]}, "63 labels"),
        (lambda m, x, y: {"labels": (y + 1) % 10}, "near chance.*normalization"),
        (lambda m, x, y: {"claimed_accuracy": 0.5}, "claimed 50.0%.*normalization"),
        (lambda m, x, y: {"eps": -0.1}, "negative"),
        (lambda m, x, y: {"eps": 8}, "did you mean 8/255"),
        (lambda m, x, y: {"eps": 14, "norm": "L2"}, "whole"),
        (lambda m, x, y: {"eps": "eight"}, "fraction"),
        (lambda m, x, y: {"norm": "L3"}, "unknown norm"),
        (lambda m, x, y: {"protocol": "autoatack"}, "did you mean 'autoattack'"),
        (lambda m, x, y: {"model": Masked(m, after=lambda z: z * float("nan"))}, "NaN"),
        (lambda m, x, y: {"model": Masked(m, after=lambda z: {"scores": z})}, "returned a dict"),
        (lambda m, x, y: {"model": Masked(m, after=lambda z: z.view(-1, 2, 5))}, "2 classes or more"),
        (lambda m, x, y: {"model": Masked(m, after=lambda z: z.argmax(1))}, "a score for each class"),
        (lambda m, x, y: {"model": m.state_dict()}, "a function from images to logits"),
        (lambda m, x, y: {"device": "gpu"}, "unknown device"),
        (lambda m, x, y: {"model": Masked(m, after=lambda z: z - z.mean(0))}, "rest of the batch"),
        (lambda m, x, y: {"model": Masked(m), "certify": True}, "cannot certify"),
    ],
)
def test_bad_input_names_its_cause(change, words):
    model, images, labels = linear(n=64)
    with pytest.raises(ValueError, match=words):
        evaluate(**{"model": model, "images": images, "labels": labels} | change(model, images, labels))


def test_running_out_of_memory_halves_the_batch(subject):
    model, images, labels = subject

    def small_card(batch):
        if len(batch) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return batch

    expected = evaluate(model, images, labels, eps=0.15)
    assert evaluate(Masked(model, small_card), images, labels, eps=0.15).record.broken_by == expected.record.broken_by


def test_a_killed_run_resumes_and_refuses_other_work(subject, tmp_path, monkeypatch):
    model, images, labels = subject
    monkeypatch.setattr(run, "BLOCK_BATCHES", 1)
    options = {"eps": 0.15, "batch_size": 16, "out": tmp_path / "out"}
    whole = evaluate(model, images, labels, **options | {"out": None})
    append, saved = Journal.append, []

    def dying(self, stage, blocks):
        append(self, stage, blocks)
        saved.extend(block["index"].tolist() for block in blocks if "search" in stage)
        if len(saved) == 3 and "search" in stage:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "append", dying)
    with pytest.raises(KeyboardInterrupt):
        evaluate(model, images, labels, **options)
    for other, words in [
        ({"seed": 1}, "seed"),
        ({"eps": 0.1}, "threat"),
        ({"protocol": "pgd"}, "protocol"),
        ({"images": images * 0.99}, "data set"),
        ({"model": Masked(model, after=lambda z: 2 * z)}, "model"),
    ]:
        with pytest.raises(ValueError, match=f"another {words}"):
            evaluate(**{"model": model, "images": images, "labels": labels} | options | other)
    resumed = evaluate(model, images, labels, **options)
    assert torch.equal(resumed.adversarial, whole.adversarial)
    assert resumed.forward_passes == whole.forward_passes
    assert sum(map(len, saved)) == whole.record.clean_correct.sum()
    assert Record.read(tmp_path / "out/result.json") == resumed.record
    with pytest.raises(ValueError, match="holds a result for another threat"):
        evaluate(model, images, labels, **options | {"eps": 0.1})


def test_two_processes_give_one_processs_result(trained, cli, tmp_path):
    command = ["evaluate", trained("fast"), "--n", 101, "--out"]
    torchrun("-m", "--", "leaderboard", *command, "two")
    cli(*command, "one")
    one, two = (Record.read(tmp_path / name / "result.json") for name in ("one", "two"))
    assert two.environment["processes"] == "2"
    assert (one.broken_by, one.forward_passes, one.audit) == (two.broken_by, two.forward_passes, two.audit)


def test_bounds_are_exact_on_a_linear_model():
    model, images, labels = linear()
    result = evaluate(model, images, labels, eps=0.01, certify=True)
    assert result.examples.certified.tolist() == exactly_robust(model, images, labels, "Linf", 0.01)
