"""Drafts by position, the capped wait, and what each link may see."""

import random

import numpy as np
import pytest
import torch

from spectre.engine_patches.protocol import (
    MAX_BRANCHES,
    MAX_DRAFT_TOKENS,
    Branch,
    Closed,
    Draft,
    Opened,
    Sampling,
    Step,
)
from spectre.engine_patches.target.draft_table import IDLE_TOKENS, DraftTable, TrackedRequest
from spectre.engine_patches.target.drafts import Checked, pack
from spectre.engine_patches.target.links import Link, outgoing
from spectre.engine_patches.verify import Accepted
from spectre.engine_patches.verify.line_up import line_up, padded_runs

SLOT, WIDTH = 3, 5


def planned(table):
    """The next step's drafts by slot, with no step in flight."""
    if (plan := table.plan()) is None:
        return {}
    rows = zip(plan.slots.tolist(), plan.rows[:, 2:].tolist(), plan.expected.tolist(), strict=True)
    return {slot: tuple(tokens[:count]) for slot, tokens, count in rows if count}


def commit(table, runs, step, now, drafts=None):
    """`runs` and `drafts` are tokens by slot."""
    width = max(map(len, runs.values()))
    tokens = np.array([[*run, *[0] * (width - len(run))] for run in runs.values()])
    counts = np.array([len(run) for run in runs.values()])
    verified = np.array([len((drafts or {}).get(slot, ())) for slot in runs])
    table.commit(np.array(list(runs)), tokens, counts, Checked(verified), step, now)


def request(length=50, tag="gateway.1"):
    return TrackedRequest(tag, (7,), [], Sampling(0, length))


def tracking(length=50):
    table = DraftTable(8, WIDTH)
    for gateway in ("gateway", "other"):
        table.link_changed(gateway, 0)
    table.open(SLOT, request(length))
    commit(table, {SLOT: [10, 11]}, Step(0.1, 1, 1, 1), now=100.0)
    return table


def offer(table, *drafts, gateway="gateway"):
    table.offer(gateway, pack(drafts))


@pytest.mark.parametrize(
    ("draft", "verified"),
    [
        (Draft(1, 2, (12, 13)), (12, 13)),
        (Draft(1, 0, (10, 11, 12)), (12,)),
        (Draft(1, 0, (10, 99, 12)), None),
        (Draft(1, 0, (10, 11)), None),
        (Draft(1, 0, (10,)), None),
        (Draft(1, 2, ()), None),
        (Draft(1, 3, (13,)), None),
        (Draft(1, (1 << 53) - 1, (13,), limit=(1 << 53) - 1), None),
        (Draft(1, 2, (12, 13), limit=1), (12,)),
        (Draft(1, 2, (1, 2, 3, 4, 5, 6)), (1, 2, 3, 4)),
        (Draft(1, 1, (11, 12, 13, 14), limit=1, limits=(3, 2)), (12, 13)),
        (Draft(1, 1, (11, 12, 13, 14), limit=1, limits=(3,)), (12,)),
        (Draft(1, 2, (12,), limits=(3, 3, 3)), (12,)),
        (Draft(2, 2, (12,)), None),
    ],
)
def test_a_draft_is_lined_up_against_what_was_committed(draft, verified):
    table = tracking()
    offer(table, draft)
    assert planned(table) == ({SLOT: verified} if verified else {})


BRANCHED = Draft(1, 2, (12, 13, 14), wait=1, branches=(Branch(1, (23, 24, 25, 26), 2),))


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("committed", "verified"),
    [
        ([12], (13, 14)),
        ([12, 23], (24, 25)),
        ([12, 23, 24], (25, 26)),
        ([12, 23, 99], None),
        ([12, 33], None),
        ([23], None),
        ([99, 23], None),
        ([12, 13, 23], None),
    ],
)
def test_a_draft_becomes_its_branch_at_the_first_token_that_differs(committed, verified, late):
    table = tracking()
    if not late:
        offer(table, BRANCHED)
    commit(table, {SLOT: committed}, None, now=101.0)
    if late:
        offer(table, BRANCHED)
    assert planned(table) == ({SLOT: verified} if verified else {})
    assert (table.wait_timeout(101.0) > 0) == (verified is None)


def test_branches_end_with_their_draft():
    table = tracking()
    offer(table, BRANCHED)
    offer(table, Draft(1, 2, (12, 13, 14)))
    commit(table, {SLOT: [12, 23]}, None, now=101.0)
    assert planned(table) == {}


def test_a_draft_for_a_later_position_applies_once_the_answer_is_there():
    table = tracking()
    offer(table, Draft(1, 3, (13, 14)))
    commit(table, {SLOT: [12, 13]}, None, now=101.0)
    assert planned(table) == {SLOT: (14,)}


def test_the_longest_draft_is_used_to_its_end_and_no_further():
    table, tokens = tracking(length=1000), tuple(range(MAX_DRAFT_TOKENS))
    offer(table, Draft(1, 2, tokens))
    for at in range(0, MAX_DRAFT_TOKENS + 2 * WIDTH, WIDTH):
        assert planned(table).get(SLOT, ()) == tokens[at : at + WIDTH - 1]
        commit(table, {SLOT: range(at, at + WIDTH)}, None, now=101.0)


def test_a_draft_leaves_room_for_the_steps_own_token():
    table = tracking(length=4)
    offer(table, Draft(1, 2, (12, 13)))
    assert planned(table) == {SLOT: (12,)}


def test_a_link_neither_hears_of_nor_drafts_for_anothers_requests():
    table = tracking()
    offer(table, Draft(1, 2, (12,)), gateway="other")
    assert (list(table.outbox), planned(table)) == (["gateway"], {})


def test_the_wait_is_capped_and_a_frozen_drafter_costs_only_one():
    table = tracking()
    assert not table.asked_to_wait()
    offer(table, Draft(1, 0, (), wait=3600))
    assert table.asked_to_wait()
    assert table.wait_timeout(100.0) == pytest.approx(0.4)
    assert table.wait_timeout(100.5) == 0
    commit(table, {SLOT: [12]}, None, now=101.0)
    assert (table.asked_to_wait(), table.wait_timeout(101.0)) == (False, 0)


def test_a_draft_that_is_not_worth_verifying_is_not_waited_on():
    table = tracking()
    offer(table, Draft(1, 2, (12,), wait=1, limits=(0,)))
    assert (table.wait_timeout(100.0), planned(table)) == (0, {})


def test_drafts_are_expected_only_for_a_while_after_the_last():
    table = tracking()
    assert not table.expects_drafts()
    offer(table, Draft(1, 2, (99,)))
    for _ in range(IDLE_TOKENS + 2):
        assert table.expects_drafts()
        commit(table, {SLOT: [12]}, None, now=101.0)
    assert not table.expects_drafts()


def test_a_new_link_is_told_the_answer_so_far():
    table = tracking()
    table.link_changed("gateway", 1)
    (message,) = table.outbox["gateway"]
    assert isinstance(message, Opened)
    assert (message.prompt, message.output) == ((7,), (10, 11))


def test_nothing_of_a_closed_request_reaches_the_next_in_its_slot():
    table = tracking()
    offer(table, Draft(1, 0, (10, 11, 12), wait=1))
    table.close(SLOT, "length")
    assert table.outbox["gateway"][-1] == Closed(sequence=1, reason="length")
    table.open(SLOT, request())
    offer(table, Draft(1, 0, (10, 11, 12)))
    commit(table, {SLOT: [10]}, None, now=101.0)
    assert (planned(table), table.asked_to_wait()) == ({}, False)


def followed(draft, output):
    """The draft, or the branch that has replaced it."""
    if draft is None:
        return None
    pairs = enumerate(zip(draft.tokens, output[draft.position :], strict=False))
    place = next((at for at, (drafted, committed) in pairs if drafted != committed), None)
    branch = next((each for each in draft.branches if each.at == place), None)
    return Draft(0, draft.position + place, branch.tokens, branch.limit) if branch else draft


def branches_of(tokens, answer, rand):
    """Some at right tokens, and some with a wrong first or later token."""
    places = [at for at, token in enumerate(tokens) if token == 9 or rand.random() < 0.2]
    branches = []
    for at in places[:MAX_BRANCHES]:
        right = answer[at : at + rand.randrange(1, 9)]
        its = tuple(token if rand.random() < 0.9 else 8 for token in right)
        branches.append(Branch(at, its, rand.randrange(6)))
    return tuple(branches)


def rule(draft, output, length):
    """The rule of docs/protocol.md, for a host that knows every token."""
    draft = followed(draft, output)
    if (
        draft is None
        or tuple(output[draft.position :]) != draft.tokens[: len(output) - draft.position]
    ):
        return ()
    most = min(draft.limit_at(len(output)), length - len(output) - 1, WIDTH - 1)
    return draft.tokens[len(output) - draft.position :][: max(0, most)]


@pytest.mark.parametrize("branched", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_the_device_lines_drafts_up_as_a_host_that_had_waited_would(seed, branched):
    """Each plan is made with a step in flight, whose tokens the table has not seen."""
    rand, length, slots = random.Random(seed), 60, [6, 1, 4, 2]
    table = DraftTable(8, WIDTH)
    answers = {slot: [rand.randrange(4) for _ in range(400)] for slot in slots}
    for slot in slots:
        table.open(slot, request(length))
    drafts, last_runs = {}, {slot: answers[slot][:1] for slot in slots}
    in_flight, width, verified, missed = dict(last_runs), 1, 0, set()
    for _ in range(30):
        table.running(np.array(list(in_flight)), width)
        replaced = rand.sample(slots, 2)
        for slot in replaced:
            at = max(0, len(table.requests[slot].output) - rand.choice([0, 0, 2]))
            tokens = [t if rand.random() < 0.9 else 9 for t in answers[slot][at : at + 14]]
            limits = tuple(rand.randrange(6) for _ in range(rand.choice([0, 4])))
            number = table.requests[slot].number
            branches = branches_of(tokens, answers[slot][at:], rand) if branched else ()
            limit = rand.randrange(1, 6)
            drafts[slot] = Draft(number, at, tuple(tokens), limit, 0, limits, b"", branches)
            offer(table, drafts[slot])
        plan = table.plan()
        before = {slot: followed(drafts.get(slot), table.requests[slot].output) for slot in slots}
        commit(table, in_flight, None, now=0.0)
        outputs = {slot: table.requests[slot].output[:] for slot in slots}
        after = {slot: followed(drafts.get(slot), outputs[slot]) for slot in slots}
        forked = {slot for slot in slots if after[slot] != before[slot]}
        chains, unforeseen, missed = dict.fromkeys(slots, ()), missed, set()
        if plan:
            plan = plan.for_batch(np.array(slots))
            runs = [(last_runs[slot] + [0] * WIDTH)[:WIDTH] for slot in slots]
            counts = [len(last_runs[slot]) for slot in slots]
            positions = torch.tensor([len(outputs[slot]) for slot in slots])
            last_step = padded_runs(Accepted(torch.tensor(counts), torch.tensor(runs)), WIDTH)
            tokens, lengths = line_up(plan, WIDTH, positions, last_step)
            assert tokens[:, 0].tolist() == [outputs[slot][-1] for slot in slots]
            for row, slot in enumerate(slots):
                chains[slot] = tuple(tokens[row, 1 : lengths[row]].tolist())
                if slot in forked and after[slot].position < len(outputs[slot]) - 1:
                    assert chains[slot] == ()  # the step went past the branch's first token
                    missed.add(slot)
                else:
                    assert chains[slot] == rule(drafts.get(slot), outputs[slot], length)
        for row, slot in enumerate(slots):
            # The width is chosen from `expected`, which is exact for a draft that still stands.
            due = rule(drafts.get(slot), outputs[slot], length)
            if due and slot not in (*replaced, *forked, *unforeseen):
                assert plan.expected[row] == len(due)
            verified += len(chains[slot])

        in_flight, width = {}, WIDTH
        for slot in rand.sample(slots, rand.choice([4, 4, 2])):
            truth, chain = answers[slot][len(outputs[slot]) :], chains[slot]
            right = next((at for at, token in enumerate(chain) if token != truth[at]), len(chain))
            in_flight[slot] = last_runs[slot] = truth[: right + 1]
        if not plan:
            width = 1
    assert verified > 30


@pytest.mark.parametrize("replicas", [1, 4])
def test_a_new_link_can_be_sent_all_tracked_requests(replicas):
    prompt = (100_000,) * 128_000
    table = DraftTable(130, WIDTH, replicas=replicas)

    def opens(slot, tag=None):
        tag = tag or f"gateway.{slot}"
        return table.open(slot, TrackedRequest(tag, prompt, [], Sampling(0, 50)))

    assert sum(opens(slot) for slot in range(128)) == 52 // replicas
    assert opens(128, "other.1")
    table.close(0, "stop")
    assert opens(0)
    assert not opens(129)

    table.link_changed("gateway", 1)
    link, frames = Link(1), outgoing("gateway", 1, table.outbox["gateway"]).frames
    for _ in range(replicas):
        link.push(frames)
    assert not link.ended


def test_the_samples_of_one_request_leave_room_for_others():
    table = DraftTable(130, WIDTH)

    def opens(slot, tag):
        return table.open(slot, TrackedRequest(tag, (1,) * 128_000, [], Sampling(0, 50)))

    for _ in range(2):
        assert sum(opens(slot, "gateway.1") for slot in range(128)) == 26
        assert opens(128, "gateway.2")
        for slot in range(130):
            table.close(slot, "stop")
