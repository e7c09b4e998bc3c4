"""check."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import CallbackParam, Exit, Option

from harness.errors import summary
from harness.storage import claim_folder, write_text
from leaderboard.cli import options as o
from leaderboard.cli.measuring import brief
from leaderboard.cli.subjects import open_model
from leaderboard.entry import check_outside_entries
from zoo.spec import ModelSpec

if TYPE_CHECKING:
    from leaderboard.reports import NoVerdict, Report

Floor = Annotated[str, Option(help="A floor, as in 0.4 or 40%.")]


def _write(report: "Report | NoVerdict", markdown: Path | None = None, junit: Path | None = None) -> None:
    if markdown:
        write_text(markdown, report.markdown())
    if junit:
        write_text(junit, report.junit())


def _void(option: CallbackParam, path: Path | None) -> Path | None:
    """Before any other option is read, so that neither an error nor a kill leaves an earlier verdict standing."""
    if path:
        from leaderboard.reports import NoVerdict

        _write(NoVerdict(), **{str(option.name): path})
    return path


@o.takes_model
def check(
    spec: ModelSpec,
    baseline: Annotated[Path, Option(help="A folder that evaluate --out wrote.")],
    source: o.DataSource = None,
    seed: Annotated[int | None, Option(help="[default: the baseline's]")] = None,
    tolerance: Annotated[str, Option(help="The drop in accuracy that is let pass, as in 0.005 or 0.5%.")] = "0.005",
    min_clean: Floor = "0",
    min_robust: Floor = "0",
    min_certified: Floor = "0",
    markdown: Annotated[Path | None, Option(help="Write a summary here.", is_eager=True, callback=_void)] = None,
    junit: Annotated[Path | None, Option(help="Write JUnit XML here.", is_eager=True, callback=_void)] = None,
    update: Annotated[bool, Option("--update", help="Make the result the baseline, if it passes.")] = False,
    as_json: o.AsJson = False,
) -> None:
    """Compare a model with a baseline, example by example. Exits with 1 if it has regressed."""
    from leaderboard.baseline import Baseline
    from leaderboard.regression import Limits
    from leaderboard.reports import NoVerdict

    try:
        limits, accepted = Limits(tolerance, min_clean, min_robust, min_certified), Baseline.read(baseline)
        with o.chatter_to_stderr(), ExitStack() as stack:
            from harness.cluster import Cluster
            from harness.data import data_of
            from leaderboard import gate

            cluster = Cluster.join()
            if update:
                check_outside_entries(baseline)
                cluster.from_leader(lambda: stack.enter_context(claim_folder(baseline)))
            data = data_of(accepted.record, source)
            report, result = gate.check(open_model(spec, data).model, baseline, data, limits, seed)
            if update and report.passed and cluster.leads:
                Baseline.read(baseline).move_to(result)
    except Exception as error:
        _write(NoVerdict(summary(error)), markdown, junit)
        raise
    if cluster.leads:
        _write(report, markdown, junit)
        outcome = brief(report.record) | {"passed": report.passed, "checks": list(map(asdict, report.checks))}
        print(json.dumps(outcome) if as_json else f"{report.record}\n{report}")
    raise Exit(0 if report.passed else 1)
