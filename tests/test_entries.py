"""Entries: evaluations of their first examples, replacing them, and what verification and submission refuse."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from harness import evaluate
from harness.data import as_data, load_data
from harness.errors import InputError
from harness.record import Record
from leaderboard import store, submission, table
from leaderboard.entry import OURS, Details, Entry, Scored, read_details
from leaderboard.rehearsal import rehearse
from leaderboard.submission import add_entry, merge_outside, portable
from leaderboard.verification import verify
from tests.entries import CODE, EPS, call_robust, edit, examples, linear, on_disk, truly_robust
from tests.subjects import save_as_timm_does
from zoo.card import PRETRAINED
from zoo.spec import ModelSpec

RESULTS = Path("results")
SPEC = ModelSpec(model="linear.py:net", weights="linear.safetensors")


def filed(name="mine", n=60, model=None, more=(), **options):
    model = model or linear()
    data = load_data(on_disk(n, model)[-1])
    stored, files = portable(SPEC, Path(SPEC.weights), None)
    entry = Entry(name=name, details=Details(), model=stored, rerun=[], evaluations=["pgd", "adaptive", *more])
    return add_entry(RESULTS, entry, files, model, data, **{"eps": EPS} | options)


def findings(scored):
    return " ".join(verify(scored.folder, scored.main.data.source, run_code=True, seed=1))


def fallen(n=60):
    return set(np.flatnonzero(~truly_robust(linear(), n)).tolist())


def test_a_protocol_on_the_first_examples_lowers_the_figure_and_keeps_its_n(cli):
    scored = filed(more=["autoattack"], first={"autoattack": 12})
    truth = truly_robust(linear(), 60)
    assert (scored.robust == truth).all()
    assert not findings(scored)
    for protocol in "pgd", "adaptive":
        call_robust(scored.folder / protocol, fallen())
    assert Scored.read(scored.folder).robust.tolist() == [*truth[:12], *[True] * 48] != [True] * 60
    row = table.measured_table(store.read_entries(RESULTS)).iloc[0]
    assert (row.n, row.autoattack_n, row.autoattack_accuracy) == (60, 12, truth[:12].mean())
    assert cli("site").status == cli("export", "robustbench", "--out", "info").status == 0
    assert all("first&nbsp;12" in page.read_text() for page in Path("site").glob("*/*.html"))
    assert "autoattack (the first 12 only)" in Path("info/points60/Linf/mine.json").read_text()
    edit(scored.folder / "entry.json", heads={})
    assert "differ in model, data" in findings(scored)


def test_a_larger_entry_stands_on_the_board_of_its_first_thousand(cli):
    rival = linear(noise=0.3)
    large = filed("large", 1200)
    assert len(table.boards([large])) == 1
    small = filed("small", 1000, rival)
    members = table.boards([large, small])[small.board]
    assert [member.entry.name for member in members] == ["large", "small"]
    assert (members[0].robust == truly_robust(linear(), 1000)).all()
    rows = pd.read_csv(RESULTS / "leaderboard.csv").set_index("name")
    assert rows[["n", "rank"]].T.to_dict("list") == {"large": [1200, 1], "small": [1000, 2]}
    cli("site")
    shown = pd.read_csv(f"site/boards/{small.board}.csv")
    assert shown.robust_accuracy.tolist() == [truly_robust(model, 1000).mean() for model in (linear(), rival)]
    assert "1,200 examples" in Path("site/entries/large.html").read_text()
    edit(large.folder / "entry.json", heads={1000: "0" * 64})
    assert "that of other data" in findings(large)


def test_a_lean_row_is_small_whole_and_never_called_verified(cli):
    scored, lean = filed(n=2000, certify=True), Path("lean")
    row = {"name": "row", "model": ModelSpec(model="row"), "scale": "gpu", "caveat": "not like for like"}
    store.file_lean(scored, lean, scored.entry.model_copy(update=row))
    assert Scored.read(lean / "row").records == scored.records
    assert sum(path.stat().st_size for path in (lean / "row").rglob("*.*")) < 25_000
    verified = cli("verify", lean, "--data", "points2000.npz")
    assert (verified.status, "NOT VERIFIED" in verified.out) == (1, True)
    assert cli("verify", lean, "--data", "points2000.npz", "--skip-weightless").status == 0
    assert cli("site", "--results", lean, "--data", "points2000.npz").status == 0
    for page in "index.html", f"boards/{scored.board}.html", "entries/row.html":
        assert all(words in Path("site", page).read_text() for words in ("not shipped", "not like for like"))
    assert "not like for like" in cli("export", "latex", "--results", lean).out


def test_entries_of_two_protocol_versions_get_a_board_each(cli):
    filed("new")
    edit(filed("old").folder / "adaptive/result.json", protocol_version=2)
    assert cli("export", "markdown").out.count("adaptive version") == 2
    assert cli("site").status == 0
    assert "protocol version 2" in Path("site/index.html").read_text()
    old, new = (Path(f"site/entries/{name}.html").read_text() for name in ("old", "new"))
    assert ("version 2 of adaptive" in old, "may be too high" in new) == (True, False)
    shutil.rmtree(RESULTS / "new")
    assert "adaptive version 2" in cli("export", "latex").out
    cli("export", "robustbench", "--out", "info")
    assert "version 2 of adaptive" in Path("info/points60/Linf/old.json").read_text()


def test_an_entry_that_a_weaker_version_flattered_is_told_why_it_fails():
    scored = filed()
    edit(scored.folder / "adaptive/result.json", protocol_version=2)
    assert not findings(scored)
    call_robust(scored.folder / "adaptive", fallen())
    assert "measured by version 2 of adaptive" in findings(scored)


def test_a_page_says_which_path_ran_and_why(cli):
    evidence = {"path": "full", "reason": "runs from <other> starts disagree", "measured": {"gain_spread": 0.27123}}
    edit(filed().folder / "adaptive/result.json", evidence=evidence)
    cli("site")
    page = Path("site/entries/mine.html").read_text()
    assert "<b>full</b> path: runs from &lt;other&gt; starts disagree (gain spread 0.271)." in page


def test_our_own_recipe_is_marked_wherever_it_is_ranked(cli):
    path = filed().folder / "entry.json"
    released = {key: value for key, value in json.loads(path.read_text()).items() if key not in ("caveat", "heads")}
    path.write_text(json.dumps(released | {"format": 2, "recipe": "speedrun", "scale": "cpu"}))
    cli("site"), cli("export", "robustbench", "--out", "info")
    shown = [path for path in Path().glob("[si]*/**/*.*") if path.suffix in (".html", ".csv", ".md", ".tex", ".json")]
    assert [OURS in path.read_text() for path in shown] == [True] * 8
    assert "mine (ours)" in next(Path("site/boards").glob("*.html")).read_text()


@pytest.mark.parametrize(("version", "std", "resize"), [(2, (1,), False), (3, None, None)])
def test_a_library_model_is_fed_as_when_its_entry_was_written(version, std, resize):
    model = {"model": "timm:resnet18", "weights": "model/weights.pt"}
    stored = {"format": version, "name": "a", "details": {}, "model": model, "rerun": [], "evaluations": []}
    spec = Entry.model_validate_json(json.dumps(stored)).model
    assert (spec.std, spec.resize) == (std, resize)


def test_the_first_examples_of_a_sorted_file_stand_for_nothing():
    images, labels = examples(1100)
    on_disk(4)
    stored, files = portable(SPEC, Path(SPEC.weights), None)
    entry = Entry(name="mine", details=Details(), model=stored, rerun=[], evaluations=["pgd", "adaptive", "fgsm"])
    data = as_data(images[labels.argsort()], labels.sort().values)
    scored = add_entry(RESULTS, entry, files, linear(), data, first={"fgsm": 100}, eps=EPS)
    assert (scored.records["fgsm"].n, scored.entry.heads) == (1100, {})


def test_a_users_own_table_is_not_replaced(cli):
    Path("leaderboard.csv").write_text("team,score\nus,1\n")
    assert cli("submit", "fast", "--name", "x", "--results", ".", "--data", noise()).refused("did not write")
    assert Path("leaderboard.csv").read_text() == "team,score\nus,1\n"


def noise():
    pixels = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    np.savez("noise.npz", x=pixels, y=[0, 3, 6, 9])
    return "noise.npz"


def test_training_images_make_no_entry(cli):
    card = Path(shutil.copytree(PRETRAINED / "fast", "own"), "model.json")
    edit(card, data=load_data(noise()).info.model_dump())
    assert cli("submit", "own", "--name", "x", "--data", "noise.npz").refused("needs test images")
    assert not store.read_entries(RESULTS)


def test_a_saved_library_model_goes_into_its_entry_whole(cli):
    timm = pytest.importorskip("timm")
    settings = {"input_size": (3, 32, 32), "mean": (0.2, 0.3, 0.4)}
    model = timm.create_model("mobilenetv3_small_050", num_classes=10, pretrained_cfg_overlay=settings)
    save_as_timm_does(model, "saved")
    Path("names.txt").write_text("\n".join("9876543210"))
    options = "--data", noise(), "--class-names", "names.txt", "--eps", 0
    assert cli("submit", "saved", *options, "--name", "x").status == 0
    shutil.rmtree("saved"), Path("names.txt").unlink()
    scored = Scored.read(RESULTS / "x")
    assert not findings(scored)
    assert cli(*scored.entry.rerun[1:], "--out", "again").status == 0
    assert not Record.read(Path("again/result.json")).identity.differences(scored.main.identity)


@pytest.mark.parametrize("protocol", ["autoattack", "reference"])
def test_a_weak_attacks_record_does_not_pass_for_autoattacks(protocol):
    scored = filed(n=6)
    shutil.copytree(scored.folder / "pgd", scored.folder / protocol)
    edit(scored.folder / protocol / "result.json", protocol=protocol)
    assert "does not list" in findings(scored)
    edit(scored.folder / "entry.json", evaluations=["pgd", "adaptive", protocol])
    assert f"{protocol}: it spent" in findings(scored)


@pytest.mark.parametrize("protocol", ["pgd", "adaptive", "fgsm", "autoattack"])
def test_each_protocols_own_figure_is_backed(protocol):
    scored = filed(n=20, more=[protocol][: protocol not in ("pgd", "adaptive")])
    call_robust(scored.folder / protocol, fallen(20))
    assert f"{protocol}: running it again gives a lower figure" in findings(scored)


def test_verify_believes_neither_the_table_nor_a_claim_to_be_the_zoos():
    scored = filed()
    pd.read_csv(RESULTS / "leaderboard.csv").assign(autoattack_accuracy=0.9).to_csv(RESULTS / "leaderboard.csv")
    edit(scored.folder / "entry.json", scale="cpu")
    (scored.folder / "pgd/perturbations.npz").unlink()
    assert all(words in findings(scored) for words in ("autoattack_accuracy of 90.00%", "is missing"))


@pytest.mark.parametrize("weights", ["linear.safetensors", "model/../../../linear.safetensors"])
def test_an_entry_that_needs_other_files_fails(weights):
    scored = filed()
    edit(scored.folder / "entry.json", model=scored.entry.model.model_dump() | {"weights": weights})
    assert "not a file of its own" in findings(scored)


def test_replacing_an_entry_with_the_same_model_keeps_all_that_it_had():
    before = filed(more=["fgsm"], certify=True)
    merge_outside(before.folder, linear(), load_data("points60.npz"), examples(60)[0])
    after = filed(overwrite=True, seed=1)
    assert list(after.records) == ["pgd", "adaptive", "fgsm", "replay-1"]
    assert (after.main.seed, after.main.certified) == (1, before.main.certified)
    assert list(filed(model=linear(noise=0.1), overwrite=True).records) == ["pgd", "adaptive"]


def test_a_weaker_rerun_loses_no_adversarial_example(monkeypatch):
    filed()

    def feeble(*arguments, **options):
        result = evaluate(*arguments, **options)
        if "out" in options:
            call_robust(options["out"], fallen())
        return result

    monkeypatch.setattr(submission, "evaluate", feeble)
    scored = filed(overwrite=True)
    assert scored.main.robust.all()
    assert (scored.robust == truly_robust(linear(), 60)).all()


def test_only_current_evaluations_of_the_same_work_are_reused():
    folder = filed().folder
    for protocol in "pgd", "adaptive":
        edit(folder / protocol / "result.json", seconds=999)
    edit(folder / "adaptive/result.json", protocol_version=2)
    again = filed(more=["fgsm"], reuse=True)
    assert [record.seconds == 999 for record in again.records.values()] == [True, False, False]
    with pytest.raises(InputError, match="--overwrite"):
        filed(reuse=True, eps=0.1)
    assert filed(reuse=True, overwrite=True, eps=0.1).robust.mean() == truly_robust(linear(), 60, 0.1).mean()


def test_merges_at_once_lose_nothing():
    folder, data = filed().folder, load_data("points60.npz")
    results = [evaluate(linear(), data, eps=EPS, protocol="replay", seed=seed) for seed in range(4)]

    def merge(result):
        with store.amending(folder) as drafted:
            submission._add_replay(drafted, result, data)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(merge, results))
    assert sorted(Record.read(path).seed for path in folder.glob("replay-*/result.json")) == [0, 1, 2, 3]
    assert len(Scored.read(folder).records) == 6


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import neighbour", "neighbour"),
        ("import sys; sys.path.append({here!r}); import neighbour", "it reads .*neighbour"),
        ("from safetensors.torch import load_file; load_file({here!r} + '/linear.safetensors')", "it reads"),
    ],
)
def test_python_that_needs_the_submitters_other_files_is_refused(code, words):
    on_disk(4)
    Path("neighbour.py").touch()
    Path("linear.py").write_text(code.format(here=str(Path.cwd())) + "\n" + CODE)
    with pytest.raises(InputError, match=f"nobody else could rebuild.*{words}"):
        rehearse(*portable(SPEC, Path(SPEC.weights), None), linear(), (1, 3, 3))


def test_python_that_computes_otherwise_without_those_files_is_refused():
    on_disk(4)
    model = nn.Sequential(*linear(), nn.Softmax(1))
    with pytest.raises(InputError, match="other logits"):
        rehearse(*portable(SPEC, Path(SPEC.weights), None), model, (1, 3, 3))
    rehearse(*portable(SPEC, Path(SPEC.weights), None), linear(), (1, 3, 3))


def test_submit_refuses_a_model_that_loads_its_own_weights(cli):
    on_disk(40)
    torch.save(linear(), "whole.pt")
    Path("own.py").write_text("import torch\ndef net():\n    return torch.load('whole.pt', weights_only=False)\n")
    assert cli("submit", "own.py:net", "--data", "points40.npz", "--eps", EPS, "--name", "x").refused("nobody else")
    assert not RESULTS.exists()


def test_an_emoji_that_json_escaped_is_read():
    Path("entry.json").write_text(json.dumps({"title": "Shield 🛡️ 😀", "authors": ["😀"]}))
    details = read_details(Path("entry.json"), {}, {})
    assert Details.model_validate_json(details.model_dump_json()) == Details(title="Shield 🛡️ 😀", authors="😀")
