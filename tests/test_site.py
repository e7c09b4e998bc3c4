import csv
import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from leaderboard import exports, store, table
from leaderboard.cli import run
from leaderboard.published import read_robustbench, table_1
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


def test_a_strangers_site_is_not_overwritten(cli, results):
    Path("index.html").write_text("mine")
    assert cli("site", "--out", ".").refused("did not write")


def test_entries_export_as_robustbench_files(cli, results):
    cli("export", "robustbench", "--out", "info")
    assert json.loads(Path("info/Linf/plain.json").read_text())["autoattack_acc"] == ""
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
    assert exports.to_markdown(measured[measured["scale"] == "cpu"]) in (ROOT / "README.md").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_site_in_a_browser(cli, results):
    playwright = pytest.importorskip("playwright.sync_api")
    cli("site")
    problems = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
        page.goto(Path("site/index.html").resolve().as_uri())
        page.click("text=Ranked board")
        names = page.locator("tbody tr:visible a")
        page.click("th >> text=Best known")
        page.click("th >> text=Best known")
        assert names.first.inner_text() == "plain"
        page.check("[name=plain]")
        assert names.all_inner_texts() == ["plain", HOSTILE]
        page.fill("[name=search]", "script")
        names.click()
        assert page.inner_text("h1") == HOSTILE
    assert problems == []
