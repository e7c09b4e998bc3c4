"""The full ensemble, for models that are rough or masked. The cheapest attacks go first."""

import math

from torch import Tensor

from harness.attacks.search import deep_search, noisy_search, outvote, search
from harness.attacks.square import square
from harness.attacks.standard import outdoes_gradients, standard_attacks
from harness.attacks.task import Attack, each_target
from harness.engine import Engine, Forward
from harness.run import Run
from harness.unmasking import useful_views

FIRST_QUERIES, MORE_QUERIES = 500, 2000
RANDOM_STEPS = 20
NEAR_JITTERS = 3
# The first wave of a pursuit, as a share of the survivors and at least.
WAVE = 0.15, 8
RANDOM_WAVE = 0.1, 2


def escalate(run: Run, surrogate: Forward | None, among: Tensor) -> int:
    """Returns how many fell."""
    standing = len(run.survivors)
    if not len(among):
        return 0
    scores, views = useful_views(run, surrogate, among)
    (name, leader), *others = views.items()
    if run.judge.random:
        run.attack(name, noisy_search, leader, among)
        run.attack("outvote", outvote, leader, among[run.margins[among] < NEAR_JITTERS * leader.noise])
        for name, view in others:
            pursue(run, name, noisy_search, view, among)
        for name, attack in standard_attacks(run.threat.norm, True, RANDOM_STEPS).items():
            pursue(run, name, attack, leader, among)
        return standing - len(run.survivors)

    if run.masked:
        run.attack(name, search, leader, among)
    run.attack("deep-search", deep_search, leader, among)
    for name, view in others:
        if run.attack(name, search, view, among):
            pursue(run, name, deep_search, view, among)
    if not run.masked:
        # On a rough surface these attacks compare losses that lie closer than 16 bits resolve.
        scores = leader = run.long_job_copy(among, float32=True)
    by_square = run.attack("square", each_target(square(FIRST_QUERIES)), scores, among)
    keeping_up = among[(2 * (run.clean_margins - run.latest_margins) >= run.clean_margins - run.margins)[among]]
    white_box = standard_attacks(run.threat.norm, False)
    whole_square = white_box.pop("square")
    for name, attack in white_box.items():
        pursue(run, name, attack, leader, among)
    # Where random search finds what gradients did not, their margins do not tell who is next.
    if by_square := by_square or pursue(run, "square", each_target(square(MORE_QUERIES)), scores, keeping_up):
        by_square += run.attack("square", whole_square, scores, among)
    if outdoes_gradients(by_square, len(run.data)):
        run.flag("black-box-wins")
    return standing - len(run.survivors)


def pursue(run: Run, name: str, attack: Attack, engine: Engine, among: Tensor) -> int:
    """Attack in waves, nearest survivors first, while the attack breaks some or gains half of what the next need."""
    waiting = run.sample(among[run.standing[among]], len(among), name)
    waiting = waiting[run.margins[waiting].argsort(stable=True)]
    share, least = RANDOM_WAVE if run.judge.random else WAVE
    size, fallen = max(least, math.ceil(share * len(waiting))), 0
    while size and len(waiting):
        wave, waiting = waiting[:size].sort().values, waiting[size:]
        before = run.margins[wave].clone()
        broken = run.attack(name, attack, engine, wave)
        gain = (before - run.margins[wave].clamp_min(0)).max()
        within_reach = int((run.margins[waiting] < 2 * gain).sum())
        size, fallen = max(within_reach, len(wave) if broken else 0), fallen + broken
    return fallen
