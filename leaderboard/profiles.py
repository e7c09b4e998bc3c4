"""What an entry's page shows beyond its score: accuracy at other radii, and the checklist for gradient masking."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from harness.cluster import Cluster
from harness.data import Data, data_of
from harness.diagnosis import SAMPLE, diagnose
from harness.record import Finding, Record
from harness.threat_sets import evaluate_curve
from leaderboard.entry import PROFILE_FILE, Profile, Scored
from leaderboard.rebuilding import check_may_run, check_same_model, rebuild

MULTIPLES = 0.25, 0.5, 1.5, 2  # of the entry's eps


def curve(model: nn.Module, data: Data, norm: str, radii: Sequence[float], seed: int) -> list[tuple[float, float]]:
    results = evaluate_curve(model, data, norm=norm, eps=radii, seed=seed, allow_chance=True, cluster=Cluster()).results
    return [(result.record.threat.eps, result.robust_accuracy) for result in results]


def checklist(model: nn.Module, data: Data, main: Record) -> list[Finding]:
    sample = data.head(min(SAMPLE, len(data)))
    return diagnose(model, sample, None, main.threat.norm, main.threat.eps, main.seed, allow_chance=True)


def add_profile(folder: Path, source: str | None = None, run_code: bool = False) -> Scored:
    scored = Scored.read(folder, with_profile=False)
    check_may_run(scored, run_code)
    main, data = scored.main, data_of(scored.main, source)
    model, norm, eps = rebuild(scored, data), main.threat.norm, main.threat.eps
    check_same_model(scored, model)
    Profile(
        model_sha256=main.model.sha256,
        curve=curve(model, data, norm, [multiple * eps for multiple in MULTIPLES], main.seed),
        findings=checklist(model, data, main),
    ).write(folder / PROFILE_FILE)
    return Scored.read(folder)
