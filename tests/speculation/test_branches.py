"""Branches for likely rollbacks, in a simulated world with the plugin's table of drafts."""

from itertools import pairwise

import pytest

from spectre.gateway.speculation.estimates import DraftTime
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
    small = world(streams=4, max_sequences=7)
    small.rate(300)
    assert max(call.branches + len(call.requests) for call in small.calls) == 7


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
