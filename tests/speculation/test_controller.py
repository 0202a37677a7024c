"""Transcripts of single rounds."""

import pytest

from spectre.engine_patches.protocol import Closed, Commit, Opened, Sampling, Step, Verdict
from spectre.gateway.speculation.controller import Controller
from spectre.gateway.speculation.drafts import DraftResult
from spectre.gateway.speculation.messages import (
    MAX_PREFILLS,
    Call,
    CallFailed,
    Cancel,
    Drafted,
    DraftStats,
    Send,
    Settings,
    TailCapacity,
    Tails,
)
from spectre.gateway.speculation.planner import Planner


class Listing(Controller):
    def handle(self, *events):
        return list(super().handle(*events))


def start(mode, tails=("a",)):
    controller = Listing(Planner(Settings(mode)), vocab_size=100)
    controller.handle(offers(*tails))
    return controller


def offers(*tails):
    return Tails(tuple(TailCapacity(tail) if isinstance(tail, str) else tail for tail in tails))


def drafted(call, *tokens):
    return Drafted(call, {1: DraftResult(tokens)}, 0.1)


def opened(sequence=1, max_tokens=None):
    return Opened(tag="g.1", sequence=sequence, prompt=(9,), sampling=Sampling(0, max_tokens))


def verdict(position, *tokens, verified=0):
    return Verdict(commits=(Commit(1, position, tokens, verified),))


def sent(commands):
    drafts = [draft for c in commands if isinstance(c, Send) for draft in c.drafts]
    return [(draft.position, draft.tokens, draft.wait > 0) for draft in drafts]


def asks(commands):
    requests = [request for c in commands if isinstance(c, Call) for request in c.requests]
    return [(each.sequence, tuple(each.continuation), each.count) for each in requests]


def test_ordinary_mode_drafts_after_each_verdict_while_the_target_waits():
    controller = start("ordinary")
    assert asks(controller.handle(opened())) == [(1, (), 4)]
    assert sent(controller.handle(drafted(1, 10, 11, 12, 13))) == [(0, (10, 11, 12, 13), True)]
    assert controller.handle(verdict(0, 10)) == []
    commands = controller.handle(verdict(1, 11, 50, verified=3)) + controller.learn()
    assert asks(commands) == [(1, (10, 11, 50), 3)]
    assert DraftStats("a", offered=3, accepted=1, rollbacks=1) in commands


def test_parallel_mode_goes_on_from_the_draft_being_verified_and_never_waits():
    controller = start("parallel")
    controller.handle(opened())
    assert sent(controller.handle(drafted(1, 10, 11, 12, 13))) == [(0, (10, 11, 12, 13), False)]
    assert asks(controller.handle(verdict(0, 10))) == [(1, (10, 11, 12, 13), 4)]
    controller.handle(verdict(1, 50, verified=3))
    commands = controller.handle(drafted(2, 14, 15, 16, 17))
    assert (sent(commands), asks(commands)) == ([], [(1, (10, 50), 4)])


def test_a_fresh_draft_is_sent_though_it_ends_like_the_one_rolled_back():
    controller = start("ordinary")
    controller.handle(opened())
    controller.handle(drafted(1, 10, 11, 12, 13), verdict(0, 50))
    assert sent(controller.handle(drafted(2, 11, 12, 13))) == [(1, (11, 12, 13), True)]


def test_a_late_reply_is_used_from_where_it_still_agrees():
    controller = start("parallel")
    controller.handle(opened())
    controller.handle(verdict(0, 10), verdict(1, 11))
    commands = controller.handle(drafted(1, 10, 11, 12, 13))
    assert sent(commands) == [(2, (12, 13), False)]
    assert DraftStats("a", late=2) in commands


def test_a_draft_ends_before_an_id_that_the_target_lacks():
    controller = start("parallel")
    controller.handle(opened())
    assert sent(controller.handle(drafted(1, 10, 99, 100, 13))) == [(0, (10, 99), False)]


def test_sequences_share_one_call_for_each_tail():
    calls = start("auto", ("a", "b")).handle(*map(opened, range(4)))
    assert {c.tail: len(c.requests) for c in calls} == {"a": 2, "b": 2}
    assert len(calls) == 2


def test_a_call_is_cancelled_when_its_last_sequence_closes():
    controller = start("auto")
    controller.handle(opened(1), opened(2))
    assert controller.handle(Closed(sequence=1, reason="abort")) == []
    assert controller.handle(Closed(sequence=2, reason="abort")) == [Cancel(1)]


def test_nothing_is_drafted_past_the_answers_end():
    assert asks(start("auto").handle(opened(max_tokens=3))) == [(1, (), 2)]


def test_the_target_stops_waiting_when_the_tail_is_gone_and_drafts_return_with_it():
    controller = start("ordinary")
    controller.handle(opened())
    controller.handle(drafted(1, 10, 11, 12, 13))
    controller.handle(verdict(0, 50))
    assert sent(controller.handle(offers(), CallFailed(2))) == [(1, (), False)]
    assert asks(controller.handle(verdict(1, 51), offers("a"))) == [(1, (50, 51), 4)]


def test_prompts_that_arrive_one_by_one_share_a_call_once_a_few_are_being_read():
    controller = start("auto")
    first = [ask[0] for number in range(1, 9) for ask in asks(controller.handle(opened(number)))]
    assert first == [1, 2, 3, 4]
    (call,) = [c for c in controller.handle(drafted(1, 10)) if isinstance(c, Call) and c.prefill]
    assert [ask.sequence for ask in call.requests] == [5, 6, 7, 8]


def step(position, tokens, verified=3):
    """`tokens`: what it commits, by sequence."""
    commits = tuple(Commit(number, position, run, verified) for number, run in tokens.items())
    return Verdict(commits=commits, step=Step(0.02, len(commits), 4, 4 * len(commits)))


def results(call, sequences, *tokens):
    return Drafted(call, dict.fromkeys(sequences, DraftResult(tokens)), 0.001)


def running_batch(mode, size):
    """Each sequence has committed 10, and the target has 11, 12 and 13 as its draft."""
    controller, batch = start(mode), range(1, size + 1)
    controller.handle(*map(opened, batch))
    controller.handle(results(1, batch, 10, 11, 12, 13))
    first = Verdict(commits=tuple(Commit(number, 0, (10,)) for number in batch))
    return controller, batch, controller.handle(first)


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_a_round_is_one_call_and_one_message_at_any_batch_size(size):
    controller, batch, _ = running_batch("ordinary", size)
    (call,) = controller.handle(step(1, dict.fromkeys(batch, (11, 50))))
    assert asks([call]) == [(number, (10, 11, 50), 3) for number in batch]
    assert controller.learn() == [DraftStats("a", 3 * size, size, rollbacks=size)]
    (send,) = controller.handle(results(call.call, batch, 51, 52, 53))
    assert sent([send]) == [(3, (51, 52, 53), True)] * size


def test_a_sequence_whose_prefill_ends_within_a_round_joins_the_next_call():
    controller, batch, commands = running_batch("parallel", 3)
    assert len(asks(commands)) == 3
    controller.handle(results(2, batch, 14, 15, 16, 17))
    assert asks(controller.handle(opened(4))) == [(4, (), 4)]
    assert asks(controller.handle(results(3, [4], 10))) == []
    commands = controller.handle(step(1, dict.fromkeys(batch, (50,))))
    assert [[each.sequence for each in c.requests] for c in commands] == [[1, 2, 3, 4]]


def test_no_call_queues_behind_a_late_one_and_the_next_is_for_all():
    controller, batch, _ = running_batch("parallel", 3)
    controller.handle(opened(4))
    controller.handle(results(3, [4], 10))
    assert asks(controller.handle(step(1, dict.fromkeys(batch, (50,))))) == []
    commands = controller.handle(results(2, batch, 14, 15, 16, 17))
    assert [[each.sequence for each in c.requests] for c in commands] == [[1, 2, 3, 4]]


def test_a_running_batch_does_not_wait_for_a_newcomers_first_rollback():
    controller, batch, _ = running_batch("auto", 3)
    controller.handle(results(2, batch, 14, 15, 16, 17), opened(4))
    controller.handle(results(3, [4], 10, 11, 12, 13))
    commands = controller.handle(Verdict(commits=(Commit(4, 0, (50,)),)))
    ((draft,),) = [command.drafts for command in commands]
    assert (draft.sequence, draft.limit_at(1), draft.wait > 0) == (4, 0, True)


def test_sequences_that_were_rejected_one_by_one_return_a_few_at_a_time():
    controller, batch = start("parallel"), range(1, 33)
    calls = controller.handle(*map(opened, batch))
    while calls:
        assert len(calls) <= MAX_PREFILLS
        calls = controller.handle(*(CallFailed(call.call, rejected=True) for call in calls))
    assert controller.without_drafts() == {"rejected": 32}
    calls = controller.handle(step(0, dict.fromkeys(batch, tuple(range(20))), verified=0))
    assert [len(call.requests) for call in calls] == [1] * MAX_PREFILLS


def test_a_draft_counts_for_its_tail_after_that_has_gone():
    controller, _, _ = running_batch("parallel", 1)
    controller.handle(offers(), step(1, {1: (11, 12, 50)}))
    assert controller.learn() == [DraftStats("a", offered=3, accepted=2, rollbacks=1)]


def test_a_request_stays_as_it_was_made_while_its_answer_grows():
    controller, _, commands = running_batch("parallel", 1)
    controller.handle(step(1, {1: (11, 50)}))
    assert asks(commands) == [(1, (10, 11, 12, 13), 4)]


def test_drafts_are_sent_before_the_next_call_is_worked_out():
    controller, batch, _ = running_batch("parallel", 1)
    controller.handle(step(1, {1: (11, 12, 13, 14)}))
    commands = Controller.handle(controller, results(2, batch, 14, 15, 16, 17))
    assert sent([next(each for each in commands if isinstance(each, Send))])
    assert not controller.calls.pending
    assert asks(list(commands))
