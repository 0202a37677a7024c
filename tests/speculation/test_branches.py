"""Branches for likely rollbacks, in a simulated world with the plugin's table of drafts."""

from array import array
from itertools import pairwise

import pytest
from msgspec.structs import replace

from spectre.gateway.speculation.calibration import UNRATED
from spectre.gateway.speculation.estimates import DraftTime
from spectre.gateway.speculation.messages import Drafted, Settings
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.profiling import measured_profile
from spectre.gateway.speculation.proposal import Proposal
from spectre.gateway.speculation.sequence import Phase, SequenceState
from spectre.gateway.speculation.updates import draft_updates
from tests.speculation.world import World

PADDED = {"widths": (1, 3, 5, 8), "step": lambda rows: 0.03 + 0.00005 * rows}
BRANCH_TOKEN = 0.00002


def world(mode="auto", branch_token=BRANCH_TOKEN, **settings):
    usual = PADDED | {"call": lambda n: 0.002 + 0.003 * n, "acceptance": 0.7}
    return World(mode, branch_token=branch_token, **usual | settings)


def branches(world):
    return sum(call.branches for call in world.calls)


def test_a_target_that_never_waits_verifies_a_draft_right_after_a_foreseen_rollback():
    def drafted_after_rollbacks(world):
        world.planner.set_target(PADDED["widths"], 0, may_wait=False, holds_branches=True)
        commits, receive = [], world.receive

        def link(messages):
            commits.extend(c for each in messages for c in getattr(each, "commits", ()))
            receive(messages)

        world.target.link = link
        world.rate()
        pairs = pairwise(commits)
        after = [then.verified > 0 for first, then in pairs if len(first.tokens) <= first.verified]
        return sum(after) / len(after)

    assert drafted_after_rollbacks(world()) > 0.2
    assert drafted_after_rollbacks(world(branch_token=None, confidences=False)) == 0


@pytest.mark.parametrize("streams", [1, 6])
def test_the_gateway_knows_which_branch_the_engine_has_taken(streams):
    busy, wrong = world(streams=streams), []
    receive = busy.receive

    def link(messages):
        for commit in (c for each in messages for c in getattr(each, "commits", ())):
            if sequence := busy.controller.sequences.get(commit.sequence):
                wrong.append(len(sequence.verifying) != commit.verified)
        receive(messages)

    busy.target.link = link
    busy.rate(600)
    assert branches(busy) > len(wrong) and sum(wrong) < 0.05 * len(wrong)
    assert busy.counted_every_accepted_token() and busy.is_empty()


@pytest.mark.parametrize(("drafted", "held"), [((5, 6), True), ((5, 7), False)])
def test_a_branch_whose_token_the_draft_has_too_follows_its_verdict(drafted, held):
    """As where the lookup has replaced the tail's token with the tail's own second choice."""
    planner = Planner(Settings())
    planner.set_target((1, 3, 5), 0, holds_branches=True)
    sequence = SequenceState(1, array("Q"), planner.calibration(None, False), phase=Phase.DRAFTING)
    sequence.draft = Proposal.of(drafted, bytes([UNRATED] * 2))
    sequence.branches = {1: Proposal.of((5, 7, 8, 9, 10, 11, 12), bytes([UNRATED] * 7))}
    (sent,) = draft_updates([sequence], 1.0, planner)
    sequence.commit((5, 7))
    assert (bool(sent.branches), sequence.waiting) == (held, not held)
    updates = [each.tokens for each in draft_updates([sequence], 1.0, planner)]
    assert updates == ([] if held else [(8, 9, 10, 11, 12)])


def test_it_stops_planning_on_branches_that_the_tail_has_no_room_for():
    full = world(streams=16)
    handle, planned = full.handle, []

    def without_branches(event):
        if not isinstance(event, Drafted):
            return event
        return replace(
            event, results={n: replace(r, branches=()) for n, r in event.results.items()}
        )

    full.handle = lambda *events: handle(*map(without_branches, events))
    full.watchers.append(lambda _: planned.append(full.planner.plan.branches > 0))
    full.rate(400)
    assert 0 < sum(planned) < 0.2 * len(planned)
    assert measured_profile(full.planner, "tail").branch_token_ms is None


@pytest.mark.parametrize("streams", [1, 32])
def test_the_gateways_own_time_leaves_less_for_branches_until_it_has_passed(streams):
    slow = world(streams=streams)

    def branches_a_call(own_seconds):
        slow.calls.clear()
        slow.watchers[:] = [lambda _: slow.planner.own_time.observe(streams, 0, own_seconds)]
        slow.rate(300)
        return branches(slow) / len(slow.calls)

    before, during, after = map(branches_a_call, (0.001, 0.025, 0.001))
    assert during < before / 2 < after


def test_drafting_starts_again_after_the_gateway_was_too_slow_for_any():
    stalled = world(streams=32, call=lambda n: 0.002 + 0.006 * n)
    stalled.rate(100)
    stalled.planner.own_time.observe(32, 0, 5.0)

    def time_probes(_):
        if not stalled.planner.plan.length:
            stalled.planner.own_time.observe(8, 0, 0.001)

    stalled.watchers.append(time_probes)
    stalled.rate(400)
    assert stalled.modes["off"] > 16 and stalled.planner.plan.length


def test_dearer_branches_are_fewer():
    cheap, dear = world(streams=16), world(streams=16, branch_token=10 * BRANCH_TOKEN)
    assert cheap.rate(400) > dear.rate(400) > 0.98 * world(streams=16, branch_token=None).rate(400)
    assert branches(cheap) > 2 * branches(dear)


@pytest.mark.parametrize("mode", ["hybrid", "ordinary", "parallel"])
def test_the_papers_modes_have_none(mode):
    forced = world(mode)
    forced.rate(300)
    assert forced.calls and not branches(forced)


def test_none_are_drafted_for_an_engine_that_holds_none():
    old = world()
    old.planner.set_target(PADDED["widths"], 0)
    old.rate(300)
    assert old.calls and not branches(old)


def test_they_stay_within_the_tails_slots():
    def most_rows(max_sequences):
        limited = world(streams=4, max_sequences=max_sequences)
        limited.rate(300)
        return max(call.branches + len(call.requests) for call in limited.calls)

    assert 4 < most_rows(9) <= 9 < most_rows(None)


def test_a_tail_with_users_of_its_own_drafts_none():
    shared = world(native_load=1)
    shared.target.submit(shared.script(300))
    shared.clock.run(until=lambda: shared.spent["rounds"] > 100)
    assert shared.calls and not branches(shared)


@pytest.mark.parametrize("streams", [1, 5])
def test_failed_late_and_garbled_replies_leave_nothing_behind(streams):
    faulty = world(streams=streams, faults=0.2)
    faulty.rate(300)
    assert branches(faulty) and faulty.is_empty()


def test_a_calls_time_is_split_between_its_tokens_and_its_branches():
    time = DraftTime()
    for tokens, count in [(5, 0), (5, 40), (3, 40), (5, 40), (5, 80), (4, 40)] * 10:
        time.observe(32, tokens, 0.003 + 0.002 * tokens + 0.00005 * count * (tokens - 1), count)
    assert time.predict(32, 8) == pytest.approx(0.019, rel=0.05)
    assert time.predict(32, 5, 100) == pytest.approx(0.033, rel=0.05)


def test_a_calls_overhead_is_remembered_while_all_calls_are_equally_long():
    time = DraftTime()
    for tokens in [3, 5] * 10 + [3] * 200:
        time.observe(32, tokens, 0.006 + 0.002 * tokens)
    assert time.predict(32, 6) == pytest.approx(0.018, rel=0.03)
