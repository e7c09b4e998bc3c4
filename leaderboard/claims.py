"""The review's claims, each judged on rows that are stored. Nothing is trained or attacked here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from harness.errors import InputError
from leaderboard.entry import Scored
from leaderboard.published import table_1
from leaderboard.study import Effect, Study, Verdict
from zoo import methods, recipes
from zoo.cost import flops_per_example

CONFIDENCE = 0.95
MARGIN = 0.02  # what a cheaper method may lose, and still be said to match

Rows = Mapping[str, Sequence[Scored]]  # a recipe's seeds


@dataclass(frozen=True)
class Claim:
    text: str
    recipe: str
    baseline: str
    cheaper: bool = False  # as robust for less work, in place of more robust


CLAIMS = (
    Claim("TRADES is more robust than PGD-AT", "trades", "pgd-at"),
    Claim("Unlabelled real images add robustness", "rst", "trades"),
    Claim("Images from a DDPM add robustness", "ddpm-data", "trades"),
    Claim("Images from an EDM add robustness", "edm-data", "trades"),
    Claim("CutMix with weight averaging adds robustness", "cutmix-wa", "trades"),
    Claim("Early stopping keeps robustness that longer training loses", "early-stopping", "pgd-at"),
    Claim("Fast AT matches PGD-AT at a fraction of the cost", "fast", "pgd-at", cheaper=True),
    Claim("Free AT matches PGD-AT at a fraction of the cost", "free", "pgd-at", cheaper=True),
)


def _accuracies(seeds: Sequence[Scored]) -> np.ndarray:
    return np.array([scored.robust.mean() for scored in seeds])


def seed_variance(rows: Rows) -> tuple[float, int]:
    """Of a row's robust accuracy, pooled since two seeds alone say little, with its degrees of freedom."""
    groups = [_accuracies(seeds) for name, seeds in rows.items() if name != "plain"]
    freedom = sum(len(group) - 1 for group in groups)
    return sum(float(np.square(group - group.mean()).sum()) for group in groups) / max(freedom, 1), freedom


def difference(first: np.ndarray, second: np.ndarray, variance: float, freedom: int) -> tuple[float, float]:
    """The mean difference of two (seeds, examples) tables of outcomes, and half the width of its interval."""
    paired = first.mean(0) - second.mean(0)
    parts = np.array([paired.var(ddof=1) / len(paired), variance * (1 / len(first) + 1 / len(second))])
    if not parts.sum():
        return float(paired.mean()), 0.0
    satterthwaite = parts.sum() ** 2 / (parts**2 / [len(paired) - 1, max(freedom, 1)]).sum()
    return float(paired.mean()), float(stats.t.ppf((1 + CONFIDENCE) / 2, satterthwaite) * np.sqrt(parts.sum()))


def verdict(low: float, high: float, cost: float | None) -> Verdict:
    if cost is not None and cost >= 1:
        return "contradicted"
    bar = 0 if cost is None else -MARGIN
    return "supported" if low > bar else "contradicted" if high < bar else "undecided"


def _flops(scored: Scored) -> float:
    """Per example of an epoch, whose length the rows of a scale share."""
    recipe = recipes.recipe(scored.entry.recipe, scored.entry.scale)
    return recipe.epochs * flops_per_example(recipe, scored.main.data.shape, scored.main.model.classes)


def _has_real_pool(seeds: Sequence[Scored]) -> bool:
    extra = seeds[0].entry.details.extra_data
    return extra is not None and extra.kind == "real"


def _judged(claim: Claim, rows: Rows) -> Effect | None:
    if claim.recipe not in rows:
        return None
    own = rows[claim.recipe]
    # So that a pool's effect is not put down to something else, the baseline then has one too.
    baseline = "rst" if claim.recipe != "rst" and _has_real_pool(own) else claim.baseline
    if baseline not in rows:
        return None
    first, second = (np.stack([scored.robust for scored in seeds]) for seeds in (own, rows[baseline]))
    effect, reach = difference(first, second, *seed_variance(rows))
    cost = _flops(own[0]) / _flops(rows[baseline][0]) if claim.cheaper else None
    return Effect(
        claim=claim.text,
        rows=(methods.METHODS[claim.recipe].title, methods.METHODS[baseline].title),
        seeds=(len(first), len(second)),
        effect=effect,
        interval=(effect - reach, effect + reach),
        cost=cost,
        verdict=verdict(effect - reach, effect + reach, cost),
    )


def comparable_rows(entries: Sequence[Scored], scale: str) -> Rows:
    """The reviewed methods as the zoo has them, on the board and training data that most of them share."""
    groups: dict[tuple[str, str], dict[str, list[Scored]]] = {}
    for scored in entries:
        entry = scored.entry
        # A flagged figure may be too high, and a caveat marks changed settings or a recipe of our own.
        if entry.scale == scale and entry.recipe in methods.METHODS and not entry.caveat and not scored.flags:
            groups.setdefault((scored.board, entry.trained_on), {}).setdefault(entry.recipe, []).append(scored)
    return max(groups.values(), key=len, default={})


def _rank_correlation(rows: Rows) -> float | None:
    published = table_1().set_index("recipe")["robust"]
    if not set(published.index) <= rows.keys():
        return None
    measured = pd.Series({name: _accuracies(rows[name]).mean() for name in published.index})
    return float(measured.corr(published, method="spearman"))


def judge_claims(entries: Sequence[Scored], scale: str) -> Study:
    rows = comparable_rows([scored for scored in entries if scored.main.n > 1], scale)
    effects = [effect for claim in CLAIMS if (effect := _judged(claim, rows))]
    if not effects:
        raise InputError(
            f"no claim has both its rows at {scale} scale, unflagged and with the recipes' own settings; "
            "make them with `epsboard reproduce`"
        )
    accuracies = {
        methods.METHODS[name].title: {
            "Standard": np.mean([scored.main.clean_accuracy for scored in rows[name]]),
            "Robust": _accuracies(rows[name]).mean(),
        }
        for name in methods.SCARCE_ROWS
        if name in rows
    }
    any_row = next(iter(rows.values()))[0]
    return Study(
        topic="claims",
        scale=scale,
        settings={},
        trained_on=any_row.entry.trained_on,
        data=any_row.main.data,
        n=any_row.main.n,
        threats=[any_row.main.threat],
        environment=any_row.main.environment,
        rerun=["epsboard", "study", "claims", "--scale", scale],
        accuracies=accuracies,
        effects=effects,
        rank_correlation=_rank_correlation(rows),
    )
