"""Recipes against their authors' runs, the settings that imply others, and the `scarce` scale."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import zoo
from benchmarks import rows
from harness.cluster import Cluster
from harness.data.arrays import from_arrays
from harness.errors import InputError
from leaderboard.fidelity import standing
from leaderboard.published import table_1
from tests.rig import CPU, SHAPE, rig
from zoo import architectures, methods, recipes, tuning
from zoo.averaging import Average
from zoo.batches import Batches, crop_and_flip
from zoo.card import Card
from zoo.cost import flops_per_example
from zoo.defenses.fast_ibp import smoothed
from zoo.forecast import Forecast
from zoo.network import Network
from zoo.pools import read_pool
from zoo.recipe import dip_at, peak_at
from zoo.training import check_recipe
from zoo.updates import Updates

CIFAR = 3, 32, 32
BRIEF = {"epochs": 1, "epoch_size": 64, "validation": 20, "monitor": 8}


@pytest.mark.parametrize("optimizer", ["sgd", "nesterov"])
def test_rate_and_momentum_cycle_as_under_torchs_scheduler(optimizer):
    settings = {"optimizer": optimizer, "lr": 0.2, "schedule": peak_at(0.5), "momentum": dip_at(0.5)}
    recipe = recipes.recipe("fast", "demo", settings)
    ours, theirs = (nn.Parameter(torch.ones(2, 2)) for _ in range(2))
    updates = Updates(recipe, [ours], 10, Cluster())
    descent = torch.optim.SGD([theirs], 0.2, 0.9, weight_decay=5e-4, nesterov=optimizer == "nesterov")
    # Our schedule is read in the middle of each update, so torch's takes two half steps.
    cycle = torch.optim.lr_scheduler.CyclicLR(descent, 0, 0.2, step_size_up=10)
    descent.step()
    for _ in range(10):
        cycle.step()
        updates.backward(ours.sin().sum())
        updates.update()
        theirs.grad = theirs.detach().cos()
        descent.step()
        cycle.step()
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("name", "decayed"), [("pgd-at", False), ("free", False), ("cutmix-wa", False), ("trades", True)]
)
def test_norms_decay_only_where_the_authors_do(name, decayed):
    filters, scales = nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2))
    updates = Updates(recipes.recipe(name, "paper", {"lr": 10}), [filters, scales], 2, Cluster())
    updates.backward(0 * (filters + scales).sum())
    updates.update()
    assert (filters < 1).all()
    assert bool((scales < 1).all()) == decayed


@pytest.mark.parametrize(("name", "axes"), [("pgd-at", (1, 2, 3)), ("fast", (0, 2, 3))])
def test_inputs_are_standardized_by_image_or_by_channel(name, axes):
    images = torch.rand(64, 3, 8, 8) * torch.tensor([0.2, 0.5, 1]).view(3, 1, 1) * torch.rand(64, 1, 1, 1)
    recipe = recipes.recipe(name, "paper", {"architecture": "wrn-10-1"})
    first = architectures.of_recipe(recipe, (3, 8, 8), 2, from_arrays(images, torch.arange(64) % 2))[0]
    std, mean = torch.std_mean(first(images), axes, correction=0)
    assert_close((mean, std), (0 * mean, 0 * std + 1), atol=1e-3, rtol=0)
    assert first(torch.zeros(1, 3, 8, 8)).isfinite().all()


def test_a_models_normalization_comes_back_with_its_weights(digits_train):
    zoo.train("plain", "demo", digits_train, "out", settings=BRIEF | {"normalize": "channels"})
    layer = next(layer for layer in zoo.load("out").modules() if hasattr(layer, "std"))
    assert_close(layer(digits_train.images(torch.arange(1000))).std(), torch.tensor(1.0), atol=0.02, rtol=0)


def test_cutmix_keeps_statistics_of_adversarial_images_alone():
    r = rig("cutmix-wa", architecture="small")
    naive = copy.deepcopy(r.net)
    naive(r.start)
    r.defense.loss(r.batch, r.start).backward()
    assert_close(r.net.state_dict(), naive.state_dict())


def test_nuat_aims_its_attack_away_from_logits_of_the_training_mode():
    r, seen = rig("nuat", architecture="small"), []
    penalty, expected = r.defense.penalty, copy.deepcopy(r.net).train()(r.x)
    r.defense.penalty = lambda batch, clean, moved: seen.append(clean) or penalty(batch, clean, moved)
    r.defense.perturb(r.batch)
    assert_close(seen, [expected])


def test_ikl_averages_statistics_too_and_shifts_weights_only_after_ten_epochs():
    r = rig("ikl", architecture="small")
    average = Average(r.defense.net, r.defense.setup.new_network().double(), 0.9, statistics=True)
    r.net[2].running_mean += 1
    average.update(torch.tensor(10**6))
    average.finish_epoch()
    assert_close(average.net.model[2].running_mean, torch.full((32,), 0.1).double())
    passes = [rig("ikl", progress=epoch / 200) for epoch in (9.9, 10)]
    assert [(r.step() is not None, int(r.updates.losses)) for r in passes] == [(True, 1), (True, 2)]


def test_fast_ibp_has_its_authors_slow_start_and_padding():
    assert smoothed(torch.tensor([0, 10 / 80, 1])).tolist() == pytest.approx([0, 0.005, 1], abs=3e-4)
    recipe, image = recipes.recipe("fast-ibp", "paper"), torch.randint(1, 256, (1, 1, 6, 6), dtype=torch.uint8)
    draws = Batches(recipe, from_arrays(image, torch.zeros(1)), 2, None, CPU, Cluster()).draws
    made = crop_and_flip(image.expand(len(draws.keys), -1, -1, -1), draws, recipe.crop, False, edge=True)
    possible = nn.functional.pad(image / 255, [2] * 4, "replicate").unfold(2, 6, 1).unfold(3, 6, 1).reshape(25, 36)
    assert (made.flatten(1)[:, None] == possible).all(2).any(1).all()


def test_trades_ends_with_two_epochs_at_the_low_rate():
    recipe = recipes.recipe("trades", "paper")
    assert [recipe.learning_rate((epoch + 0.5) / 76) for epoch in (73, 74, 75)] == pytest.approx([0.1, 0.01, 0.01])


@pytest.mark.parametrize("row", table_1().to_dict("records"), ids=lambda row: row["recipe"])
def test_a_paper_row_is_the_published_run_or_says_that_it_is_not(row):
    recipe = recipes.recipe(row["recipe"], "paper")
    stands = standing(row["recipe"], recipe, {"seed": 0})
    network = recipe.architecture.replace("preact-resnet18-wong", "preactresnet-18")
    assert bool(stands.caveat) == (network != row["architecture"].lower())
    assert bool(recipe.pool) == (row["extra_data"] != "none")
    assert (f"{row['robust']:.2f}% robust" in stands.notes, stands.eps) == (True, row["eps"])
    shorter = standing(row["recipe"], recipes.recipe(row["recipe"], "paper", {"epochs": 15}), {"epochs": 15})
    assert shorter.caveat == "with epochs=15; not the run behind Table 1's figure"


@pytest.mark.parametrize("name", ["mart", "rst", "cutmix-wa", "ddpm-data", "edm-data"])
def test_a_published_pool_is_asked_for_before_anything_is_loaded_or_written(name, cli):
    assert cli("train", name, "--scale", "paper", "--data", "nothing.npz", "--out", "out").refused("save that as")
    assert not Path("out").exists()
    check_recipe(recipes.recipe(name, "paper", {"pool": "mine.npz"}))


def test_a_pool_in_the_layout_of_carmon_et_al_loads():
    pixels, labels = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8), np.arange(6)
    Path("pool.pickle").write_bytes(pickle.dumps({"data": pixels, "extrapolated_targets": labels, "ti_index": -labels}))
    pool = read_pool(Path("pool.pickle"), from_arrays(torch.rand(2, *CIFAR), torch.arange(2)), 10, None)
    assert np.array_equal(pool.pixels.permute(0, 2, 3, 1), pixels)
    assert pool.labels.tolist() == labels.tolist()


def test_another_file_cannot_pass_for_a_published_pool(digits_train):
    Path("cache/pools").mkdir(parents=True)
    np.savez("cache/pools/cifar10_ddpm.npz", image=np.zeros((4, 8, 8, 1), np.uint8), label=np.zeros(4, int))
    with pytest.raises(InputError, match="is for CIFAR-10"):
        zoo.train("ddpm-data", "demo", digits_train, "out", settings=BRIEF | {"pool": "ddpm-1m"})


@pytest.mark.parametrize(
    ("name", "scale", "settings", "eps"),
    [
        ("pgd-at", "cpu", {"norm": "L2"}, 128 / 255),
        ("trades", "paper", {"norm": "l1"}, 12),
        ("pgd-at", "demo", {"norm": "L2"}, 0.75),
        ("pgd-at-l2", "cpu", {"norm": "Linf"}, 8 / 255),
        ("trades", "paper", {"norm": "linf"}, 0.031),
        ("pgd-at", "cpu", {"norm": "L2", "eps": 0.25}, 0.25),
    ],
)
def test_a_norm_brings_its_own_radius(name, scale, settings, eps):
    assert recipes.recipe(name, scale, settings).eps == pytest.approx(eps)


def test_a_soups_epochs_go_to_its_ingredients(digits_train):
    card = zoo.train("soup", "demo", digits_train, "out", settings=BRIEF | {"epochs": 2})
    assert card.recipe.epochs == 0
    assert [Card.read(Path("out/parents", name, "model.json")).recipe.epochs for name in card.recipe.parents] == [2] * 3
    states = [zoo.load(f"out/parents/{name}").state_dict() for name in card.recipe.parents]
    mean = {key: 0.6 * states[0][key] + 0.2 * states[1][key] + 0.2 * states[2][key] for key in states[0]}
    assert_close(dict(zoo.load("out").state_dict()), mean)


@pytest.mark.parametrize(("steps", "said"), [(100, ""), (7200, "estimated time 2 hours")])
def test_a_long_run_says_once_how_long_it_will_take(steps, said, capsys):
    times = iter([0, 30, 30, 31])  # the first step is slow
    forecast = Forecast("training", steps, CPU, lambda: next(times))
    for _ in range(5):
        with forecast.step():
            pass
    error = capsys.readouterr().err
    assert (said in error, len(error.splitlines())) == (True, bool(said))


@pytest.mark.parametrize("side", [4, 8, 12])
def test_mixed_precision_gives_the_true_gradient_on_tiny_maps(side):
    torch.manual_seed(0)
    shape, recipe = (3, side, side), recipes.recipe("plain", "cpu")
    exact, images = architectures.build("slim", shape, 4, "silu"), torch.rand(16, *shape)
    mixed = Network(copy.deepcopy(exact), recipe, CPU, shape)
    for net in mixed, exact:
        nn.functional.cross_entropy(net(images), torch.arange(16) % 4).backward()
    for ours, theirs in zip(mixed.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 0.1 * theirs.grad.norm()


def test_flops_are_those_of_the_passes():
    # The demo network on 8x8 images: a convolution to 16x4x4, and two dense layers. The first needs no input gradient.
    first, rest = 2 * 16 * 16 * 9, 2 * (256 * 128 + 128 * 10)
    assert flops_per_example(recipes.recipe("plain"), SHAPE, 10) == 2 * first + 3 * rest
    assert flops_per_example(recipes.recipe("free"), SHAPE, 10) == 4 * 3 * (first + rest)


def test_the_long_speedrun_keeps_to_its_budget():
    recipe = recipes.recipe("speedrun-long", "cpu")
    assert recipe.epochs * 49_000 * flops_per_example(recipe, CIFAR, 10) < 1.9e15  # the rest is Muon's and the checks'
    assert recipe.half_weights
    assert 2 * sum(weight.numel() for weight in architectures.of_recipe(recipe, CIFAR, 10).parameters()) < 7.5e6
    assert (recipe.pool_share, "not like for like" in standing("speedrun-long", recipe, {}).caveat) == (0, True)


def test_scarce_rows_have_the_ingredients_of_their_published_ones():
    for row in table_1().to_dict("records"):
        recipe = recipes.recipe(row["recipe"], "scarce")
        kind = "synthetic" if recipe.generator else "real" if recipe.pool_share else "none"
        assert (kind, recipe.labelled, recipe.architecture) == (row["extra_data"], 5000, "slim")


def test_a_scarce_pool_is_the_unlabelled_rest_and_is_called_extra(digits_train):
    settings = BRIEF | {"labelled": 200, "epoch_size": 16, "batch_size": 16}
    card = zoo.train("mart", "demo", digits_train, "out", settings=settings | {"pool_share": 0.5, "labeller": "plain"})
    assert (card.extra_data.kind, card.extra_data.images) == ("real", len(digits_train) - 220)
    labeller = Card.read(Path("out/parents/plain/model.json"))
    assert labeller.seen.overlap(digits_train.digests) == pytest.approx(200 / len(digits_train), abs=0.02)


def test_validation_data_chooses_among_equal_trials(digits_train, monkeypatch):
    for name, finished in ("fast", 3), ("free", 2):
        for job, rate, score in list(zip(rows.trials_of(name, Path()), tuning.RATES, (0.2, 0.4, 0.3), strict=True))[
            :finished
        ]:
            zoo.train(name, "demo", digits_train, job.model, settings=BRIEF | {"lr": rate})
            log = pd.read_csv(job.model / "log.csv")
            log.assign(validation_pgd=score, train_pgd=1 - score).to_csv(job.model / "log.csv", index=False)
    trials = Path("trials.csv").resolve()
    trials.write_text(",".join(tuning.COLUMNS) + "\nmart,0.05,0.5,0.3\nfast,7,1,1\n")
    rows.record_trials(["fast", "free"], Path(), trials)
    assert tuning.tuned_rates(trials) == {"mart": 0.05, "fast": tuning.RATES[1]}
    monkeypatch.setattr(recipes, "tuned_rates", lambda: tuning.tuned_rates(trials))
    assert [recipes.recipe("mart", scale).lr for scale in ("scarce", "cpu")] == [0.05, 0.1]


def test_every_tuned_recipe_had_the_same_trials():
    trials = pd.read_csv(tuning.TRIALS)
    assert set(trials.recipe) <= set(methods.SCARCE_ROWS)
    assert sorted(trials.lr) == sorted(tuning.RATES * trials.recipe.nunique())
