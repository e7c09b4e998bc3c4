"""The gate over many updates, its certificates, its limits and its reports."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import nn

from harness import evaluate
from harness.data import as_data
from harness.record import Record
from leaderboard import gate
from leaderboard.baseline import Baseline
from leaderboard.regression import Limits
from tests.entries import EPS, call_robust, edit, examples, linear, on_disk, truly_robust

BASE = Path("base")


def worse_by(count, chosen):
    """The linear model, with one class made less likely until that many chosen examples are no longer robust."""
    model, robust = linear(), truly_robust(linear(), len(chosen))[chosen].sum()
    while truly_robust(model, len(chosen))[chosen].sum() > robust - count:
        model[1].bias.data[0] -= 0.001
    return model


def accepts(model, data):
    report, result = gate.check(model, BASE, data, Limits())
    if report.passed:
        Baseline.read(BASE).move_to(result)
    return report.passed


def test_small_losses_add_up_until_a_drop_is_accepted():
    chosen = truly_robust(linear(), 1400, EPS / 2)  # these stay correct, so that only robustness is lost
    data = as_data(*(column[chosen] for column in examples(1400)))
    first = evaluate(linear(), data, eps=EPS, protocol="pgd", out=BASE).robust_accuracy
    verdicts = [accepts(worse_by(2 * step, chosen), data) for step in range(1, 7)]
    assert verdicts[:2] + verdicts[-2:] == [True, True, False, False]
    assert Record.read(BASE / "result.json").robust_accuracy > first - 0.007
    evaluate(worse_by(30, chosen), data, eps=EPS, protocol="pgd", out=BASE, overwrite=True)
    assert accepts(worse_by(30, chosen), data)


def test_certificates_are_guarded_and_kept():
    data, model = as_data(*examples(100)), linear()
    certified = evaluate(model, data, eps=EPS, protocol="pgd", certify=True, out=BASE).certified_accuracy
    assert accepts(model, data)
    assert Record.read(BASE / "result.json").certified_accuracy == certified > 0
    # The same function, through a rotation and back, which loosens interval bounds.
    turn, there, back = torch.linalg.qr(torch.randn(9, 9)).Q, nn.Linear(9, 9, False), nn.Linear(9, 9, False)
    there.weight.data, back.weight.data = turn, turn.T
    report, _ = gate.check(nn.Sequential(model[0], there, back, model[1]), BASE, data, Limits())
    assert [check.name for check in report.checks if not check.passed] == ["certified accuracy"]
    assert not gate.check(model, BASE, data, Limits(min_certified="99%"))[0].passed


@pytest.mark.parametrize(("given", "share"), [("0.5%", 0.005), (" 20 %", 0.2), (0.02, 0.02), ("0", 0)])
def test_a_tolerance_is_a_fraction_or_a_percentage(given, share):
    assert Limits(given).tolerance == pytest.approx(share)


@pytest.mark.parametrize("given", [0.5, "0.1", 1, 2, "nan", "-1%", "half"])
def test_a_tolerance_that_looks_like_points_is_refused(given):
    with pytest.raises(ValueError, match="fraction"):
        Limits(given)


def test_a_baseline_that_cannot_fail_says_so():
    evaluate(linear(), *examples(40), eps=0.5, protocol="pgd", out=BASE)
    with pytest.warns(UserWarning, match="robust accuracy.*can never fail"):
        gate.assert_no_regression(linear(), BASE, *examples(40))


@pytest.mark.parametrize("mistake", [["--weights", "none.pt"], ["--mean", "x"], ["--seed", "x"], ["--tolerance", 0.5]])
def test_no_earlier_verdict_outlives_an_error(cli, mistake):
    evaluate(linear(), *examples(40), eps=EPS, protocol="pgd", out=BASE)
    command, reports = ["check", *on_disk(40), "--baseline", BASE], ["--junit", "j.xml", "--markdown", "s.md"]
    assert cli(*command, *reports).status == 0
    assert ElementTree.parse("j.xml").getroot().get("errors") == "0"
    assert cli(*command, *mistake, *reports).status == 2
    suite = ElementTree.parse("j.xml").getroot()
    assert (suite.get("errors"), len(suite.findall("testcase/error"))) == ("1", 1)
    assert "did not finish" in Path("s.md").read_text()


def test_an_entrys_own_folder_gates_but_is_never_updated(cli):
    folder = Path("results/mine/adaptive")
    evaluate(linear(), *examples(40), eps=EPS, protocol="pgd", out=folder)
    (folder.parent / "entry.json").write_text("{}")
    command = ["check", *on_disk(40), "--baseline"]
    assert cli(*command, folder).status == 0
    assert cli(*command, folder, "--update").refused("belongs to the entry mine")
    shutil.copytree(folder, BASE)
    assert cli(*command, BASE, "--update").status == 0


def baseline_of_a_weaker_version(missed):
    evaluate(linear(), *examples(100), eps=EPS, out=BASE)
    call_robust(BASE, set(np.flatnonzero(~truly_robust(linear(), 100))[:missed].tolist()))
    edit(BASE / "result.json", protocol_version=2)


def test_what_a_weaker_version_missed_is_not_blamed_on_the_model(cli):
    baseline_of_a_weaker_version(missed=10)
    command = ["check", *on_disk(100), "--baseline", BASE]
    assert cli(*command).refused("no verdict: the baseline was measured by version 2 of adaptive")
    assert cli(*command, "--min-robust", 0.99).status == 1
    on_disk(100, linear(noise=1e-4))
    other = cli(*command)
    assert (other.status, "the model may not be to blame" in other.out) == (1, True)


def test_a_pass_against_a_weaker_version_says_so_and_renews_the_mark(cli):
    baseline_of_a_weaker_version(missed=2)
    outcome = cli("check", *on_disk(100), "--baseline", BASE, "--update")
    assert (outcome.status, "note  protocol version" in outcome.out) == (0, True)
    assert (Baseline.read(BASE).best["robust"] == truly_robust(linear(), 100)).all()
    assert "version" not in cli("check", *on_disk(100), "--baseline", BASE).out


def test_a_result_without_an_attack_is_no_baseline(cli):
    evaluate(linear(), *examples(40), eps=EPS, protocol="replay", out=BASE)
    assert cli("check", *on_disk(40), "--baseline", BASE).refused("a protocol that attacks")


def test_a_random_model_gets_as_many_draws_as_its_baseline():
    model = linear()
    model.register_forward_hook(lambda _, __, logits: logits + 0.01 * torch.randn_like(logits))
    evaluate(model, *examples(8), eps=EPS, protocol="fgsm", eot_draws=45, out=BASE)
    assert gate.check(model, BASE, as_data(*examples(8)), Limits())[1].record.options.eot_draws == 45
