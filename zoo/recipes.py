"""The named recipes. Each is a scale's defaults, then the method's settings, then its settings for that scale."""

from collections.abc import Mapping
from typing import Any

from harness.errors import blamed_on, lookup
from harness.threat import Threat
from zoo.methods import METHODS, OTHER, Method, Settings, usual_eps
from zoo.recipe import Recipe, drops_at, peak_at
from zoo.tuning import tuned_rates

_CPU: Settings = dict(
    architecture="slim",
    activation="silu",
    eps="8/255",
    epochs=6,
    batch_size=256,
    optimizer="muon",
    lr=0.1,
    schedule=peak_at(0.1),
    attack_steps=2,
    attack_step_size=0.75,
    crop=0,
    select="last",
    validation=1000,
    monitor=250,
    half_weights=True,
    pool_size=200,
    generator_steps=400,
)
SCALES: dict[str, Settings] = {
    "demo": dict(
        architecture="demo",
        eps=0.15,
        epochs=30,
        batch_size=64,
        lr=0.06,
        schedule=peak_at(0.3),
        attack_steps=5,
        attack_step_size=0.4,
        crop=0,
        flip=False,
        validation=150,
        monitor=150,
        mixed_precision=False,
        pool_size=4000,
        generator_steps=2500,
    ),
    "cpu": _CPU,
    # Few images and many epochs, so that training overfits, which is what most of the methods are for.
    "scarce": dict(_CPU, labelled=5000, epochs=200, crop=4, check_every=10, pool_size=5000, generator_steps=3000),
    "gpu": dict(
        architecture="preact-resnet18",
        normalize="channels",
        eps="8/255",
        epochs=30,
        lr=0.2,
        schedule=peak_at(0.4),
        monitor=1000,
        pool_size=100_000,
        generator_steps=10_000,
    ),
    "paper": dict(
        architecture="preact-resnet18",
        eps="8/255",
        epochs=200,
        lr=0.1,
        schedule=drops_at(200, 100, 150),
        monitor=1000,
        pool_size=1_000_000,
        generator_steps=400_000,
    ),
}
DEFAULT_DATA = dict.fromkeys(SCALES, "cifar10") | {"demo": "digits"}

# Overrides that also apply to the recipes which a recipe builds on.
INHERITED = {
    "seed",
    "architecture",
    "activation",
    "normalize",
    "epoch_size",
    "batch_size",
    "train_size",
    "labelled",
    "validation",
    "monitor",
    "check_every",
    "crop",
    "flip",
    "compile",
}
_OF_THE_SOUP = {"name", "scale", "defense", "parents", "start_from", "norm", "eps", "epochs", "mirror", "certify"}
INGREDIENT_SETTINGS = Recipe.model_fields.keys() - _OF_THE_SOUP


def method_of(name: str) -> Method:
    """A named method, or PGD-AT's recipe around the user's own `FILE.py:Class`."""
    if ".py:" in name:
        return Method(name.rpartition(":")[2], OTHER, "", dict(defense=name))
    return lookup(METHODS, name, "recipe")


def run_name(name: str, seed: int, scale: str = "cpu") -> str:
    """Of a row or its folder. The scale is named only where several share a folder."""
    return name + f"-{scale}" * (scale != "cpu") + f"-seed{seed}" * bool(seed)


def _standard(method: Method, scale: str) -> Settings:
    """The recipe as the zoo has it, before any override."""
    defaults = lookup(SCALES, scale, "scale")
    if scale == "paper":
        return defaults | method.always | method.scales.get(scale, {})
    length = {"epochs": max(1, round(defaults["epochs"] * method.length))}
    merged = defaults | length | method.always | method.scales.get("short", {})
    if scale == "scarce":  # the same network and optimizer as `cpu`, for another length
        merged |= method.scales.get("cpu", {}) | {"epochs": merged["epochs"]}
    return merged | method.scales.get(scale, {})


def _tuned(name: str, scale: str) -> Settings:
    return {"lr": tuned_rates()[name]} if scale == "scarce" and name in tuned_rates() else {}


def _implied(name: str, scale: str, standard: Settings, overrides: Settings) -> Settings:
    """What follows from the user's settings, unless they say otherwise."""
    implied: Settings = {}
    if (standard | overrides).get("pool"):
        # An outside pool takes the place of generated or held-back images. Only `rst` labels one of the user's.
        relabelled = name == "rst" and "pool" in overrides
        implied |= dict(generator=None, held_back=0, labeller="plain" if relabelled else None)
        implied |= dict(pool_kind="synthetic") if standard.get("generator") else {}
    norm = Threat.parse(str(overrides.get("norm", standard.get("norm", "Linf"))), 0).norm
    if norm != standard.get("norm", "Linf"):
        implied["eps"] = usual_eps(norm, scale)
    return implied


def recipe(name: str, scale: str = "demo", overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Settings that are not fields of `Recipe` go to the defense."""
    method, overrides = method_of(name), dict(overrides or {})
    standard = _standard(method, scale) | _tuned(name, scale)
    with blamed_on(f"bad setting for {name}"):
        merged = standard | _implied(name, scale, standard, overrides) | overrides
        if merged["defense"] == "soup" and merged["epochs"]:
            merged |= dict(epochs=0, ingredient_epochs=merged["epochs"])
        fields = {key: merged.pop(key) for key in list(merged) if key in Recipe.model_fields}
        return Recipe.model_validate(
            {"name": method.title if ".py:" in name else name, "scale": scale, "settings": merged} | fields
        )


def parent_overrides(child: Recipe, parent: str, overrides: Mapping[str, Any]) -> Settings:
    inherited = {key: value for key, value in overrides.items() if key in INHERITED}
    if parent == "rst-labeller":
        inherited["held_back"] = child.held_back
    if child.defense == "soup":  # all of its training is its ingredients'
        inherited |= {key: value for key, value in overrides.items() if key in INGREDIENT_SETTINGS}
        if epochs := child.settings.get("ingredient_epochs"):
            inherited["epochs"] = epochs
        if "eps" in overrides and recipe(parent, child.scale).threat.norm == child.threat.norm:
            inherited["eps"] = overrides["eps"]
    return inherited
