"""evaluate and diagnose."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from harness.errors import InputError, lookup
from harness.record import PROTOCOL_VERSIONS, Record
from leaderboard.cli import options as o
from leaderboard.cli.subjects import card_of, one_threat, open_data, open_model, threats_of
from leaderboard.entry import check_outside_entries
from zoo.spec import ModelSpec


def brief(record: Record) -> dict[str, Any]:
    return record.model_dump(mode="json", exclude={"labels", "predictions", "broken_by", "certified"})


@o.takes_model
def evaluate(
    spec: ModelSpec,
    source: o.DataSource = None,
    n: o.Count = None,
    image_size: o.ImageSize = None,
    classes: o.Classes = None,
    norm: o.Norm = None,
    eps: o.Eps = None,
    seed: o.Seed = 0,
    protocol: Annotated[str, Option(help=", ".join(PROTOCOL_VERSIONS))] = "adaptive",
    out: Annotated[Path | None, Option(help="Save the result here; a killed run resumes from it.")] = None,
    surrogate: Annotated[str | None, Option(help="A model to transfer attacks from.")] = None,
    replay: Annotated[Path | None, Option(help="Adversarial images to verify first, one per example.")] = None,
    eot_draws: Annotated[
        int | None, Option(min=1, help="For a random model, the passes that each gradient averages.  [default: 20]")
    ] = None,
    claim: o.Claim = None,
    allow_chance: o.AllowChance = False,
    certify: o.Certify = False,
    batch_size: o.BatchSize = None,
    overwrite: o.Overwrite = False,
    as_json: o.AsJson = False,
) -> None:
    """Measure robust accuracy. Lists in --eps give a curve, or with --norm the worst case over norms."""
    card = card_of(spec)
    threats = threats_of(card, norm, eps)
    lookup(PROTOCOL_VERSIONS, protocol, "protocol")
    if protocol == "replay" and not replay:
        raise InputError("the replay protocol needs --replay")
    if out and overwrite:
        check_outside_entries(out)
    with o.chatter_to_stderr():
        from harness.cluster import Cluster
        from harness.evaluation import evaluate
        from harness.replay import read_images
        from harness.run import EOT_DRAWS
        from harness.threat_sets import ResultSet, evaluate_threats

        cluster, data = Cluster.join(), open_data(spec, source, n, image_size, classes)
        net = open_model(spec, data).model
        options: dict[str, Any] = {
            "protocol": protocol,
            "seed": seed,
            "out": out,
            "overwrite": overwrite,
            "batch_size": batch_size,
            "surrogate": open_model(ModelSpec(model=surrogate), data).model if surrogate else None,
            "replay": replay and read_images(replay),
            "certify": certify or bool(card and card.recipe.certify and all(t.norm == "Linf" for t in threats)),
            "eot_draws": eot_draws or EOT_DRAWS,
            "claimed_accuracy": o.parse_claim(claim),
            "allow_chance": allow_chance,
        }
        if len(threats) == 1:
            found = ResultSet([evaluate(net, data, norm=threats[0].norm, eps=threats[0].eps, **options)])
        else:
            found = evaluate_threats(net, data, None, threats, **options)
    records = [result.record for result in found.results]
    summary, lines = brief(records[0]), list(map(str, records))
    if len(records) > 1:
        summary = {
            "n": len(data),
            "clean_accuracy": records[0].clean_accuracy,
            "robust_accuracy": found.robust_accuracy,
            "flags": found.flags,
            "results": list(map(brief, records)),
        }
        lines.append(f"robust against all of them: {found.robust_accuracy:.2%}")
    if cluster.leads:
        print(json.dumps(summary) if as_json else "\n".join(lines))


@o.takes_model
def diagnose(
    spec: ModelSpec,
    source: o.DataSource = None,
    n: o.Count = None,
    image_size: o.ImageSize = None,
    classes: o.Classes = None,
    norm: o.Norm = None,
    eps: o.Eps = None,
    seed: o.Seed = 0,
    surrogate: Annotated[str | None, Option(help="An undefended model to transfer attacks from.")] = None,
    as_json: o.AsJson = False,
) -> None:
    """Run the checklist for gradient masking on a sample of the data, and explain each finding."""
    threat = one_threat(card_of(spec), norm, eps)
    with o.chatter_to_stderr():
        from harness.diagnosis import SAMPLE, diagnose

        data = open_data(spec, source, n, image_size, classes)
        other = open_model(ModelSpec(model=surrogate), data).model if surrogate else None
        findings = diagnose(
            open_model(spec, data).model,
            data.head(n or min(SAMPLE, len(data))),
            None,
            threat.norm,
            threat.eps,
            seed,
            surrogate=other,
        )
    print(json.dumps(list(map(asdict, findings))) if as_json else "\n".join(map(str, findings)))
