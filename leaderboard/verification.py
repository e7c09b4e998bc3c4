"""The maintainer's side of a submission: nothing in an entry is believed until it has been measured again."""

import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from harness.data import Data, data_of
from harness.errors import InputError
from harness.evaluation import evaluate
from harness.record import PERTURBATIONS_FILE, Record
from harness.result import load_perturbations
from leaderboard.entry import Scored
from leaderboard.profiles import curve
from leaderboard.submission import check_may_run, rebuild

# The share of examples that a fresh seed may newly break, as it sometimes does for an honest entry. At least one may.
FRESH_TOLERANCE = {"Linf": 0.002, "L2": 0.002, "L1": 0.02}


def verify(folder: Path, source: str | None = None, run_code: bool = False, seed: int | None = None) -> list[str]:
    """What is wrong with an entry; nothing if it stands. What the verifier must supply is raised as bad input."""
    try:
        scored = Scored.read(folder)
    except InputError as error:
        return [str(error)]
    check_may_run(scored, run_code)
    data = data_of(scored.main, source)
    try:
        return list(_findings(scored, rebuild(scored, data), data, secrets.randbits(31) if seed is None else seed))
    except InputError as error:
        return [str(error)]


def _findings(scored: Scored, model: nn.Module, data: Data, seed: int) -> Iterator[str]:
    main = scored.main

    def measure(protocol: str, seed: int, **options: Any) -> Record:
        return evaluate(
            model, data, None, main.threat.norm, main.threat.eps, protocol, seed, allow_chance=True, **options
        ).record

    fresh = measure("adaptive", seed, certify=main.certified is not None)
    if fresh.model != main.model:
        yield "the weights are not those that were measured"
        return
    if scored.entry.model.weights and not scored.entry.model.sha256:
        yield "the entry gives no hash for its weights"
    if hidden := fresh.masking_flags - set(scored.flags):
        yield f"the model earns flags that the entry lacks: {', '.join(sorted(hidden))}"
    # A random model's votes change with the seed.
    allowed = max(1, int((0.02 if "random" in fresh.flags else FRESH_TOLERANCE[main.threat.norm]) * main.n))
    if (fell := int((scored.robust & ~fresh.robust).sum())) > allowed:
        yield f"a fresh attack with seed {seed} breaks {fell} examples called robust (tolerance {allowed})"
    if sum(main.certified or ()) > sum(fresh.certified or ()) + 1:
        yield f"certified accuracy is {fresh.certified_accuracy:.2%}, not {main.certified_accuracy:.2%}"
    if scored.profile and (stated := sorted(scored.profile.curve)):
        found = dict(curve(model, data, main.threat.norm, [eps for eps, _ in stated], seed))
        for eps, accuracy in stated:
            if round((accuracy - found[eps]) * main.n) > allowed:
                yield f"its profile states {accuracy:.2%} at eps {eps:g}, but a fresh attack leaves {found[eps]:.2%}"

    for name, record in scored.records.items():
        if not record.known_protocol:
            yield f"{name}: version {record.protocol_version} of this protocol is unknown to this epsboard"
        path = scored.folder / name / PERTURBATIONS_FILE
        if not path.exists() and not scored.entry.scale:
            yield f"{name}: {PERTURBATIONS_FILE} is missing"
        replayed = measure("replay", record.seed, replay=load_perturbations(path, data) if path.exists() else {})
        # One example may lie so near the boundary that another machine rounds it across.
        if record.labels != replayed.labels or (record.clean_correct != replayed.clean_correct).sum() > 1:
            yield f"{name}: the clean outcomes differ from those stated; accuracy is {replayed.clean_accuracy:.2%}"
        if fell := sum(
            claim is None and found == "replay"
            for claim, found in zip(record.broken_by, replayed.broken_by, strict=True)
        ):
            yield f"{name}: its own adversarial examples break {fell} examples that it calls robust"
        if path.exists() and (unproven := int((replayed.robust & ~record.robust).sum())) > allowed:
            yield f"{name}: {unproven} examples that it calls broken have no adversarial example that works"
        if record.protocol == "pgd" and (record.robust & ~measure("pgd", record.seed).robust).sum() > max(
            allowed, main.n // 100
        ):
            yield f"{name}: running it again gives a lower figure"
