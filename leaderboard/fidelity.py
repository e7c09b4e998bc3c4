"""What a zoo row says of its recipe: whose it is, what was changed, and how it stands to its published run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from leaderboard.entry import OURS
from leaderboard.published import table_1
from zoo import recipes
from zoo.recipe import Recipe

# Settings that do not change what is learned.
INCIDENTAL = {"seed", "compile", "monitor"}
HELD_OUT = "1,000 training images are held out for validation."
# How each `paper` recipe differs from the run behind Table 1's figure, beyond that.
DIFFERENCES = {
    "plain": "That model's recipe was not published, so this is a usual one for its network.",
    "pgd-at": "The attack has the 10 steps of the authors' code; their public model is described as having had 7.",
    "trades": "Like that figure, this row is at eps 0.031.",
    "mart": "The authors released no code for that run, so this is MART's loss in Carmon et al.'s recipe.",
    "llr": "The settings are those that the authors released for a WRN-28-8.",
    "rst": "",
    "cutmix-wa": "The authors' own 500K Tiny Images were never released, so the pool is Carmon et al.'s. "
    "The length and the pool's share are those of their released recipe for a WRN-28-10.",
    "ddpm-data": "That run's 100M images were never released. This is the authors' released recipe, a WRN-28-10 with "
    "1M images, but with label smoothing on the real images too.",
    "edm-data": "The batch of 1,024 and the rate of 0.4 are twice those of the authors' released 1M recipe; "
    "those of that run could not be confirmed.",
    "free": "",
    "fast": "The authors' code defaults to 15 epochs; that figure is probably from their 30-epoch run.",
    "yopo": "That figure is of a model that others retrained.",
}
# Where the recipe cannot be that run: the figure that it should come near instead.
NEAREST = {"ddpm-data": "87.33% clean and 60.75% robust, which Rebuffi et al. reach with this network, pool and CutMix"}


@dataclass(frozen=True)
class Standing:
    caveat: str  # a few words, shown wherever the row is ranked
    notes: str
    paper_url: str
    eps: float | str  # at which the row is measured


def standing(name: str, recipe: Recipe, settings: Mapping[str, Any]) -> Standing:
    own = recipes.recipe(name, recipe.scale, {"seed": recipe.seed})
    changes = ", ".join(
        f"{key}={json.dumps(value)}" for key, value in settings.items() if key not in INCIDENTAL and recipe != own
    )
    caveats = [OURS] * recipes.method_of(name).ours + [f"with {changes}"] * bool(changes)
    published = next(iter(table_1().query("recipe == @name").to_dict("records")), None)
    if not published or recipe.scale != "paper":
        return Standing("; ".join(caveats), "", published["url"] if published else "", recipe.eps)
    notes = [
        f"Table 1 gives {published['clean']:.2f}% clean and {published['robust']:.2f}% robust.",
        DIFFERENCES[name],
        HELD_OUT * (recipe.validation == own.validation),
        f"Unlike the published recipe, this run had {changes}." * bool(changes),
        f"The recipe should come near {NEAREST.get(name, 'the figure in Table 1')}.",
    ]
    caveats += ["not the run behind Table 1's figure"] * (name in NEAREST or bool(changes))
    # Some authors train at 0.031 where the figure is measured at 8/255.
    eps = published["eps"] if recipe.threat == own.threat else recipe.eps
    return Standing("; ".join(caveats), " ".join(filter(None, notes)), published["url"], eps)
