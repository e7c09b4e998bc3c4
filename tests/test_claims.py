from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from leaderboard import claims, store
from leaderboard.study import read_studies
from zoo import methods, recipes
from zoo.card import ExtraData


def test_intervals_cover_the_true_effect_when_both_seeds_and_images_vary():
    random, covered, reaches = np.random.default_rng(0), 0, []
    for _ in range(600):
        hardness = random.random(500)
        tables = [hardness < mean + 0.02 * random.normal(size=(2, 1)) for mean in (0.35, 0.3, *[0.3] * 6)]
        variance = np.mean([table.mean(1).var(ddof=1) for table in tables])
        effect, reach = claims.difference(tables[0], tables[1], variance, len(tables))
        covered += abs(effect - 0.05) <= reach
        reaches.append(reach)
    assert 0.93 < covered / 600 < 0.985
    assert np.mean(reaches) < 0.06


@pytest.mark.parametrize(
    ("low", "high", "cost", "verdict"),
    [
        (0.001, 0.02, None, "supported"),
        (-0.001, 0.02, None, "undecided"),
        (0, 0, None, "undecided"),
        (-0.02, -0.001, None, "contradicted"),
        (-0.015, -0.001, 0.5, "supported"),
        (-0.03, 0.01, 0.5, "undecided"),
        (-0.05, -0.03, 0.5, "contradicted"),
        (0.01, 0.02, 1.1, "contradicted"),
    ],
)
def test_verdicts(low, high, cost, verdict):
    assert claims.verdict(low, high, cost) == verdict


@pytest.fixture
def measured(cli, monkeypatch):
    """Two rows of a demo scale that is made short."""
    brief = {"epochs": 2, "epoch_size": 320, "validation": 20, "monitor": 8, "eps": 0.3}
    monkeypatch.setitem(recipes.SCALES, "demo", recipes.SCALES["demo"] | brief)
    cli("reproduce", "pgd-at", "fast", "--n", 20, "--no-confirm", "--no-site", "--out", ".")
    return store.read_entries(Path("results"))


def test_the_page_is_made_of_stored_rows(measured, cli):
    outcome = cli("study", "claims", "--out", ".")
    (study,) = read_studies(Path("results"))
    (effect,), (fast, pgd) = study.effects, measured
    assert effect.effect == pytest.approx(fast.robust.mean() - pgd.robust.mean())
    assert effect.cost == pytest.approx((2 + 3) / (10 + 3), abs=0.02)
    page = Path("site/studies/claims.html").read_text()
    assert all(cell in page for cell in effect.cells.values())
    assert effect.claim in outcome.out
    assert cli("study", "claims", "--scale", "gpu", "--out", ".").refused("epsboard reproduce")


def test_only_like_rows_are_compared(measured):
    def row(name, robust, extra="none", **fields):
        details = measured[0].entry.details.model_copy(update={"extra_data": ExtraData(kind=extra)})
        made = replace(
            measured[0], entry=measured[0].entry.model_copy(update={"recipe": name, "details": details} | fields)
        )
        vars(made)["robust"] = np.arange(20) < robust
        return made

    order = claims.table_1().sort_values("robust")
    rows = [row(name, place, extra) for place, (name, extra) in enumerate(order[["recipe", "extra_data"]].to_numpy())]
    strays = [
        row("trades", 20, caveat="with epochs=99"),
        row("trades", 20, trained_on="other"),
        row("rst", 0, scale="x"),
    ]
    study = claims.judge_claims(rows + strays, "demo")
    effects = {effect.rows[0]: (effect.rows[1], effect.seeds, round(20 * effect.effect)) for effect in study.effects}
    assert study.rank_correlation == pytest.approx(1)
    assert effects["TRADES"] == ("PGD-AT", (1, 1), 3)
    assert effects[methods.METHODS["cutmix-wa"].title] == ("Robust self-training", (1, 1), 2)
