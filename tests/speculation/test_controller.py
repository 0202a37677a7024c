"""Transcripts of single rounds."""

from spectre.engine_patches.protocol import Closed, Commit, Opened, Sampling, Verdict
from spectre.gateway.speculation.controller import Controller
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.messages import (
    Call,
    CallFailed,
    Cancel,
    Drafted,
    DraftStats,
    Send,
    Settings,
    TailCapacity,
    TailsChanged,
)
from spectre.gateway.speculation.planner import Planner


def start(mode, tails=("a",)):
    controller = Controller(Planner(Settings(mode)), vocab_size=100)
    controller.handle(offers(*tails))
    return controller


def offers(*tails):
    return TailsChanged(
        tuple(TailCapacity(tail) if isinstance(tail, str) else tail for tail in tails)
    )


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
    return [ask for c in commands if isinstance(c, Call) for ask in c.requests]


def test_ordinary_mode_drafts_after_each_verdict_while_the_target_waits():
    controller = start("ordinary")
    assert asks(controller.handle(opened())) == [DraftRequest(1, (), 4)]
    assert sent(controller.handle(drafted(1, 10, 11, 12, 13))) == [(0, (10, 11, 12, 13), True)]
    assert controller.handle(verdict(0, 10)) == []
    commands = controller.handle(verdict(1, 11, 50, verified=3))
    assert asks(commands) == [DraftRequest(1, (10, 11, 50), 3, 3)]
    assert DraftStats("a", offered=3, accepted=1, rollbacks=1) in commands


def test_parallel_mode_goes_on_from_the_draft_being_verified_and_never_waits():
    controller = start("parallel")
    controller.handle(opened())
    assert sent(controller.handle(drafted(1, 10, 11, 12, 13))) == [(0, (10, 11, 12, 13), False)]
    assert asks(controller.handle(verdict(0, 10))) == [DraftRequest(1, (10, 11, 12, 13), 4, 1)]
    controller.handle(verdict(1, 50, verified=3))
    commands = controller.handle(drafted(2, 14, 15, 16, 17))
    assert (sent(commands), asks(commands)) == ([], [DraftRequest(1, (10, 50), 4, 2)])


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
    assert asks(start("auto").handle(opened(max_tokens=3))) == [DraftRequest(1, (), 2)]


def test_the_target_stops_waiting_when_the_tail_is_gone_and_drafts_return_with_it():
    controller = start("ordinary")
    controller.handle(opened())
    controller.handle(drafted(1, 10, 11, 12, 13))
    controller.handle(verdict(0, 50))
    assert sent(controller.handle(offers(), CallFailed(2))) == [(1, (), False)]
    assert asks(controller.handle(verdict(1, 51), offers("a"))) == [DraftRequest(1, (50, 51), 4, 2)]


def test_prompts_that_arrive_one_by_one_share_a_call_once_a_few_are_being_read():
    controller = start("auto")
    first = [
        ask.sequence for number in range(1, 9) for ask in asks(controller.handle(opened(number)))
    ]
    assert first == [1, 2, 3, 4]
    (call,) = [c for c in controller.handle(drafted(1, 10)) if isinstance(c, Call) and not c.warm]
    assert [ask.sequence for ask in call.requests] == [5, 6, 7, 8]
