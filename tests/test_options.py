"""How the options of the commands that measure are read."""

from pathlib import Path

import pytest

from leaderboard.cli.subjects import threats_of

NOISY = """
import torch
class Noisy(torch.nn.Module):
    def forward(self, x):
        return x.flatten(1)[:, 20:30] + 0.01 * torch.randn(len(x), 10)
"""


@pytest.mark.parametrize(
    ("norm", "typed", "eps", "note"),
    [
        ("Linf", "0.03137255", 8 / 255, "is read as 8/255"),
        ("Linf", "0.015686", 4 / 255, "is read as 4/255"),
        ("Linf", "0.031", 0.031, "is not 8/255"),
        ("Linf", "8/255", 8 / 255, ""),
        ("Linf", "0.2", 0.2, ""),
        ("Linf", "0.3", 0.3, ""),
        ("L2", "0.031", 0.031, ""),
    ],
)
def test_a_radius_in_decimals_is_related_to_its_fraction(capsys, norm, typed, eps, note):
    assert [threat.eps for threat in threats_of(None, norm, typed)] == [eps]
    printed = capsys.readouterr().err
    assert note in printed if note else not printed


def test_the_eot_draws_can_be_chosen(cli):
    Path("model.py").write_text(NOISY)
    command = "evaluate", "model.py:Noisy", "--data", "digits", "--n", 19, "--protocol", "pgd", "--json"
    few, more = (cli(*command, "--eot-draws", draws).json for draws in (2, 6))
    assert (few["options"]["eot_draws"], more["options"]["eot_draws"]) == (2, 6)
    assert more["backward_passes"] > few["backward_passes"]
    assert cli(*command, "--eot-draws", 0).refused("--eot-draws")


def test_a_factory_may_return_a_plain_function(cli):
    Path("model.py").write_text("def build(): return lambda x: x.flatten(1)[:, 20:30]\ndef number(): return 3")
    assert cli("evaluate", "model.py:build", "--data", "digits", "--n", 19, "--protocol", "fgsm").status == 0
    assert cli("evaluate", "model.py:number", "--data", "digits").refused("not a torch.nn.Module")
