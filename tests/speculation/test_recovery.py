"""Drafting goes on by itself after a tail has rejected a call, and steps are priced as they run."""

from collections import Counter

import pytest

from spectre.gateway.speculation.messages import CallFailed
from spectre.gateway.speculation.rejections import LAST_BACKOFF
from tests.speculation.world import Script, World

LENGTH = 600


class Picky(World):
    """Its tail rejects every call for which `rejects` is true."""

    def __init__(self, rejects, streams):
        super().__init__(
            "auto",
            step=lambda rows: 0.02,
            call=lambda tokens: 0.002 + 0.001 * tokens,
            acceptance=0.8,
            streams=streams,
        )
        self.rejects, self.rejected, self.kept = rejects, 0, Counter()

    def start(self, call):
        if not self.rejects(self, [request.sequence for request in call.requests]):
            return super().start(call)
        self.rejected += 1
        self.calls.append(call)
        return self.clock.later(0.002, self.handle, CallFailed(call.call, rejected=True))

    def handle(self, *events):
        for commit in (c for event in events for c in getattr(event, "commits", ())):
            self.kept[commit.sequence] += len(commit.tokens) - 1
        super().handle(*events)


sizes = pytest.mark.parametrize("streams", [1, 4, 32])


@sizes
@pytest.mark.parametrize("at", [1, 2, 20])
def test_one_rejected_call_costs_no_sequence_its_drafts(streams, at):
    world = Picky(lambda world, _: len(world.calls) + 1 == at, streams)
    world.rate(LENGTH)
    assert world.rejected == 1
    assert min(world.kept[sequence + 1] for sequence in range(streams)) > LENGTH / 2


@pytest.mark.parametrize("streams", [4, 32])
def test_a_sequence_that_is_always_rejected_is_found_and_seldom_tried(streams):
    world = Picky(lambda _, sequences: 3 in sequences, streams)
    world.rate(LENGTH)
    assert world.kept.pop(3) == 0
    assert min(world.kept.values()) > LENGTH / 2
    assert world.rejected <= 8 + LENGTH / LAST_BACKOFF  # 6 to find it, then one for each pause


@sizes
def test_drafts_return_after_the_tail_has_rejected_everything_for_a_while(streams):
    world = Picky(lambda world, _: 1.2 < world.clock.now < 2.2, streams)
    world.rate(LENGTH)
    assert streams <= world.rejected <= 6 * streams
    assert min(world.kept.values()) > LENGTH / 3


def test_a_batch_that_is_too_large_for_the_tail_is_drafted_in_parts():
    world = Picky(lambda _, sequences: len(sequences) > 16, streams=32)
    world.rate(LENGTH)
    assert min(world.kept.values()) > LENGTH / 3


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("widths", [(1, 2), (1, 2, 3), (1, 2, 3, 4)])
def test_rows_have_prices_of_their_own_only_where_steps_are_not_padded(widths, padded):
    world = World(
        "parallel",
        step=lambda rows: 0.02 + 0.001 * rows,
        call=lambda tokens: 0.001 * tokens,
        widths=widths,
        padded=padded,
    )
    priced = []
    replan = world.planner.replan

    def note(*arguments):
        replan(*arguments)
        if world.planner.batch == 4:
            priced.append(world.planner.prices is not None)

    world.planner.replan = note
    world.run([Script(100, 0.7, seed) for seed in range(4)])
    assert set(priced[10:]) == {not padded}


def test_rejections_far_apart_each_cost_only_a_short_pause():
    world = Picky(lambda world, _: len(world.calls) % 12 == 11, 1)
    world.rate(3 * LENGTH)
    assert world.rejected > 10 and world.kept[1] > LENGTH
