"""Whole answers in a simulated world. Rates are in virtual time, so nothing here is timed."""

import pytest

from tests.speculation.world import World


def memory_bound(rows):
    return 0.03 + 0.0002 * rows


def cpu(rows):
    return max(0.2, 0.045 * rows)


def compute_bound(rows):
    return 0.03 * rows


WORLDS = {
    "fast tail": {"step": cpu, "call": lambda n: 0.01 + 0.01 * n, "acceptance": 0.76},
    "slow tail": {"step": cpu, "call": lambda n: 0.03 + 0.09 * n, "acceptance": 0.76},
    "good guesser": {"step": cpu, "call": lambda n: 0.02 + 0.03 * n, "acceptance": 0.95},
    "poor guesser": {"step": cpu, "call": lambda n: 0.02 + 0.03 * n, "acceptance": 0.4},
    "padded batch": {
        "step": memory_bound,
        "call": lambda n: 0.002 + 0.004 * n,
        "acceptance": 0.76,
        "streams": 8,
        "widths": (1, 3, 5, 8),
    },
}


@pytest.mark.parametrize("name", WORLDS)
def test_auto_keeps_up_with_the_better_forced_mode(name):
    settings = WORLDS[name]
    rates = {mode: World(mode, **settings).rate() for mode in ("auto", "ordinary", "parallel")}
    assert rates["auto"] > 0.97 * max(rates.values())
    assert rates["auto"] > 1.1 / settings["step"](settings.get("streams", 1))


def test_each_mode_is_chosen_where_it_wins():
    chosen = {}
    for name in ("fast tail", "slow tail"):
        world = World("auto", **WORLDS[name])
        world.rate()
        ((chosen[name], _),) = world.modes.most_common(1)
    assert chosen == {"fast tail": "ordinary", "slow tail": "parallel"}


@pytest.mark.parametrize(
    "settings",
    [
        {"step": compute_bound, "call": lambda n: 0.005 * n, "acceptance": 0.76, "streams": 16},
        {"step": cpu, "call": lambda n: 0.03 * n, "acceptance": 0.0},
        {"step": cpu, "call": lambda n: 1.0 * n, "acceptance": 0.76},
    ],
    ids=["heavy batch", "useless drafts", "crawling tail"],
)
def test_it_backs_off_where_drafts_do_not_pay(settings):
    world = World("auto", **settings)
    assert world.rate(600) > 0.95 / settings["step"](settings.get("streams", 1))
    assert world.modes["off"] > 0.7 * world.modes.total()


def test_it_starts_again_once_they_do():
    speed = [1.0]
    world = World("auto", step=cpu, call=lambda n: speed[0] * n, acceptance=0.8)
    world.rate(200)
    speed[0] = 0.01
    world.rate(1000)
    assert world.rate(300) > 1.8 / cpu(1)


def test_the_drafters_confidence_spares_rows_where_they_are_dear():
    costs = {"step": lambda rows: 0.15 + 0.08 * rows, "call": lambda n: 0.03 * n}
    rates = [
        World("auto", **costs, acceptance=0.75, confidences=given).rate() for given in (False, True)
    ]
    assert rates[1] > 1.05 * rates[0]


def test_a_forced_mode_drafts_though_it_does_not_pay():
    world = World("ordinary", step=compute_bound, call=lambda n: 0.02 * n, acceptance=0.5)
    assert world.rate(200) < 0.9 / compute_bound(1)
    assert set(world.modes) == {"ordinary"}


@pytest.mark.parametrize("mode", ["auto", "ordinary", "parallel"])
@pytest.mark.parametrize("streams", [1, 5])
def test_failed_late_doubled_and_garbled_replies_leave_nothing_behind(mode, streams):
    world = World(mode, **WORLDS["good guesser"], streams=streams, faults=0.2)
    world.rate(300)
    assert world.counted_every_accepted_token() and world.is_empty()
