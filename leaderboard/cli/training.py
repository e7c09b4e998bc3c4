"""reproduce, study, train and generate."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from harness.errors import blamed_on, lookup
from leaderboard.cli import options as o
from zoo import methods, recipes
from zoo.card import DIVERGED

if TYPE_CHECKING:
    from leaderboard.reproduction import Reproduction

Out = Annotated[Path | None, Option(help="[default: runs/SCALE]")]
OptionalSeed = Annotated[int | None, Option(help="[default: 0]")]
TestData = Annotated[str | None, Option(help="[default: the test split of --data, or a share held out from it]")]


def _publish(job: "Reproduction", site: bool = True) -> None:
    from leaderboard import store
    from leaderboard.examples import examples_of
    from leaderboard.site import build_site
    from leaderboard.study import read_studies

    with job.turn("publish"):
        store.write_table(job.results, job.out / store.TABLE_FILE)
        print(f"table: {job.out / store.TABLE_FILE}")
        if site:
            entries = store.read_entries(job.results)
            trained = [scored for scored in entries if scored.entry.scale == job.scale]
            examples = examples_of(trained, job.data[1]) if trained else {}
            build_site(entries, job.out / "site", studies=read_studies(job.results), examples=examples)
            print(f"site:  {job.out / 'site' / 'index.html'}")


def _seeds(text: str) -> list[int]:
    with blamed_on("--seed takes whole numbers between commas"):
        return [int(word) for word in text.replace(",", " ").split() or [text]]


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
    seed: Annotated[str | None, Option(help="One or several, as in 0,1,2.  [default: 0]")] = None,
    settings: o.Settings = None,
    out: Out = None,
    attack: Annotated[bool, Option(help="Without, only train: the same command attacks later, on any machine.")] = True,
    confirm: Annotated[bool, Option(help="Run autoattack on the first 1,000 examples of Table 1's rows.")] = True,
    site: Annotated[bool, Option(help="Build the site at the end.")] = True,
    overwrite: o.Overwrite = False,
) -> None:
    """Train defenses, attack them, and write leaderboard.csv and the site. Rows that are done are skipped."""
    from leaderboard.published import table_1

    public = [f"robustbench:{name}" for name in table_1().query("has_weights == 'yes'")["robustbench"]]
    rows = [
        row for name in names or methods.TABLE_1 for row in {"all": methods.ROWS, "published": public}.get(name, [name])
    ]
    overrides, default = o.parse_settings(settings, None), lookup(recipes.DEFAULT_DATA, scale, "scale")
    trained = [recipes.recipe(row, scale, overrides) for row in rows if not row.startswith("robustbench:")]
    seeds = _seeds(str(overrides.get("seed", "0" if seed is None else seed)))

    from harness.cluster import Cluster
    from leaderboard import exports, store, table
    from leaderboard.reproduction import Reproduction

    out, cluster = out or Path("runs", scale), Cluster.join()
    source = source or (default if trained else "cifar10")
    job = Reproduction(scale, source, test_data, out, n, overrides, overwrite, confirm, attack)
    job.run(rows, seeds, cluster)
    if cluster.leads and not attack:
        print(f"models: {job.models}")
    elif cluster.leads:
        print(exports.to_markdown(table.measured_table(store.read_entries(job.results))))
        _publish(job, site)


def study(
    topic: Annotated[str, Argument(help="claims, masking, overfitting, tradeoff, transfer or soups.")],
    scale: o.Scale = "demo",
    source: o.DataSource = None,
    test_data: TestData = None,
    n: o.Count = None,
    seed: OptionalSeed = None,
    settings: o.Settings = None,
    out: Out = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Measure one of the review's phenomena, and add its page to the site that `reproduce` writes."""
    from leaderboard import exports
    from leaderboard.study import TOPICS

    lookup(dict.fromkeys(TOPICS), topic, "study")
    overrides, default = o.parse_settings(settings, seed), lookup(recipes.DEFAULT_DATA, scale, "scale")

    from leaderboard.experiments import run_study
    from leaderboard.reproduction import Reproduction

    job = Reproduction(scale, source or default, test_data, out or Path("runs", scale), n, overrides, overwrite)
    print(exports.study_to_markdown(run_study(topic, job)))
    _publish(job)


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
    overwrite: o.Overwrite = False,
) -> None:
    """Make a pool of synthetic images, for `train --set pool=FILE`. A killed run resumes."""
    overrides = o.parse_settings(settings, seed) | ({"pool_size": count} if count else {})
    name = lookup({"ddpm": "ddpm-data", "edm": "edm-data"}, kind, "generator")
    recipe = recipes.recipe(name, scale, overrides | {"pool": None, "generator": kind})

    from harness.cluster import Cluster
    from harness.data import load_data
    from zoo import generation, models, training
    from zoo.splits import split

    out, data = (out or Path("runs", scale, f"{kind}-pool"), load_data(source or recipes.DEFAULT_DATA[scale], "train"))
    if labeller is None:
        labeller, inherited = str(out / "labeller"), recipes.parent_overrides(recipe, "plain", overrides)
        training.train("plain", scale, data, labeller, settings=inherited, overwrite=overwrite)
    labelled, cluster = split(data, recipe).labelled, Cluster.join()
    made = generation.generate(generation.Order.of(recipe), labelled, models.load(labeller), out, overwrite, cluster)
    if cluster.leads:
        print(f"{made.path}: {recipe.pool_size:,} images, {made.note}")
