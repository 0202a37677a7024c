"""Beside the target's own drafter, in the simulator: it is the floor."""

import itertools
import random

import numpy as np
import pytest
from msgspec.structs import replace

from spectre.gateway.simulation.engine import _stack
from spectre.gateway.speculation.agreement import Odds, token_gains
from spectre.gateway.speculation.lookup import common_length
from spectre.gateway.speculation.profiling import measured_profile
from spectre.gateway.speculation.sequence import LOCAL, LOOKUP
from tests.speculation.world import Script, World

LENGTH = 3


def gpu(streams, mode="auto", local_length=LENGTH, **more):
    widths = [width for width in sorted({1 + local_length, 4, 8, 16}) if width * streams <= 640]
    return World(
        mode,
        step=lambda rows: 0.025 + max(0, rows - 128) * 1e-4,
        call=lambda tokens: 0.002 + 0.0015 * tokens,
        streams=streams,
        widths=widths,
        local_length=local_length,
        **more,
    )


def scripts(count, tail, local, length=400, first=0):
    return [Script(length, tail, seed, local) for seed in range(first, first + count)]


def gain(world):
    """In tokens a step, over the local drafter alone on the same answers."""
    return world.spent["plain_steps"] / world.spent["sequences"]


def drafted_tokens(world):
    return sum(request.count for call in world.calls for request in call.requests)


@pytest.mark.parametrize("seed", range(4))
def test_the_gains_are_those_of_trying_every_outcome(seed):
    rand, width, local = random.Random(seed), 5, 0.6
    probs, shared, rescued = ([rand.random() for _ in range(width)] for _ in range(3))
    overrides = [rand.random() < 0.6 for _ in range(width)]
    expected = np.zeros(width + 1)
    for ours, theirs in itertools.product(
        itertools.product((1, 0), repeat=width), itertools.product((1, 0), repeat=LENGTH)
    ):
        chance = np.prod([p if right else 1 - p for p, right in zip(probs, ours, strict=True)])
        for at, right in enumerate(theirs):
            together = all(ours[:at]) and all(theirs[:at])
            p = (shared[at] if ours[at] else rescued[at]) if together else local
            chance *= p if right else 1 - p
        draft, own = [1 if right else 2 for right in ours], [1 if right else 3 for right in theirs]
        for count in range(width + 1):
            chain = _stack(draft[:count], own, overrides)[0]
            expected[count] += chance * common_length(chain, [1] * width)
    wins = np.array(overrides)
    odds = Odds(np.array(shared), wins * (1 - np.array(shared)), wins * np.array(rescued))
    gains = token_gains(np.array(probs), odds, LENGTH, local)
    assert gains == pytest.approx(np.diff(expected))


@pytest.mark.parametrize("streams", [1, 32, 128])
@pytest.mark.parametrize("tail", [0.02, 0.5])
def test_where_the_local_drafter_is_better_it_costs_nothing_and_says_so(streams, tail):
    world, reasons, steps = gpu(streams), set(), []
    world.watchers += [steps.append, lambda _: reasons.update(world.controller.without_drafts())]
    tokens, _ = world.run(scripts(streams, tail, 0.85, 2000 if streams == 1 else 300))
    assert gain(world) > 0.995
    assert sum(step.waited for step in steps) < 0.01 * sum(step.seconds for step in steps)
    assert sum(step.width > LENGTH + 1 for step in steps) < 0.02 * len(steps)
    assert drafted_tokens(world) < tokens / 4  # a tail in use drafts more than there are
    assert "local_is_better" in reasons


@pytest.mark.parametrize("streams", [1, 32])
def test_beside_a_poor_local_drafter_a_tail_gives_what_it_gives_alone(streams):
    lengths = []
    for world in (gpu(streams), gpu(streams, local_length=0)):
        world.run(scripts(streams, 0.75, 0.0, 1500 if streams == 1 else 400))
        lengths.append(world.spent["tokens"] / world.spent["sequences"])
    assert lengths[0] > 0.9 * lengths[1] > 2


def test_a_tail_is_asked_only_where_the_local_drafter_fails():
    world = gpu(128)
    world.run(scripts(32, 0.7, 0.2, 300) + scripts(96, 0.7, 0.9, 600, first=32))
    numbers = sorted({request.sequence for call in world.calls for request in call.requests})
    counts = np.zeros(129)
    for request in (request for call in world.calls for request in call.requests):
        counts[request.sequence - numbers[0]] += request.count
    assert counts[:32].mean() > 10 * counts[32:128].mean()
    assert world.accepted["tail"] > 0.25 * 32 * 300


def test_a_full_tail_gives_its_places_to_those_that_it_helps():
    world = gpu(32, max_sequences=16)
    placed = []
    world.watchers.append(
        lambda _: placed.append([n for n, s in world.controller.sequences.items() if s.tail])
    )
    world.run(scripts(24, 0.7, 0.9, 900) + scripts(8, 0.7, 0.2, 900, first=24))
    assert not set(range(25, 33)) & set(placed[0])
    assert set(range(25, 33)) <= set(placed[150])


def test_a_long_copy_takes_fewer_steps_with_no_tail():
    world, (script,) = gpu(1, tails=()), scripts(1, 0.7, 0.9, 600)
    script.prompt = [*script.tokens]
    world.run([script])
    assert gain(world) > 3
    assert world.accepted[LOOKUP] > world.accepted[LOCAL] > 0


@pytest.mark.parametrize("mode", ["auto", "hybrid", "ordinary", "parallel"])
@pytest.mark.parametrize("faults", [0.0, 0.2])
def test_every_accepted_token_has_one_source(mode, faults):
    world = gpu(8, mode, faults=faults)
    world.run(scripts(8, 0.8, 0.5, 200))
    assert world.counted_every_accepted_token() and world.is_empty()
    assert world.accepted[LOCAL] > 0 and world.accepted["tail"] > 0


def test_the_profile_has_the_local_drafters_figures():
    world = gpu(8)
    world.run(scripts(8, 0.8, 0.5))
    profile = measured_profile(world.planner, "tail")
    assert profile.local_length == LENGTH
    assert profile.local_acceptance == pytest.approx(0.5, abs=0.05)
    assert profile.local_acceptance < profile.local_agreement < 0.5 / 0.8 + 0.1


@pytest.mark.parametrize("mode", ["auto", "ordinary"])
@pytest.mark.parametrize("local_length", [0, LENGTH])
def test_an_engine_that_never_waits_is_drafted_for_ahead(mode, local_length):
    world = gpu(8, mode, local_length)
    world.planner.set_target(world.planner.widths.offered, local_length, may_wait=False)
    world.run(scripts(8, 0.9, 0.3))
    assert world.spent["wait"] == pytest.approx(0, abs=1e-6)
    assert gain(world) > 1.5


def test_a_tail_that_lost_to_the_local_drafter_is_asked_again_when_the_traffic_changes():
    world = gpu(32)
    world.run(scripts(1, 0.4, 0.6, 6000))
    world.spent.clear()
    world.run(scripts(32, 0.95, 0.6, 600, first=1))
    assert gain(world) > 1.3


def test_no_sequence_leaves_a_tail_for_one_that_would_not_fit():
    world, answers = gpu(32), scripts(3, 0.7, 0.9, 500) + scripts(1, 0.7, 0.1, 500, first=3)
    answers[3].prompt = answers[3].prompt * 5000
    capacity = world.tails["tail"].capacity
    world.tails["tail"].capacity = lambda target: replace(capacity(target), tokens=4000)
    steps = set()
    sequences = world.controller.sequences
    world.watchers.append(lambda _: steps.update(s.placed_at for s in sequences.values()))
    world.run(answers)
    assert not any(0 < step < 100 for step in steps)
