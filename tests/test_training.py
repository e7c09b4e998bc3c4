import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import zoo
from harness import evaluate
from harness.cluster import Cluster
from harness.data.arrays import from_arrays
from harness.draws import Draws
from harness.errors import InputError
from tests.rig import CPU, rig
from tests.subjects import ROOT, torchrun
from zoo import architectures, diffusion, generation, methods, recipes, trainer
from zoo.averaging import Average
from zoo.batches import Batches, crop_and_flip, mix
from zoo.card import Card, ExtraData
from zoo.checkpoint import Checkpoint
from zoo.monitor import collapsed
from zoo.pools import Pool
from zoo.splits import split
from zoo.training import build_defense
from zoo.updates import Updates

SHORT = {"epochs": 3, "epoch_size": 128, "validation": 20, "monitor": 8, "pool_size": 30, "generator_steps": 3}


def weights(folder, name="weights"):
    return load_file(Path(folder) / f"{name}.safetensors")


def short(name, data, out, **settings):
    return zoo.train(name, "demo", data, out, settings=SHORT | settings)


@pytest.fixture(scope="module")
def plain(trained, digits):
    return evaluate(zoo.load(trained("plain")), digits[:200], eps=0.15)


@pytest.mark.parametrize("name", methods.ROWS)
def test_every_demo_recipe_learns_and_is_evaluated(name, trained, digits, plain):
    card = Card.read(trained(name) / "model.json")
    result = evaluate(zoo.load(trained(name)), digits[:200], eps=card.recipe.eps, certify=card.recipe.certify)
    assert (result.flags, card.alarms) == ([], [])
    assert result.clean_accuracy > 0.85
    assert name in ("plain", "ensemble-at") or result.robust_accuracy > plain.robust_accuracy + 0.3
    assert not card.recipe.certify or 0.5 < result.certified_accuracy <= result.robust_accuracy


@pytest.mark.parametrize("scale", ["cpu", "scarce", "gpu", "paper"])
@pytest.mark.parametrize("name", methods.METHODS)
def test_every_recipe_builds_and_takes_a_step(name, scale):
    """On its own architecture, with small images and the shortest attack."""
    recipe = recipes.recipe(name, scale, {"batch_size": 2, "attack_steps": 1, "crop": 1, "compile": False})
    data = from_arrays(torch.rand(4, 3, 8, 8), torch.arange(4))
    parents = {
        p: architectures.of_recipe(recipes.recipe(p, scale), data.shape, 4)
        for p in (*recipe.parents, recipe.start_from)
        if p
    }
    defense = build_defense(recipe, data, 4, parents, None, CPU, Cluster())
    if not recipe.epochs:
        assert defense.net(data.pixels).isfinite().all()
        return
    last = list(defense.net.parameters())[-1]
    before, updates = last.clone(), Updates(recipe, list(defense.parameters()), 10, Cluster())
    defense.step(next(Batches(recipe, data, 4, None, CPU, Cluster()).epoch(0)), updates)
    assert np.isfinite(updates.take_mean_loss())
    assert not torch.equal(last, before)


@pytest.mark.parametrize(
    "name", ["trades", "free", "adaptive-eps", "ikl", "cat", "cutmix-wa", "phase-shifted", "fast-ibp", "llr"]
)
def test_a_killed_run_resumes_to_the_same_bits(name, digits_train, monkeypatch):
    settings = {"architecture": "small", "crop": 1, "flip": True, "train_size": 128}
    short(name, digits_train, "whole", **settings)
    update = Updates.update

    def dying(self):
        update(self)
        if self.done == self.total - 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Updates, "update", dying)
        with pytest.raises(KeyboardInterrupt):
            short(name, digits_train, "killed", **settings)
    with pytest.raises(ValueError, match="other settings"):
        short(name, digits_train, "killed", **settings, seed=1)
    short(name, digits_train, "killed", **settings)
    assert_close(weights("killed", "last"), weights("whole", "last"), atol=0, rtol=0)


def test_two_processes_train_what_one_does(cli, tmp_path):
    names = ["pgd-at", "free", "cat", "adaptive-eps", "awp"]
    script = tmp_path / "script.py"
    script.write_text(f"import zoo\nfor name in {names}:\n    zoo.train(name, out=f'two/{{name}}', settings={SHORT})\n")
    torchrun(script)
    for name in names:
        short(name, None, f"one/{name}")
        assert Card.read(Path(f"two/{name}/model.json")).environment["processes"] == "2"
        assert_close(weights(f"two/{name}", "last"), weights(f"one/{name}", "last"), atol=2e-4, rtol=0)


def test_reproduce_deals_rows_to_ranks_and_skips_what_is_done(cli):
    command = [
        "reproduce",
        "ensemble-at",
        "fast",
        "plain",
        "--n",
        4,
        "--set",
        "epoch_size=64",
        "--set",
        "monitor=8",
        "--set",
        "validation=8",
        "--out",
        "out",
    ]
    torchrun("-m", "--", "leaderboard", *command)
    assert sorted(pd.read_csv("out/leaderboard.csv").name) == ["ensemble-at", "fast", "plain"]
    files = [*Path("out").rglob("result.json"), *Path("out/models").rglob("*.safetensors")]
    stamps = [path.stat().st_mtime_ns for path in files]
    assert cli(*command).status == 0
    assert cli(*command, "--set", "lr=0.01").refused("--overwrite")
    assert stamps == [path.stat().st_mtime_ns for path in files]


def test_the_best_validation_epoch_is_kept(digits_train, monkeypatch):
    curve, seen = iter([0.3, 0, 0.6, 0, 0.5, 1]), []

    def scripted(net, data, threat):
        seen.append(trainer.weights_of(net))
        return {"clean": 1, "fgsm": 0, "pgd": next(curve)}

    monkeypatch.setattr(trainer, "accuracies", scripted)
    assert short("early-stopping", digits_train, "out").selected_epoch == 2
    assert_close(weights("out"), seen[2], atol=0, rtol=0)
    assert_close(weights("out", "last"), seen[4], atol=0, rtol=0)
    assert pd.read_csv("out/log.csv").validation_pgd.tolist() == [0.3, 0.6, 0.5]


def test_a_run_that_stops_on_a_collapse_keeps_its_best_epoch(digits_train, monkeypatch):
    curve = iter([0.5, 0.5, 0, 0])
    monkeypatch.setattr(trainer, "accuracies", lambda *_: {"clean": 1, "fgsm": 0.6, "pgd": next(curve)})
    card = short("fast", digits_train, "out", select="last")
    assert (card.selected_epoch, card.alarms) == (1, ["catastrophic-overfitting"])
    assert_close(weights("out"), weights("out", "best"), atol=0, rtol=0)


def test_a_mirrored_model_averages_over_both_orientations_if_it_was_trained_on_both(digits_train):
    images = digits_train.images(torch.arange(8))
    for name, settings in {"one": {"mirror": False}, "both": {}, "unflipped": {"flip": False}}.items():
        short("speedrun", digits_train, name, **{"flip": True} | settings)
    one, both, unflipped = map(zoo.load, ("one", "both", "unflipped"))
    assert_close(both(images), (one(images) + one(images.flip(3))) / 2)
    assert not torch.allclose(unflipped(images), unflipped(images.flip(3)))
    with pytest.raises(InputError, match="cannot certify a Mirrored"):
        evaluate(both, digits_train[:8], eps=0.1, certify=True)


def test_validation_is_never_trained_on(digits_train):
    splits = split(digits_train, recipes.recipe("rst"))
    assert not (splits.validation.among(splits.labelled) | splits.validation.among(splits.held_back)).any()


def test_nan_stops_training_with_the_last_good_weights(cli):
    Path("bad.py").write_text(
        "from zoo import Defense\n"
        "class Bad(Defense):\n"
        "    def loss(self, batch, x):\n"
        "        return super().loss(batch, x) * (float('nan') if batch.progress > 0.5 else 1)\n"
    )
    outcome = cli("train", "bad.py:Bad", "--set", "epochs=4", "--out", "out")
    assert (outcome.status, "diverged" in outcome.out) == (1, True)
    assert len(pd.read_csv("out/log.csv")) == 2
    assert all(tensor.isfinite().all() for tensor in weights("out").values())


def test_catastrophic_overfitting_is_told_from_plain_decline():
    healthy = {"train_fgsm": 0.5, "train_pgd": 0.45}
    assert collapsed([healthy, {"train_fgsm": 0.9, "train_pgd": 0.02}])
    assert not collapsed([healthy, {"train_fgsm": 0.1, "train_pgd": 0.02}])
    assert not collapsed([healthy, healthy])


def test_the_documented_defense_trains(cli):
    Path("mine.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)[1])
    assert cli("train", "mine.py:LogitPairing", "--set", "weight=0.1", "--set", "epochs=8", "--out", "out").status == 0
    assert cli("evaluate", "out", "--json").json["robust_accuracy"] > 0.3
    Path("mine.py").write_text(Path("mine.py").read_text().replace("mse_loss", "l1_loss"))
    assert cli("train", "mine.py:LogitPairing", "--set", "weight=0.1", "--set", "epochs=8", "--out", "out").refused(
        "code"
    )


@pytest.mark.parametrize(("norm", "eps"), [("L2", 0.75), ("L1", 1.5)])
def test_other_norms_train(norm, eps, digits_train, digits, trained):
    zoo.train(
        "pgd-at",
        "demo",
        digits_train,
        "out",
        settings={"norm": norm, "eps": eps, "epochs": 15, "monitor": 8, "validation": 8},
    )
    ours, plain = (evaluate(zoo.load(folder), digits[:100], norm=norm, eps=eps) for folder in ("out", trained("plain")))
    assert ours.robust_accuracy > plain.robust_accuracy


def test_schedules():
    assert [recipes.recipe("early-stopping", "paper").learning_rate(p) for p in (0, 0.49, 0.5, 0.8)] == pytest.approx(
        [0.1, 0.1, 0.01, 0.001]
    )
    assert [recipes.recipe("fast", "paper").learning_rate(p) for p in (0, 0.25, 0.5, 1)] == pytest.approx(
        [0, 0.1, 0.2, 0]
    )
    assert recipes.recipe("rst", "paper").learning_rate(0.25) == pytest.approx(0.05 * (1 + np.cos(np.pi / 4)))


def test_crops_and_flips_are_all_the_possible_ones():
    image = torch.arange(1, 17, dtype=torch.uint8).view(1, 1, 4, 4)
    padded = torch.nn.functional.pad(image, [1] * 4)[0] / 255
    crops = [padded[:, y : y + 4, x : x + 4] for y in range(3) for x in range(3)]
    made = crop_and_flip(image.expand(400, -1, -1, -1), Draws(torch.arange(400).int()), 1, True)
    assert torch.equal(made.unique(dim=0), torch.stack(crops + [crop.flip(2) for crop in crops]).unique(dim=0))


@pytest.mark.parametrize("kind", ["mixup", "cutmix", "cutout"])
def test_a_labels_weight_is_its_share_of_the_pixels(kind):
    labels = torch.arange(200) % 2
    images, targets = mix(
        labels.float().view(-1, 1, 1, 1).expand(-1, 3, 32, 32),
        torch.eye(2)[labels],
        Draws(torch.arange(200).int()),
        kind,
        50,
    )
    if kind == "cutout":
        blanked = (images[1::2, 0] == 0).sum((1, 2))
        assert (blanked.max(), targets[:, 1].tolist()) == (256, labels.tolist())
    else:
        assert_close(images.mean((1, 2, 3)), targets[:, 1])
        assert targets[::2, 1].std() > 0.1


def test_weight_averaging():
    r = rig("plain")
    average, start = (Average(r.defense.net, r.defense.setup.new_network().double(), 0.9), r.net[1].weight.clone())
    r.net[1].weight.data += 1
    average.update(torch.tensor(10**6))
    assert_close(average.net.model[1].weight, start + 0.1)


@pytest.mark.parametrize("size", [5, 5000])
def test_every_batch_has_the_pools_exact_share(size, digits_train):
    pool = Pool(
        from_arrays(torch.full((size, 1, 8, 8), 255, dtype=torch.uint8), torch.zeros(size)),
        torch.arange(size),
        ExtraData(),
    )
    batches = list(Batches(recipes.recipe("edm-data"), digits_train, 10, pool, CPU, Cluster()).epoch(0))
    assert len(batches) == len(digits_train) // 64
    assert {int((batch.images == 1).flatten(1).all(1).sum()) for batch in batches} == {round(0.7 * 64)}


def test_no_test_image_reaches_a_pool(digits, digits_train):
    images = torch.cat([digits.pixels[:50], torch.rand(30, 1, 8, 8)])
    np.savez("pool.npz", image=images.permute(0, 2, 3, 1), label=np.zeros(80, int))
    card = short("pgd-at", "digits", "out", pool="pool.npz", pool_share=0.5, mix="cutmix", averaging=0.9)
    assert (card.extra_data.kind, card.extra_data.images) == ("real", 30)


def test_rows_say_what_data_they_used(trained):
    rst, ddpm, edm = (Card.read(trained(name) / "model.json").extra_data for name in ("rst", "ddpm-data", "edm-data"))
    assert (rst.kind, "held back" in rst.note) == ("none", True)
    assert str(ddpm) == str(edm) == "synthetic, 4,000 images"


def test_generated_digits_fool_an_outside_classifier(trained, digits):
    from sklearn.neighbors import KNeighborsClassifier

    pool = np.load(trained("edm-data") / "pool/pool.npz")
    judge = KNeighborsClassifier(1).fit(digits.pixels.flatten(1), digits.labels)
    assert judge.score(pool["image"].reshape(-1, 64) / 255, pool["label"]) > 0.9
    assert np.bincount(pool["label"]).tolist() == [400] * 10


def test_the_sampler_meets_the_closed_form_for_gaussian_data():
    noise = torch.randn(50, 1, 2, 2)
    images = diffusion.sample(lambda x, sigma, _: x * 0.04 / (0.04 + sigma[0] ** 2), noise, torch.zeros(50), 40)
    assert_close(images, 0.2 * noise, atol=0.02, rtol=0)


def test_generation_resumes(trained, cli, monkeypatch):
    command = ["generate", "edm", "--n", 500, "--set", "generator_steps=300", "--labeller", trained("plain"), "--out"]
    cli(*command, "whole")
    write = Checkpoint.write

    def dying(self, state):
        write(self, state)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "write", dying)
    assert [cli(*command, "killed").status for _ in range(6)] == [130] * 5 + [0]
    assert np.array_equal(np.load("killed/pool.npz")["image"], np.load("whole/pool.npz")["image"])


def test_the_unet_generator_runs(tmp_path):
    pytest.importorskip("diffusers")
    data = from_arrays(torch.rand(8, 3, 16, 16), torch.arange(8) % 2)
    made = generation.generate(
        generation.Order("edm", 2, 2), data, architectures.build("demo", data.shape, 2), tmp_path
    )
    assert np.load(made.path)["image"].shape == (2, 16, 16, 3)
