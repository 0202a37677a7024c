"""Many streams at a GPU's pace."""

import random

import pytest

from benchmarks.pace.loads import LOADS
from spectre.gateway.speculation.messages import Predicted
from spectre.gateway.speculation.search_budget import LEAST_SEQUENCES
from tests.speculation.test_lookup import copying
from tests.speculation.world import Script, World

GPU = {"step": lambda rows: 0.025 + 1e-5 * rows, "widths": (1, 3, 5, 8), "streams": 32}
QUICK = {"call": lambda n: 0.002 + 0.002 * n, "acceptance": 0.76}


def at_step(world, number, action):
    def stepped(_):
        if world.spent["rounds"] == number:
            action()

    world.watchers.append(stepped)


@pytest.mark.parametrize("serial", [False, True])
@pytest.mark.parametrize(("mode", "least"), [("auto", 1.9), ("ordinary", 1.9), ("parallel", 1.7)])
def test_a_batch_makes_one_call_a_round(mode, least, serial):
    world = World(mode, **GPU, **QUICK, serial=serial)
    learned = []  # while the batch is full: at its end, the estimate rests on a few tokens
    at_step(world, 60, lambda: learned.append(world.planner.usual_acceptance))
    assert world.rate(300) > least / GPU["step"](32)
    assert learned == [pytest.approx(0.76, abs=0.04)]
    full = [call for call in world.calls if len(call.requests) > 8]
    assert len(full) <= world.spent["rounds"]


def test_it_learns_how_far_away_the_target_is():
    world = World("ordinary", **GPU, **QUICK, round_trip=0.01)
    world.rate(100)
    assert world.planner.round_trip == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("mode", ["auto", "ordinary", "parallel"])
def test_faults_leave_nothing_behind(mode):
    world = World(mode, **GPU, **QUICK, faults=0.1, tails=("a", "b"))
    world.rate(120)
    assert world.counted_every_accepted_token() and world.is_empty()


@pytest.mark.parametrize(
    "tail", [QUICK | {"acceptance": 0.0}, QUICK | {"call": lambda n: 5.0}], ids=["wrong", "frozen"]
)
def test_a_useless_tail_costs_nothing(tail):
    assert World("auto", **GPU, **tail).rate(300) > 0.96 / GPU["step"](32)


def test_the_target_does_not_wait_for_a_tail_that_is_gone():
    world, waits = World("ordinary", **GPU, **QUICK), []
    tails = world.tails

    def use(these):
        world.tails = these
        world.tails_changed()

    world.watchers.append(lambda step: waits.append(step.waited))
    at_step(world, 20, lambda: use({}))
    at_step(world, 40, lambda: use(tails))
    world.rate(200)
    assert max(waits[21:40]) == 0 < min(waits[19], waits[45])


def test_a_prediction_is_drafted_in_a_batch():
    world = World("auto", **GPU, **QUICK | {"acceptance": 0.5})
    at_step(world, 10, lambda: world.handle(Predicted(1, Script(200, 0).tokens)))
    world.rate(200)
    assert world.accepted["lookup"] > 100


@pytest.mark.parametrize("streams", [32, 128])
def test_the_lookup_speeds_up_a_batch_of_edits(streams):
    rates = []
    for lookup in (False, True):
        world = World("auto", **GPU, **QUICK, lookup=lookup)
        tokens, seconds = world.run([copying(300, 40 + n % 8) for n in range(streams)])
        rates.append(tokens / seconds)
    assert rates[1] > 1.5 * rates[0]


def test_confidences_share_out_the_rows_of_a_ragged_batch():
    costs = {"step": lambda rows: 0.02 + 0.0002 * rows, "call": lambda n: 0.0005 * n, "streams": 32}
    rates = [
        World("auto", **costs, acceptance=0.7, confidences=given).rate(300)
        for given in (False, True)
    ]
    assert rates[1] > 1.05 * rates[0]


def test_second_choices_are_drafted_for_in_a_batch(monkeypatch):
    """They spare the tail some sequences in the call that the target waits for."""
    costs = GPU | {"step": lambda rows: 0.1, "call": lambda n: 0.0002 * n, "per_sequence": 1}
    waits = []
    for named in (False, True):
        monkeypatch.setattr(Script, "names_runners_up", named)
        world = World("auto", **costs | {"widths": (1, 5)}, acceptance=0.76)
        world.rate(400)
        waits.append(world.spent["wait"])
    assert waits[1] < 0.9 * waits[0]


def test_it_drafts_no_more_than_the_engine_verifies_at_this_batch_size():
    knowing = World("auto", **GPU | {"widths": (1, 3)}, **QUICK).rate(200)
    assert World("auto", **GPU, **QUICK, max_width=3).rate(200) > 0.98 * knowing


@pytest.mark.parametrize("mode", ["auto", "ordinary"])
def test_a_batch_too_large_for_drafts_gets_no_calls(mode):
    world = World(mode, **GPU, **QUICK, max_width=1)
    assert world.rate(200) > 0.98 / GPU["step"](32)
    assert len(world.calls) < 10


@pytest.mark.parametrize("seed", [6, 27, 30])
def test_answers_that_repeat_themselves_while_lookups_begin_to_take_turns(seed):
    rand, quick = random.Random(seed), {"call": lambda n: 0.001 + 0.001 * n, "acceptance": 0.95}
    costs = {"step": lambda rows: 0.02 + 1e-5 * rows, "target_prefill": lambda _: 0.001}
    world = World("auto", **costs, **quick, seed=seed)

    def script(length):
        made, tokens = world.script(length), []
        while len(tokens) < length:
            if tokens and rand.random() < 0.02:
                tokens += tokens[-rand.randint(1, 3) :] * rand.randint(2, 8)
            else:
                tokens.append(rand.randrange(1, 90_000))
        made.tokens = tokens[:length]
        return made

    scripts = [script(400) for _ in range(LEAST_SEQUENCES)]
    for number in range(12):
        world.clock.later(0.1 + 0.15 * number, world.target.submit, script(10))
    world.run(scripts)
    assert world.accepted["lookup"] and world.counted_every_accepted_token()


@pytest.mark.parametrize("round_trip", [0.025, 0.04])
def test_behind_a_slow_link_it_finds_the_better_mode(round_trip):
    costs = {"step": LOADS["32"].step, "call": LOADS["32"].call, "round_trip": round_trip}
    auto, *forced = (
        World(mode, **GPU | QUICK | costs, seed=1).rate(400)
        for mode in ("auto", "parallel", "ordinary")
    )
    assert auto > 0.95 * max(forced)


# Rows are free up to 8, as on a core that is bound by memory until then.
CORE = {"step": lambda rows: 0.1 + 0.008 * max(0, rows - 8), "call": lambda n: 0.01 * n}


@pytest.mark.parametrize("first", [[(32, 0.025), (96, 0.1)], []], ids=["twice", "at the start"])
def test_stalls_in_the_first_wide_steps_do_not_stop_drafting_for_good(first):
    world = World("auto", **GPU, **QUICK)
    for rows, seconds in [*first, (96, 0.1), (32, 0.025)]:
        world.planner.step_time.observe(rows, seconds)
    assert world.rate(50) * 0.025 < 1.05
    world.rate(400)
    assert world.rate(200) * 0.025 > 1.8


def test_a_bursts_first_drafts_are_priced_for_its_size():
    world, prices = World("auto", **CORE, acceptance=0.6), []
    for streams in (16, 1):
        world.run([world.script(150) for _ in range(streams)])
    assert world.planner.prices[0] < 0.1
    world.clock.later(0.5, lambda: prices.append(world.planner.prices[0]))  # in the prefill
    world.run([world.script(20) for _ in range(16)])
    assert prices[0] > 0.5


@pytest.mark.parametrize(("row", "least", "most"), [(0.0, 1.05, 2), (0.008, 0.98, 1.05)])
def test_sequences_with_no_seat_do_not_hold_up_a_burst(row, least, most):
    costs = CORE | {"step": lambda rows: 0.1 + row * max(0, rows - 8)}
    world = World("auto", **costs, acceptance=0.7, max_sequences=4, target_prefill=lambda _: 0)
    world.run([world.script(200) for _ in range(8)])
    began = world.clock.now
    for _ in range(8):
        world.run([world.script(49) for _ in range(8)])
    assert least < 8 * 48 * 0.1 / (world.clock.now - began) < most


def test_a_lone_request_after_a_batch_is_prefilled_on_the_tail_at_once():
    world, calls = World("auto", **GPU, **QUICK), []
    world.rate(100)
    world.planner.batch = 64  # as another gateway's sequences would leave it
    before = len(world.calls)
    world.clock.later(0.5, lambda: calls.extend(world.calls[before:]))  # in the target's prefill
    world.run([world.script(20)])
    assert [call.prefill for call in calls[:1]] == [True]
