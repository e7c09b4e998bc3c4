"""The defenses by name, a paper to a file."""

from harness.errors import InputError, lookup
from zoo.defense import Defense
from zoo.defenses.adaptive_eps import AdaptiveEps
from zoo.defenses.awp import Awp
from zoo.defenses.cat import Cat
from zoo.defenses.ddi import Ddi
from zoo.defenses.ensemble_at import EnsembleAt
from zoo.defenses.fast import Fast
from zoo.defenses.fast_ibp import FastIbp
from zoo.defenses.fgsm import Fgsm
from zoo.defenses.free import Free
from zoo.defenses.ibp import Ibp
from zoo.defenses.ikl import Ikl
from zoo.defenses.llr import Llr
from zoo.defenses.mart import Mart
from zoo.defenses.n_fgsm import NFgsm
from zoo.defenses.nuat import Nuat
from zoo.defenses.pgd_at import PgdAt
from zoo.defenses.phase_shifted import PhaseShifted
from zoo.defenses.soup import Soup
from zoo.defenses.speedrun import Speedrun
from zoo.defenses.trades import Trades
from zoo.defenses.yopo import Yopo
from zoo.user_code import import_object

DEFENSES: dict[str, type[Defense]] = {
    "plain": Defense,
    "fgsm": Fgsm,
    "pgd-at": PgdAt,
    "trades": Trades,
    "mart": Mart,
    "llr": Llr,
    "nuat": Nuat,
    "awp": Awp,
    "ikl": Ikl,
    "ensemble-at": EnsembleAt,
    "cat": Cat,
    "soup": Soup,
    "free": Free,
    "fast": Fast,
    "yopo": Yopo,
    "n-fgsm": NFgsm,
    "speedrun": Speedrun,
    "phase-shifted": PhaseShifted,
    "adaptive-eps": AdaptiveEps,
    "ddi": Ddi,
    "ibp": Ibp,
    "fast-ibp": FastIbp,
}


def defense_class(name: str) -> type[Defense]:
    if ".py:" not in name:
        return lookup(DEFENSES, name, "defense")
    found = import_object(name)
    if not (isinstance(found, type) and issubclass(found, Defense)):
        raise InputError(f"{name} is not a subclass of zoo.Defense")
    return found
