"""The named recipes. Each is a scale's defaults, then the method's settings, then its settings for that scale."""

from collections.abc import Mapping
from typing import Any

from harness.errors import blamed_on, lookup
from zoo.methods import METHODS, OTHER, Method, Settings
from zoo.recipe import Recipe, drops_at, peak_at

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
    "cpu": dict(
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
    ),
    "gpu": dict(
        architecture="preact-resnet18",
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
DEFAULT_DATA = {"demo": "digits", "cpu": "cifar10", "gpu": "cifar10", "paper": "cifar10"}

# Overrides that also apply to the recipes which a recipe builds on.
INHERITED = {
    "seed",
    "architecture",
    "activation",
    "epoch_size",
    "batch_size",
    "train_size",
    "validation",
    "monitor",
    "crop",
    "flip",
    "compile",
}


def method_of(name: str) -> Method:
    """A named method, or PGD-AT's recipe around the user's own `FILE.py:Class`."""
    if ".py:" in name:
        return Method(name.rpartition(":")[2], OTHER, "", dict(defense=name))
    return lookup(METHODS, name, "recipe")


def recipe(name: str, scale: str = "demo", overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Settings that are not fields of `Recipe` go to the defense."""
    method, defaults, overrides = method_of(name), lookup(SCALES, scale, "scale"), dict(overrides or {})
    short = {} if scale == "paper" else {"epochs": max(1, round(defaults["epochs"] * method.length))}
    merged = defaults | short | method.always
    merged |= (method.scales.get("short", {}) if short else {}) | method.scales.get(scale, {})
    if overrides.get("pool"):
        # An outside pool takes the place of generated or held-back images.
        merged |= dict(generator=None, held_back=0, labeller="plain" if name == "rst" else None)
        merged |= dict(pool_kind="synthetic") if method.always.get("generator") else {}
    merged |= overrides
    fields = {key: merged.pop(key) for key in list(merged) if key in Recipe.model_fields}
    with blamed_on(f"bad setting for {name}"):
        return Recipe.model_validate(
            {"name": method.title if ".py:" in name else name, "scale": scale, "settings": merged} | fields
        )


def parent_overrides(child: Recipe, parent: str, overrides: Mapping[str, Any]) -> Settings:
    inherited = {key: value for key, value in overrides.items() if key in INHERITED}
    return inherited | ({"held_back": child.held_back} if parent == "rst-labeller" else {})
