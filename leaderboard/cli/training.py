"""reproduce, train and generate."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from harness.errors import lookup
from leaderboard.cli import options as o
from zoo import methods, recipes
from zoo.card import DIVERGED

OptionalSeed = Annotated[int | None, Option(help="[default: 0]")]
TestData = Annotated[str | None, Option(help="[default: the test split of --data, or a share held out from it]")]


def reproduce(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[RECIPE]...",
            help="Recipes, `all`, robustbench:NAME, or `published` for Table 1's nine public models.  "
            "[default: Table 1's 12 recipes]",
        ),
    ] = None,
    scale: o.Scale = "demo",
    source: o.DataSource = None,
    test_data: TestData = None,
    n: o.Count = None,
    seed: OptionalSeed = None,
    settings: o.Settings = None,
    out: Annotated[Path | None, Option(help="[default: runs/SCALE]")] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Train defenses, attack them, and write leaderboard.csv and the site. Rows that are done are skipped."""
    from leaderboard.published import table_1

    public = [f"robustbench:{name}" for name in table_1().query("has_weights == 'yes'")["robustbench"]]
    rows = [
        row for name in names or methods.TABLE_1 for row in {"all": methods.ROWS, "published": public}.get(name, [name])
    ]
    overrides, default = o.parse_settings(settings, seed), lookup(recipes.DEFAULT_DATA, scale, "scale")
    trained = [recipes.recipe(row, scale, overrides) for row in rows if not row.startswith("robustbench:")]

    from harness.cluster import Cluster
    from leaderboard import exports, store, table
    from leaderboard.reproduction import Reproduction
    from leaderboard.site import build_site

    out, cluster = out or Path("runs", scale), Cluster.join()
    job = Reproduction(scale, source or (default if trained else "cifar10"), test_data, out, n, overrides, overwrite)
    job.run(rows, cluster)
    if cluster.leads:
        store.write_table(job.results, out / store.TABLE_FILE)
        entries = store.read_entries(job.results)
        build_site(entries, out / "site")
        for _, rows_of_board in table.measured_table(entries).groupby("board"):
            print(exports.to_markdown(rows_of_board))
        print(f"table: {out / store.TABLE_FILE}\nsite:  {out / 'site' / 'index.html'}")


def train(
    name: Annotated[str, Argument(metavar="RECIPE", help="A recipe, or your own defense as FILE.py:Class.")],
    scale: o.Scale = "demo",
    source: o.DataSource = None,
    test_data: Annotated[
        str | None, Option(help="Images to keep out of a pool.  [default: the test split of --data]")
    ] = None,
    seed: OptionalSeed = None,
    settings: o.Settings = None,
    out: Annotated[Path | None, Option(help="[default: runs/SCALE/RECIPE]")] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Train one recipe. A killed run resumes. Exits with 1 if training diverges."""
    overrides = o.parse_settings(settings, seed)
    recipe = recipes.recipe(name, scale, overrides)

    from harness.cluster import Cluster
    from harness.data import load_data
    from zoo import training

    out, source = out or Path("runs", scale, recipe.name), source or recipes.DEFAULT_DATA[scale]
    test = load_data(test_data) if test_data else None
    card = training.train(name, scale, source, out, settings=overrides, test=test, overwrite=overwrite)
    if Cluster.join().leads:
        alarms = f"; ALARMS: {', '.join(card.alarms)}" if card.alarms else ""
        print(
            f"{recipe.name}: kept epoch {card.selected_epoch}, {card.train_seconds:.0f} s of training, in {out}{alarms}"
        )
    raise Exit(int(DIVERGED in card.alarms))


def generate(
    kind: Annotated[str, Argument(help="ddpm or edm.")],
    scale: o.Scale = "demo",
    source: o.DataSource = None,
    count: Annotated[int | None, Option("--n", min=1, help="Images to make.  [default: the scale's]")] = None,
    labeller: Annotated[str | None, Option(help="A zoo entry or a trained folder.  [default: train `plain`]")] = None,
    seed: OptionalSeed = None,
    settings: o.Settings = None,
    out: Annotated[Path | None, Option(help="[default: runs/SCALE/KIND-pool]")] = None,
) -> None:
    """Make a pool of synthetic images, for `train --set pool=FILE`. A killed run resumes."""
    overrides = o.parse_settings(settings, seed) | ({"pool_size": count} if count else {})
    recipe = recipes.recipe(lookup({"ddpm": "ddpm-data", "edm": "edm-data"}, kind, "generator"), scale, overrides)

    from harness.cluster import Cluster
    from harness.data import load_data
    from zoo import generation, models, training

    out, data = (out or Path("runs", scale, f"{kind}-pool"), load_data(source or recipes.DEFAULT_DATA[scale], "train"))
    if labeller is None:
        labeller = str(out / "labeller")
        training.train("plain", scale, data, labeller, settings=recipes.parent_overrides(recipe, "plain", overrides))
    labelled, cluster = training.split(data, recipe).labelled, Cluster.join()
    made = generation.generate(
        kind, recipe.pool_size, labelled, models.load(labeller), out, recipe.generator_steps, recipe.seed, cluster
    )
    if cluster.leads:
        print(f"{made.path}: {recipe.pool_size:,} images, {made.note}")
