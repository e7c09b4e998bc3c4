import base64
import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import zoo
from leaderboard import exports, store, table
from leaderboard.cli import run
from leaderboard.entry import Entry, Scored
from leaderboard.examples import examples_of
from leaderboard.published import read_robustbench, table_1
from leaderboard.site.drawing import Mark, Plot
from tests.subjects import ROOT, SHARED, needs_shared

HOSTILE = r'=1+1 <script>alert("x")</script> | [a](b) \input{x} 100% & $_'


@pytest.fixture(scope="module")
def filed(tmp_path_factory, trained):
    results = tmp_path_factory.mktemp("results")
    for name, more in {"plain": [], "fast": ["--title", HOSTILE, "--notes", HOSTILE], "edm-data": []}.items():
        assert run(["submit", str(trained(name)), "--name", name, "--results", str(results), *more]) == 0
    return results


@pytest.fixture
def results(filed):
    return Path(shutil.copytree(filed, "results"))


def test_submitted_text_stays_text(cli, results):
    cli("site")
    assert not any("<script>alert" in page.read_text() for page in Path("site").rglob("*.html"))
    assert "'" + HOSTILE in [row["title"] for row in csv.DictReader(io.StringIO(cli("export", "csv").out))]
    assert r"\<script\>alert" in cli("export", "markdown").out
    assert r"\textbackslash{}input\{x\} 100\% \& \$\_" in cli("export", "latex").out


def test_a_damaged_record_is_named_and_the_last_site_stays(cli, results):
    cli("site")
    before = Path("site/index.html").read_text()
    (results / "plain/pgd/result.json").write_text("{")
    assert cli("site").refused("plain/pgd/result.json")
    assert Path("site/index.html").read_text() == before
    shutil.rmtree(results / "plain")
    cli("site")
    assert not Path("site/entries/plain.html").exists()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_entry_of_format_1_opens_whole():
    stored = {
        "format": 1,
        "name": "fast",
        "details": {"title": "Fast AT", "train_seconds": 5.0},
        "model": {"model": "fast"},
        "scale": "cpu",
        "recipe": "fast",
        "trained_on": "digits",
        "alarms": ["diverged"],
        "rerun": ["epsboard"],
        "evaluations": ["pgd", "adaptive"],
    }
    Path("entry.json").write_text(json.dumps(stored))
    Entry.read(Path("entry.json")).write(Path("again.json"))
    again = Entry.read(Path("again.json"))
    assert again.format == 3
    assert again.model_dump(exclude_defaults=True) | {"format": 1} == stored


def test_the_first_seed_stands_for_a_recipe_and_not_the_best(cli, results):
    for name, seed in ("plain", 0), ("fast", 1):
        edit(results / name / "entry.json", recipe="fast", scale="demo", seed=seed)
    measured = table.measured_table(store.read_entries(results))
    submitted, trained = sorted(table.sections(measured), key=lambda rows: rows.scale.iloc[0])
    assert (submitted.name.tolist(), trained.name.tolist()) == (["edm-data"], ["plain"])
    assert trained.seeds.iloc[0] == measured.set_index("name").robust_accuracy[["plain", "fast"]].tolist()
    assert cli("export", "latex").out.count("toprule") == 2
    assert len(cli("export", "csv").out.splitlines()) == 4


def test_a_profile_is_drawn_and_verified(cli, results, trained):
    cli("submit", trained("fast"), "--name", "few", "--n", 40)
    assert cli("profile", results / "few").status == 0
    scored, path = Scored.read(results / "few"), results / "few/profile.json"
    radii, accuracies = zip(*scored.curve, strict=True)
    assert radii == pytest.approx([0.15 * multiple for multiple in (0, 0.25, 0.5, 1, 1.5, 2)])
    assert accuracies[0] > accuracies[3] == scored.robust.mean() > accuracies[5]
    cli("site")
    assert all(words in Path("site/entries/few.html").read_text() for words in ("Accuracy over eps", "radius sweep"))
    assert cli("verify", results / "few").status == 0
    edit(path, curve=[[0.3, 1.0]])
    assert Scored.read(results / "few").curve[-1][1] == scored.robust.mean()
    assert "its profile states 100.00%" in cli("verify", results / "few").out
    shutil.copy(path, results / "plain")
    assert cli("site").refused("profile.json is of other weights")


@pytest.mark.parametrize("stored", [True, False])
def test_pictures_show_what_the_model_answered(results, trained, digits, stored):
    if not stored:
        (results / "plain/adaptive/perturbations.npz").unlink()
    examples = examples_of([Scored.read(results / "plain")], "digits")["plain"]
    assert len(examples) == 3
    for example in examples:
        clean, perturbed = (
            np.array(Image.open(io.BytesIO(base64.b64decode(seen.picture.partition(",")[2])))) / 255
            for seen in (example.clean, example.adversarial)
        )
        image = digits.images(torch.tensor([example.index]))
        assert np.abs(clean - image[0, 0].numpy()).max() < 1 / 255
        assert 0 < np.abs(perturbed - clean).max() < 0.15 + 1 / 255
        assert example.clean.label == f"class {digits.labels[example.index]}" != example.adversarial.label
        assert example.clean.confidence == pytest.approx(zoo.load(trained("plain"))(image).softmax(1).max().item())


def test_pictures_need_the_same_data_and_run_no_code(cli, results):
    np.savez("other.npz", x=np.zeros((400, 8, 8), np.uint8), y=np.arange(400) % 10)
    assert cli("site", "--data", "other.npz").refused("no entry was measured")
    (results / "plain/model/model.py").write_text("open('ran', 'w')")
    edit(results / "plain/entry.json", model={"model": "model/model.py:net", "weights": "model/weights.safetensors"})
    assert cli("site", "--data", "digits").status == 0
    assert not Path("ran").exists()
    assert "<img" in Path("site/entries/fast.html").read_text()


@pytest.mark.parametrize("costs", [[0.3], [1, 1], [2, 50], [0.01, 3e6]])
def test_a_plot_holds_its_marks(costs):
    plot = Plot("", ("", ""), [Mark(str(cost), (cost, 7)) for cost in costs], logarithmic=True)
    x, y = plot.axes
    assert all(
        x.start <= left <= x.end and y.end <= top <= y.start for left, top in (plot.place(m.at) for m in plot.marks)
    )


def test_the_projects_own_site_has_no_broken_link(cli):
    assert cli("site", "--results", ROOT / "results").status == 0
    for page in Path("site").rglob("*.html"):
        links = set(re.findall(r'(?:href|src)="([^"]*)"', page.read_text()))
        for file, _, anchor in (link.partition("#") for link in links if not link.startswith(("https:", "data:"))):
            assert f'id="{anchor}"' in (page.parent / file).read_text() if anchor else (page.parent / file).exists()


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("site", name) for name in ("index.html", "style.css", "leaderboard.csv", "entries/fast.html")),
        ("export robustbench", "digits/Linf/plain.json"),
    ],
)
def test_a_strangers_file_is_not_overwritten(cli, results, command, name):
    mine = Path("out", name)
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert cli(*command.split(), "--out", "out").refused("did not write")
    assert [(path, path.read_text()) for path in Path("out").rglob("*.*")] == [(mine, "mine")]


def test_entries_export_as_robustbench_files(cli, results):
    cli("export", "robustbench", "--out", "info")
    info = json.loads(Path("info/digits/Linf/plain.json").read_text())
    assert (info["dataset"], info["autoattack_n"], float(info["autoattack_acc"])) == (
        "digits",
        0,
        float(info["external"]),
    )
    assert "AutoAttack was not run" in info["footnote"]
    measured = pd.read_csv(results / "leaderboard.csv")
    assert read_robustbench(Path("info")).robust_accuracy.tolist() == pytest.approx(measured.robust_accuracy.tolist())


@needs_shared
def test_published_rows_are_robustbenchs_and_stay_apart(cli, results):
    for row in table_1().itertuples():
        info = json.loads((SHARED / f"robustbench-model-info/cifar10/Linf/{row.robustbench}.json").read_text())
        assert (row.clean, row.robust, row.extra_data == "real") == (
            float(info["clean_acc"]),
            float(info["autoattack_acc"]),
            info["additional_data"],
        )
    cli("site", "--published", SHARED / "robustbench-model-info")
    page = Path("site/index.html").read_text()
    assert page.index(">Bartoldson2024Adversarial_WRN-94-16<") < page.index(">Amini2024MeanSparse_S-WRN-94-16<")
    assert len(pd.read_csv("site/leaderboard.csv")) == 3


def test_the_committed_tables_are_current():
    measured = table.measured_table(store.read_entries(ROOT / "results"))
    assert (ROOT / "results/leaderboard.csv").read_text() == exports.to_csv(measured)
    assert exports.to_markdown(measured[measured["scale"] != ""]) in (ROOT / "README.md").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_site_in_a_browser(cli, results):
    playwright = pytest.importorskip("playwright.sync_api")
    edit(results / "edm-data/entry.json", scale="demo")
    cli("site", "--data", "digits")
    problems = []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 375, "height": 700})
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        page.goto(Path("site/index.html").resolve().as_uri())
        page.click("text=Ranked board")
        names = page.locator("tbody tr:visible a")
        page.click("th >> text=Best known")
        page.click("th >> text=Best known")
        assert names.first.inner_text() == "plain"
        page.select_option("[name=scale]", "demo")
        assert names.all_inner_texts() == ["edm-data"]
        page.select_option("[name=scale]", "")
        board = page.url
        page.check("[name=plain]")
        assert names.all_inner_texts() == ["plain", HOSTILE]
        page.fill("[name=search]", "script")
        names.click()
        assert page.inner_text("h1") == HOSTILE
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [8] * 9
        for path in Path("site").rglob("*.html"):
            page.goto(path.resolve().as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= 375, path
        without_scripts = browser.new_page(java_script_enabled=False)
        without_scripts.goto(board)
        assert without_scripts.locator("tbody tr:visible").count() == 3
    assert problems == []
