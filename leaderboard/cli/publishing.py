"""site, export and list. They import torch only to make pictures."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.errors import InputError, lookup
from harness.record import PROTOCOL_VERSIONS
from leaderboard.cli import options as o
from zoo import methods, recipes
from zoo.card import pretrained_names


def site(
    results: o.Results = Path("results"),
    out: Annotated[Path, Option(help="Where to write the site.")] = Path("site"),
    published: Annotated[
        Path | None, Option(help="A folder of RobustBench model_info files, to show as published rows.")
    ] = None,
    source: Annotated[str | None, Option("--data", help="The entries' test data, to show examples from.")] = None,
    run_code: o.RunCode = False,
) -> None:
    """Render the entries and studies as a static site."""
    from leaderboard import store
    from leaderboard.published import read_robustbench
    from leaderboard.site import build_site
    from leaderboard.study import read_studies

    entries, studies, examples = store.read_entries(results), read_studies(results), {}
    others = read_robustbench(published) if published else None
    if source:
        from leaderboard.examples import examples_of

        with o.chatter_to_stderr():
            examples = examples_of(entries, source, run_code)
    build_site(entries, out, others, studies, examples)
    print(out / "index.html")


def export(
    kind: Annotated[str, Argument(metavar="FORMAT", help="csv, markdown, latex or robustbench.")],
    results: o.Results = Path("results"),
    out: Annotated[Path | None, Option(help="For robustbench: the folder for the model_info files.")] = None,
) -> None:
    """Print the table, or write each entry as a RobustBench model_info file."""
    from leaderboard import exports, store, table
    from leaderboard.published import write_robustbench

    render = lookup(exports.FORMATS | {"robustbench": None}, kind, "format")
    entries = store.read_entries(results)
    if render:
        print(render(table.measured_table(entries)), end="")
    elif out is None:
        raise InputError("exporting to robustbench needs --out")
    else:
        print(*write_robustbench(entries, out), sep="\n")


def list_names(as_json: o.AsJson = False) -> None:
    """List the recipes, scales and protocols."""
    shipped = pretrained_names()
    rows = [
        {
            "name": name,
            "title": method.title,
            "family": method.family,
            "paper": method.citation,
            "table_1": name in methods.TABLE_1,
            "pretrained": name in shipped,
        }
        for name in methods.ROWS
        for method in [methods.METHODS[name]]
    ]
    if as_json:
        print(json.dumps({"recipes": rows, "scales": list(recipes.SCALES), "protocols": list(PROTOCOL_VERSIONS)}))
        return
    for family in methods.FAMILIES:
        print(family)
        for row in (row for row in rows if row["family"] == family):
            marks = [mark for mark, key in (("Table 1", "table_1"), ("weights shipped", "pretrained")) if row[key]]
            print(f"  {row['name']:<16}{row['title']:<36}{row['paper']:<26}{', '.join(marks)}".rstrip())
    print(f"\nScales: {', '.join(recipes.SCALES)}\nProtocols: {', '.join(PROTOCOL_VERSIONS)}")
