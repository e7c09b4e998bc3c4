"""The maintainer's side of a submission: nothing in an entry is believed until it has been measured again."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from harness.data import Data, data_of
from harness.errors import InputError, blamed_on
from harness.evaluation import evaluate
from harness.record import NEAR_CHANCE, PERTURBATIONS_FILE, RECORD_FILE, TRAINING_IMAGES, Record
from harness.result import load_perturbations
from leaderboard.entry import Profile, Scored, superseded
from leaderboard.profiles import checklist, curve
from leaderboard.rebuilding import check_may_run, check_self_contained, rebuild
from leaderboard.store import TABLE_FILE
from leaderboard.table import board_table

WEIGHTLESS = "its records are consistent, but its weights are not shipped, so no figure could be measured again"
# The share of examples that a fresh seed may newly break, as it sometimes does for an honest entry. At least one may.
FRESH_TOLERANCE = {"Linf": 0.002, "L2": 0.002, "L1": 0.02}
NOISY_TOLERANCE = 0.02
# These cost thousands of passes for each survivor, so they are run again on the disputed ones and a few more.
COSTLY = "autoattack", "reference"
WEAK = "pgd", "fgsm"
SURVIVORS_SAMPLED = 8
LEAST_EFFORT = 0.2  # of the passes for each survivor that running again takes


def verify(folder: Path, source: str | None = None, run_code: bool = False, seed: int | None = None) -> list[str]:
    """What is wrong with an entry; nothing if it stands. What the verifier must supply is raised as bad input."""
    try:
        scored = Scored.read(folder)
        unlisted = sorted({path.parent.name for path in folder.glob(f"*/{RECORD_FILE}")} - scored.records.keys())
        findings = [
            *(f"{name}: the entry does not list this evaluation" for name in unlisted),
            *_table_findings(scored),
        ]
        if not scored.entry.has_weights:
            return findings or [WEIGHTLESS]
        check_self_contained(scored.entry.model, folder)
    except InputError as error:
        return [str(error)]
    check_may_run(scored, run_code)
    data = data_of(scored.main, source)
    try:
        trial = _Trial(scored, rebuild(scored, data), data, secrets.randbits(31) if seed is None else seed)
        findings += trial.findings()
    except InputError as error:
        return [str(error)]
    outdated = {superseded(record.protocol, record.protocol_version) for record in scored.records.values()} - {""}
    return findings + [f"it was measured by {words}; submit it again" for words in sorted(outdated) if findings]


def _table_findings(scored: Scored) -> Iterator[str]:
    path = scored.folder.resolve().parent / TABLE_FILE
    if not path.exists():
        return
    own = board_table([scored]).filter(like="_accuracy").astype(float).fillna(0).iloc[0]
    with blamed_on(f"cannot read {path}"):
        table = pd.read_csv(path, converters={"name": str})
        for column, stated in table[table["name"] == scored.entry.name].filter(like="_accuracy").astype(float).items():
            if stated.max() > own.get(column, 0) + 1e-9:
                yield f"{TABLE_FILE} gives it a {column} of {stated.max():.2%}, which its records do not"


@dataclass(frozen=True)
class _Trial:
    scored: Scored
    model: nn.Module
    data: Data
    seed: int

    def measure(self, protocol: str, seed: int, data: Data, **options: Any) -> Record:
        threat = self.scored.main.threat
        return evaluate(
            self.model, data, None, threat.norm, threat.eps, protocol, seed, allow_chance=True, **options
        ).record

    @cached_property
    def fresh(self) -> Record:
        certify = any(record.certified for record in self.scored.records.values())
        return self.measure("adaptive", self.seed, self.data, certify=certify)

    def allowed(self, n: int, noisy: bool = False) -> int:
        # A random model's votes change with the seed.
        noisy |= "random" in self.fresh.flags
        return max(1, int((NOISY_TOLERANCE if noisy else FRESH_TOLERANCE[self.fresh.threat.norm]) * n))

    def findings(self) -> Iterator[str]:
        scored, fresh, spec = self.scored, self.fresh, self.scored.entry.model
        if fresh.model != scored.main.model:
            yield "the weights are not those that were measured"
            return
        if spec.weights and not spec.sha256:
            yield "the entry gives no hash for its weights"
        if TRAINING_IMAGES in fresh.flags:
            yield "the model was trained on the images that it is measured on"
        if hidden := set(fresh.flags) - set(scored.flags) - {NEAR_CHANCE, TRAINING_IMAGES}:
            yield f"the model earns flags that the entry lacks: {', '.join(sorted(hidden))}"
        for n, sha256 in scored.entry.heads.items():
            if self.data[:n].sha256 != sha256:
                yield f"the hash of its first {n} examples is that of other data"
        # On each board on which it stands.
        for ranked in scored, *map(scored.head, scored.entry.heads):
            n = ranked.main.n
            if (fell := int((ranked.robust & ~fresh.robust[:n]).sum())) > self.allowed(n):
                yield (
                    f"a fresh attack with seed {self.seed} breaks {fell} examples called robust, "
                    f"of the first {n} (tolerance {self.allowed(n)})"
                )
        if scored.profile:
            yield from self._profile_findings(scored.profile)
        for name, record in scored.records.items():
            if not record.known_protocol:
                yield f"{name}: version {record.protocol_version} of this protocol is unknown to this epsboard"
                continue
            findings = (*self._outcome_findings(name, record), *self._protocol_findings(record))
            yield from (f"{name}: {finding}" for finding in findings)

    def _profile_findings(self, profile: Profile) -> Iterator[str]:
        main, stated = self.scored.main, sorted(profile.curve)
        radii = [eps for eps, _ in stated]
        found = dict(curve(self.model, self.data, main.threat.norm, radii, self.seed)) if stated else {}
        for eps, accuracy in stated:
            if round((accuracy - found[eps]) * main.n) > self.allowed(main.n):
                yield f"its profile states {accuracy:.2%} at eps {eps:g}, but a fresh attack leaves {found[eps]:.2%}"
        admitted = {finding.test for finding in profile.findings if finding.suspicious}
        for finding in checklist(self.model, self.data, main):
            if finding.suspicious and finding.test not in admitted:
                yield f"its profile hides that the checklist's test '{finding.test}' fires"

    def _outcome_findings(self, name: str, record: Record) -> Iterator[str]:
        """The clean answers, the certificates, and the stored adversarial examples."""
        data, path, entry = self.data[: record.n], self.scored.folder / name / PERTURBATIONS_FILE, self.scored.entry
        if not path.exists() and not (entry.scale and entry.model.model == entry.name):
            yield f"{PERTURBATIONS_FILE} is missing"
        replayed = self.measure(
            "replay", record.seed, data, replay=load_perturbations(path, data) if path.exists() else {}
        )
        # One example may lie so near the boundary that another machine rounds it across.
        if record.labels != replayed.labels or (record.clean_correct != replayed.clean_correct).sum() > 1:
            yield f"the clean outcomes differ from those stated; accuracy is {replayed.clean_accuracy:.2%}"
        if record.certified and self.fresh.certified:
            bounded = np.array(self.fresh.certified[: record.n])
            if (np.array(record.certified) & ~bounded).sum() > 1:
                yield f"certified accuracy is {bounded.mean():.2%}, not {record.certified_accuracy:.2%}"
        if fell := int((record.robust & replayed.clean_correct & ~replayed.robust).sum()):
            yield f"its own adversarial examples break {fell} examples that it calls robust"
        # Where none are stored, the fresh attack must find them again.
        standing = replayed.robust if path.exists() else self.fresh.robust[: record.n]
        if (unproven := int((standing & ~record.robust).sum())) > self.allowed(record.n, noisy=not path.exists()):
            yield f"{unproven} examples that it calls broken have no adversarial example that works"

    def _protocol_findings(self, record: Record) -> Iterator[str]:
        """Each protocol's own figure is shown and exported, so each must be that protocol's."""
        if record.protocol == "replay" or not record.robust.any():
            return
        chosen, unbroken = record.robust, (self.scored.robust & self.fresh.robust)[: record.n]
        if record.protocol in COSTLY:
            chosen &= ~unbroken
            chosen[np.random.default_rng(self.seed).permutation(np.flatnonzero(unbroken))[:SURVIVORS_SAMPLED]] = True
        index = np.flatnonzero(chosen)
        if record.protocol == "adaptive":
            standing = self.fresh.robust[index]
        else:
            again = self.measure(record.protocol, record.seed, self.data[torch.from_numpy(index)])
            standing = again.robust
            if record.protocol in COSTLY and standing.any():
                stated, needed = (each.forward_passes / each.robust.sum() for each in (record, again))
                if stated < LEAST_EFFORT * needed:
                    yield f"it spent {stated:.0f} passes on each survivor, where this protocol takes about {needed:.0f}"
        # Attacks that masked gradients mislead succeed by luck. Only `adaptive` must not.
        lucky = record.protocol != "adaptive" and bool(self.fresh.masking_flags)
        # Nor do the weak ones end at the same points on other hardware.
        weak = record.n // 100 if record.protocol in WEAK else 0
        if (fell := int((~standing).sum())) > max(weak, self.allowed(record.n, noisy=lucky)):
            yield f"running it again gives a lower figure: {fell} examples that it calls robust fall"
