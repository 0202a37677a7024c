"""Many streams at a GPU's pace, against the plugin's draft table."""

import pytest

from spectre.gateway.speculation import controller
from spectre.gateway.speculation.messages import Predicted, TailCapacity, TailsChanged
from tests.speculation.world import Script, World

GPU = {"step": lambda rows: 0.025 + 1e-5 * rows, "widths": (1, 3, 5, 8), "streams": 32}
QUICK = {"call": lambda n: 0.002 + 0.002 * n, "acceptance": 0.76}


def watched(world, each_step=lambda: None):
    """Returns the crowd's size at each step."""
    sizes, commit = [], world._commit

    def noting(*arguments):
        sizes.append(len(world.controller.crowd.members))
        each_step()
        commit(*arguments)

    world._commit = noting
    return sizes


@pytest.mark.parametrize("mode", ["auto", "ordinary", "parallel"])
def test_a_crowd_gains_about_as_much_as_tended_sequences(mode, monkeypatch):
    sizes = watched(world := World(mode, **GPU, **QUICK))
    rate = world.rate(200)
    assert sizes[10:40] == [32] * 30
    assert world.planner.usual_acceptance == pytest.approx(0.76, abs=0.04)
    monkeypatch.setattr(controller, "LEAST_CROWD", 1000)
    assert rate > 0.93 * World(mode, **GPU, **QUICK).rate(200) > 1.5 / 0.025


def test_it_learns_how_far_away_the_target_is(monkeypatch):
    monkeypatch.setattr("tests.speculation.world.LINK_SECONDS", 0.005)
    world = World("ordinary", **GPU, **QUICK)
    world.rate(100)
    assert world.planner.round_trip == pytest.approx(0.01, rel=0.1)


def test_a_slow_target_has_time_for_every_token():
    sizes = watched(world := World("auto", **GPU | {"step": lambda rows: 0.2}, **QUICK))
    world.rate(20)
    assert max(sizes) == 0


@pytest.mark.parametrize("mode", ["auto", "ordinary", "parallel"])
def test_faults_leave_nothing_behind(mode):
    world = World(mode, **GPU, **QUICK, faults=0.1, tails=("a", "b"))
    world.rate(120)
    crowd = world.controller.crowd
    assert world.tally["accepted"] == world.accepted > 0
    assert (world.controller.tracks, crowd.members, crowd.pending, crowd.seated) == ({}, {}, {}, {})


@pytest.mark.parametrize(
    "tail", [QUICK | {"acceptance": 0.0}, QUICK | {"call": lambda n: 5.0}], ids=["wrong", "frozen"]
)
def test_a_useless_tail_costs_nothing(tail):
    assert World("auto", **GPU, **tail).rate(300) > 0.96 / GPU["step"](32)


def test_the_target_does_not_wait_for_a_tail_that_is_gone():
    world, waits = World("ordinary", **GPU, **QUICK), []

    def each_step():
        waits.append(world.spent["wait"])
        if len(waits) == 20:
            world._tell(TailsChanged(()))
        if len(waits) == 40:
            world._tell(TailsChanged((TailCapacity("tail"),)))

    sizes = watched(world, each_step)
    world.rate(200)
    assert waits[22] == waits[39] < waits[45]
    assert (sizes[19], sizes[30], sizes[45]) == (32, 0, 32)


def test_a_sequence_with_a_prediction_leaves_the_crowd_and_is_looked_up():
    world = World("auto", **GPU, **QUICK | {"acceptance": 0.5})

    def each_step():
        if len(sizes) == 10:
            world._tell(Predicted(1, tuple(Script(200, 0).answer)))

    sizes = watched(world, each_step)
    world.rate(200)
    assert sizes[9:11] == [32, 31]
    assert world.tally["lookup"] > 100


def test_it_drafts_no_more_than_the_engine_verifies_at_this_batch_size():
    knowing = World("auto", **GPU | {"widths": (1, 3)}, **QUICK).rate(200)
    assert World("auto", **GPU, **QUICK, max_width=3).rate(200) > 0.98 * knowing


@pytest.mark.parametrize("mode", ["auto", "ordinary"])
def test_a_batch_too_large_for_drafts_gets_no_calls(mode):
    world = World(mode, **GPU, **QUICK, max_width=1)
    assert world.rate(200) > 0.98 / GPU["step"](32)
    assert world.spent["calls"] < 10
