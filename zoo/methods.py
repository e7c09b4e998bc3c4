"""The review's methods, each with the settings by which it differs from a scale's defaults."""

from dataclasses import dataclass, field
from typing import Any

from zoo.recipe import dip_at, drops_at, peak_at

Settings = dict[str, Any]

REGULARIZATION = "Regularization"
ENSEMBLES = "Ensembles"
DATA = "Data generation and augmentation"
EFFICIENT = "Efficient training"
OTHER = "Other"
CERTIFIED = "Certified"
BASELINES = "Baselines"
FAMILIES = (REGULARIZATION, ENSEMBLES, DATA, EFFICIENT, OTHER, CERTIFIED, BASELINES)


@dataclass(frozen=True)
class Method:
    title: str
    family: str | None  # None for a recipe that only serves others
    citation: str
    always: Settings
    # Keyed by scale. "short" is every scale but `paper`, and `scarce` starts from `cpu`.
    scales: dict[str, Settings] = field(default_factory=dict)
    # Epochs at the short scales, as a multiple of the scale's.
    length: float = 1.0

    @property
    def ours(self) -> bool:
        """Made for this project, and not like for like with the reviewed methods."""
        return bool(self.always["defense"] == "speedrun")


def _method(
    title: str, family: str | None, citation: str, always: Settings, length: float = 1.0, **scales: Settings
) -> Method:
    return Method(title, family, citation, always, scales, length)


def usual_eps(norm: str, scale: str) -> float | str:
    """The radius that CIFAR-10's benchmarks use under this norm, or one as hard for digits."""
    radii: dict[str, tuple[str, float]] = {"Linf": ("8/255", 0.15), "L2": ("128/255", 0.75), "L1": ("12", 1.5)}
    return radii[norm][scale == "demo"]


_MADRY_NETWORK = dict(architecture="wrn-34-10", normalize="image", decay_norms=False)
_MADRY = dict(
    _MADRY_NETWORK, epochs=205, schedule=drops_at(205, 102.5, 153.75), weight_decay=2e-4, attack_statistics="batch"
)
_CYCLIC = dict(lr=0.2, schedule=peak_at(0.5), momentum=dip_at(0.5))
_WONG = dict(_CYCLIC, architecture="preact-resnet18-wong", normalize="channels", epochs=30, select="last")
_RICE = dict(normalize="channels", attack_statistics="batch")
_EPS_031 = dict(eps=0.031, attack_step_size=0.007 / 0.031)
_REBUFFI = dict(
    architecture="wrn-28-10",
    activation="silu",
    normalize="channels",
    norm_momentum=0.01,
    decay_norms=False,
    batch_size=1024,
    epochs=400,
    lr=0.4,
    optimizer="nesterov",
    schedule=peak_at(0.025),
    cosine=True,
    attack_adam=0.1,
    attack_statistics="batch",
)
_CARMON = dict(
    _EPS_031,
    architecture="wrn-28-10",
    batch_size=256,
    schedule=((0, 1), (1, 0)),
    cosine=True,
    optimizer="nesterov",
    pool="tiny-images-500k",
    pool_share=0.5,
)
_AVERAGED = dict(defense="trades", averaging=0.995)
_DEEPMIND = dict(_AVERAGED, start="uniform", clean_statistics=False)
_GENERATED = dict(pool_share=0.7, label_smoothing=0.1, labeller="plain")
# From noise, a KL attack spends its first step on finding a direction.
_KL_ATTACK = dict(start="fgsm", attack_steps=1, attack_step_size=1.25)
_SMALL_POOL = dict(_KL_ATTACK, pool_share=0.01)
_SINGLE_STEP = dict(attack_statistics="batch")
_SPEEDRUN = dict(
    defense="speedrun", optimizer="muon", lr=0.1, schedule=peak_at(0.1), stop_on_collapse=True, mirror=True
)
_LONG_SPEEDRUN = dict(
    architecture="compact",
    activation="silu",
    normalize="channels",
    epochs=42,
    batch_size=512,
    lr=0.06,
    crop=2,
    select="last",
    check_every=7,
    noise=1.5,
    radii=(0.5, 1.15),
    sharpness=2,
)
_CERTIFIED = dict(
    activation="relu", optimizer="adam", weight_decay=0, select="last", certify=True, mixed_precision=False
)
_FINE_TUNED = dict(defense="pgd-at", start_from="pgd-at", select="last")


def _mixed(title: str, mix: str, **scales: Settings) -> Method:
    always = dict(_DEEPMIND, mix=mix, attack_labels=mix != "cutout")
    usual = dict(cpu=_KL_ATTACK if mix == "cutout" else {}, paper=_REBUFFI)
    return Method(title, DATA, "Rebuffi et al., 2021", always, usual | scales)


def _fine_tuned(norm: str) -> Method:
    return _method(
        f"PGD-AT fine-tuned for {norm}",
        None,
        "Croce et al., 2023",
        dict(_FINE_TUNED, norm=norm, eps=usual_eps(norm, "paper"), lr=0.01),
        0.2,
        demo=dict(eps=usual_eps(norm, "demo")),
        paper=dict(_MADRY_NETWORK, epochs=10, schedule=peak_at(0.3)),
    )


METHODS: dict[str, Method] = {
    "plain": _method(
        "Plain training", BASELINES, "", dict(defense="plain", select="last"), paper=dict(architecture="wrn-28-10")
    ),
    "fgsm": _method(
        "FGSM-AT",
        BASELINES,
        "Goodfellow et al., 2015",
        dict(_SINGLE_STEP, defense="fgsm", select="last"),
        paper=dict(_WONG, epochs=15),
    ),
    "pgd-at": _method("PGD-AT", BASELINES, "Madry et al., 2018", dict(defense="pgd-at", select="last"), paper=_MADRY),
    "early-stopping": _method(
        "PGD-AT with early stopping",
        BASELINES,
        "Rice et al., 2020",
        dict(defense="pgd-at", schedule=drops_at(200, 100, 150), select="best"),
        demo=dict(lr=0.03),
        cpu=dict(lr=0.06),
        gpu=dict(lr=0.1),
        paper=_RICE,
    ),
    "trades": _method(
        "TRADES",
        REGULARIZATION,
        "Zhang et al., 2019b",
        dict(defense="trades"),
        cpu=_KL_ATTACK,
        paper=dict(
            _EPS_031, architecture="wrn-34-10", epochs=76, schedule=drops_at(76, 74), weight_decay=2e-4, select="last"
        ),
    ),
    "mart": _method(
        "MART",
        REGULARIZATION,
        "Wang et al., 2020",
        dict(defense="mart"),
        demo=dict(lr=0.03),
        gpu=dict(lr=0.1),
        scarce=dict(pool_share=0.5, labeller="plain"),
        paper=_CARMON,
    ),
    "llr": _method(
        "Local linearity regularization",
        REGULARIZATION,
        "Qin et al., 2019",
        dict(defense="llr"),
        0.6,
        demo=dict(lr=0.02, epochs=30),
        cpu=dict(lr=0.06, epochs=3),
        scarce=dict(epochs=200),
        gpu=dict(lr=0.1),
        paper=dict(
            architecture="wrn-40-8",
            activation="softplus",
            batch_size=64,
            epochs=128,
            schedule=drops_at(100, 80, 88, 96),
            weight_decay=2e-4,
            attack_adam=0.1,
            attack_adam_drop=1,
            ramp=0.005,
        ),
    ),
    "nuat": _method(
        "NuAT",
        REGULARIZATION,
        "Sriramanan et al., 2021",
        dict(defense="nuat", revision=2, batch_size=64),
        cpu=dict(batch_size=256, weight=7.0),
        gpu=dict(lr=0.1, momentum=dip_at(0.4)),
        paper=dict(
            architecture="resnet18",
            epochs=100,
            schedule=((0, 0), (0.4, 1), (0.8, 0.2), (0.85, 0.2), (0.85, 0.02), (0.9, 0.02), (0.9, 0.002), (1, 0.002)),
            momentum=((0, 0.9), (0.4, 0.8), (0.8, 0.88), (1, 0.88)),
        ),
    ),
    "awp": _method(
        "Adversarial weight perturbation", REGULARIZATION, "Wu et al., 2020", dict(defense="awp"), paper=_RICE
    ),
    "ikl": _method(
        "Improved KL",
        REGULARIZATION,
        "Cui et al., 2023",
        dict(defense="ikl", averaging=0.9996, average_statistics=True),
        demo=dict(lr=0.02),
        cpu=dict(epochs=3, attack_step_size=1.25, ramp=0.2),
        paper=dict(
            architecture="wrn-34-10",
            lr=0.2,
            schedule=((0, 1), (1, 0)),
            cosine=True,
            attack_steps=5,
            attack_step_size=0.5,
            ramp=1.0,
        ),
    ),
    "ensemble-at": _method(
        "Ensemble AT",
        ENSEMBLES,
        "Tramèr et al., 2018",
        dict(defense="ensemble-at", parents=("plain", "plain-2"), select="last"),
        paper=dict(architecture="wrn-28-10"),
    ),
    "cat": _method(
        "Collaborative AT",
        ENSEMBLES,
        "Liu et al., 2023",
        dict(defense="cat"),
        cpu=dict(epochs=3, attack_step_size=1.25),
        demo=dict(lr=0.15),
        paper=dict(architecture="resnet18"),
    ),
    "soup": _method(
        "Model soup",
        ENSEMBLES,
        "Croce et al., 2023",
        dict(defense="soup", epochs=0, parents=("pgd-at", "pgd-at-l2", "pgd-at-l1")),
        paper=_MADRY_NETWORK,
    ),
    "rst": _method(
        "Robust self-training",
        DATA,
        "Carmon et al., 2019",
        dict(defense="trades", held_back=0.5, pool_share=0.5, labeller="rst-labeller"),
        cpu=_KL_ATTACK,
        scarce=dict(held_back=0, labeller="plain"),
        paper=dict(_CARMON, select="last"),
    ),
    "cutmix-wa": _mixed(
        "CutMix with weight averaging",
        "cutmix",
        scarce=dict(pool_share=0.7, labeller="plain"),
        paper=dict(_REBUFFI, architecture="wrn-70-16", pool="tiny-images-500k", pool_share=0.7),
    ),
    "mixup-wa": _mixed("MixUp with weight averaging", "mixup"),
    "cutout-wa": _mixed("Cutout with weight averaging", "cutout"),
    "ddpm-data": _method(
        "DDPM data",
        DATA,
        "Gowal et al., 2021",
        dict(_DEEPMIND | _GENERATED, generator="ddpm"),
        cpu=_SMALL_POOL,
        scarce=_GENERATED,
        paper=dict(_REBUFFI, pool="ddpm-1m"),
    ),
    "edm-data": _method(
        "EDM data",
        DATA,
        "Wang et al., 2023",
        dict(_AVERAGED | _GENERATED, generator="edm", beta=5.0, start="uniform"),
        cpu=_SMALL_POOL,
        scarce=_GENERATED,
        paper=dict(
            _REBUFFI,
            architecture="wrn-70-16",
            epochs=2000,
            momentum=dip_at(0.025, 0.95, 0.85),
            attack_adam=0,
            pool="edm-50m",
        ),
    ),
    "free": _method(
        "Free AT",
        EFFICIENT,
        "Shafahi et al., 2019",
        dict(defense="free"),
        0.4,
        short=dict(replays=4),
        demo=dict(lr=0.03),
        cpu=dict(lr=0.05),
        scarce=dict(epochs=50),  # as many updates as the other rows
        gpu=dict(replays=8, lr=0.04),
        paper=dict(_MADRY, epochs=26, select="last"),
    ),
    "fast": _method(
        "Fast AT",
        EFFICIENT,
        "Wong et al., 2020",
        dict(_SINGLE_STEP, defense="fast", stop_on_collapse=True),
        gpu=dict(_CYCLIC, epochs=15),
        paper=_WONG,
    ),
    "yopo": _method(
        "YOPO",
        EFFICIENT,
        "Zhang et al., 2019a",
        dict(defense="yopo", revision=2),
        0.5,
        short=dict(passes=3, inner_steps=3),
        demo=dict(lr=0.02, epochs=30),
        cpu=dict(lr=0.07, alpha=0.3),
        gpu=dict(lr=0.06),
        paper=dict(
            architecture="wrn-34-10", batch_size=256, epochs=36, lr=0.08, schedule=drops_at(36, 30, 34), select="last"
        ),
    ),
    "n-fgsm": _method(
        "N-FGSM", EFFICIENT, "de Jorge et al., 2022", dict(_SINGLE_STEP, defense="n-fgsm"), gpu=_CYCLIC, paper=_WONG
    ),
    "speedrun": _method(
        "Speedrun",
        EFFICIENT,
        "",
        _SPEEDRUN,
        demo=dict(lr=0.05),
        cpu=dict(architecture="slim-wide", noise=0, radii=(0.5, 1.15), sharpness=2),
        gpu=dict(epochs=60, batch_size=512, averaging=0.995),
    ),
    "speedrun-long": _method(
        "Speedrun, long",
        EFFICIENT,
        "",
        dict(_SPEEDRUN, averaging=0.99),
        demo=dict(lr=0.05, epochs=40),
        cpu=_LONG_SPEEDRUN,
        gpu=_LONG_SPEEDRUN,
        paper=_LONG_SPEEDRUN,
    ),
    "speedrun-short": _method(
        "Speedrun, short",
        EFFICIENT,
        "",
        _SPEEDRUN,
        0.4,
        demo=dict(lr=0.05, epochs=20),
        cpu=dict(noise=0),
        gpu=dict(batch_size=512),
    ),
    "phase-shifted": _method(
        "Phase-shifted AT",
        OTHER,
        "Kim et al., 2023",
        dict(_SINGLE_STEP, defense="phase-shifted", phases=3),
        paper=dict(_WONG, architecture="resnet18"),
    ),
    "smooth": _method(
        "Smooth activations",
        OTHER,
        "Xie et al., 2020",
        dict(defense="pgd-at", activation="silu"),
        cpu=dict(activation="gelu"),  # the scale's own is SiLU
        paper=dict(epochs=110, schedule=drops_at(110, 100, 105)),
    ),
    "adaptive-eps": _method(
        "Instance-adaptive eps",
        OTHER,
        "Balaji et al., 2019",
        dict(defense="adaptive-eps"),
        0.5,
        demo=dict(epochs=30),
        paper=dict(
            architecture="wrn-34-10",
            batch_size=256,
            epochs=110,
            schedule=drops_at(110, 70, 90, 100, by=0.2),
            attack_statistics="batch",
        ),
    ),
    "ddi": _method(
        "Danskin's descent direction",
        OTHER,
        "Latorre et al., 2023",
        dict(defense="ddi"),
        0.5,
        short=dict(attacks=3),
        demo=dict(epochs=20),
        paper=dict(architecture="resnet18", eps=0.031, attack_steps=7, attack_step_size=0.008 / 0.031),
    ),
    "ibp": _method(
        "Interval bound propagation",
        CERTIFIED,
        "Gowal et al., 2019",
        dict(_CERTIFIED, defense="ibp"),
        short=dict(lr=5e-3),
        demo=dict(epochs=80),
        cpu=dict(schedule=peak_at(0.3)),
        gpu=dict(architecture="cnn7", lr=1e-3),
        paper=dict(architecture="cnn7", epochs=3200, lr=1e-3, schedule=drops_at(3200, 2600, 3040)),
    ),
    "fast-ibp": _method(
        "Fast IBP",
        CERTIFIED,
        "Shi et al., 2021",
        dict(_CERTIFIED, defense="fast-ibp", revision=2, clip=10),
        short=dict(lr=5e-3),
        demo=dict(epochs=80),
        cpu=dict(schedule=peak_at(0.3)),
        gpu=dict(architecture="cnn7", lr=1e-3),
        paper=dict(
            architecture="cnn7",
            epochs=160,
            lr=5e-4,
            schedule=drops_at(160, 120, 140, by=0.2),
            warmup=1 / 160,
            crop=2,
            crop_padding="edge",
        ),
    ),
    "plain-2": _method(
        "A second plain model",
        None,
        "",
        dict(defense="plain", select="last"),
        0.5,
        paper=dict(architecture="wrn-28-10"),
    ),
    "rst-labeller": _method(
        "Plain training on the labelled share",
        None,
        "",
        dict(defense="plain", select="last", held_back=0.5),
        scarce=dict(held_back=0),
        paper=dict(architecture="wrn-28-10"),
    ),
    "pgd-at-l2": _fine_tuned("L2"),
    "pgd-at-l1": _fine_tuned("L1"),
}
ROWS = [name for name, method in METHODS.items() if method.family]
TABLE_1 = [
    "plain",
    "pgd-at",
    "trades",
    "mart",
    "llr",
    "rst",
    "cutmix-wa",
    "ddpm-data",
    "edm-data",
    "free",
    "fast",
    "yopo",
]
SCARCE_ROWS = [*TABLE_1, "early-stopping", "awp", "mixup-wa", "cutout-wa"]
