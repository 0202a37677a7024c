"""One tail shared by native users and targets, in virtual time."""

import random
from collections import Counter

import pytest

from spectre.gateway.speculation.lending.breaker import (
    FIRST_PAUSE,
    LAST_PAUSE,
    TRIAL_CALLS,
    Breaker,
)
from spectre.gateway.speculation.lending.direct_load import DirectLoadEstimator
from spectre.gateway.speculation.lending.scheduler import DraftScheduler, LendingLimits, QueuedCall
from spectre.gateway.speculation.lending.slowdown_budget import IDLE_SECONDS

TICK, TOKEN, PREFILL, ANSWER = 0.005, 0.025, 0.05, 30  # seconds, and tokens


class Tail:
    """While a draft call runs, a native request goes at `1 - harm` of its speed.

    Each target always wants another call. Several gateways each have their own scheduler.
    """

    shows_drafts = True  # in its load

    def __init__(self, terms, busy, *, harm=1.0, targets=1, gateways=1, bypass=False, seed=0):
        self.lenders = [(DraftScheduler(terms), DirectLoadEstimator()) for _ in range(gateways)]
        self.granted, self.first_tokens, self.streaks = Counter(), [], [0]
        self.worked = self.native_seconds = self.drafting_seconds = self.now = 0.0
        self._busy, self._harm, self._bypass, self._rand = busy, harm, bypass, random.Random(seed)
        self._wants = {
            (gateway, target): (self._rand.uniform(0.03, 0.12), 10 ** self._rand.uniform(-3, 1))
            for gateway in range(gateways)
            for target in range(targets)
        }
        self._tickets, self._ends = {}, {}
        self._native, self._arrives = None, 0.5

    def run(self, seconds):
        for tick in range(round(seconds / TICK)):
            self.now += TICK
            for scheduler, _ in self.lenders:
                scheduler.advance(self.now)
            self._serve_native()
            self._draft()
            for scheduler, bypass in self.lenders if tick % 20 == 0 else ():
                drafts = len(self._ends) * self.shows_drafts
                running = drafts + (self._native is not None)
                bypass.look(scheduler, self.now, 20 * TICK, running, 0, drafts)
        return self

    @property
    def kept(self):
        return self.worked / self.native_seconds

    def _serve_native(self):
        if self._native is None:
            if self._busy and self.now >= self._arrives:
                through = None if self._bypass else self._rand.choice(self.lenders)[0]
                handle = through and through.allowance.arrive()
                self._native = {"via": through, "handle": handle, "left": PREFILL, "tokens": 0}
                self._arrives = self.now
            return
        native, work = self._native, TICK * (1 - self._harm if self._ends else 1)
        self.worked, self.native_seconds = self.worked + work, self.native_seconds + TICK
        native["left"] -= work
        if native["left"] > 1e-9:
            return
        native["left"], native["tokens"] = native["left"] + TOKEN, native["tokens"] + 1
        self.streaks.append(0)
        if native["tokens"] == 1:
            self.first_tokens.append(self.now - self._arrives)
        if native["via"]:
            native["via"].native_event(native["handle"])
        if native["tokens"] == ANSWER:
            if native["via"]:
                native["via"].allowance.leave(native["handle"])
            pause = ANSWER * TOKEN * (1 - self._busy) / self._busy
            self._native, self._arrives = None, self.now + pause * self._rand.expovariate(1)

    def _draft(self):
        self.drafting_seconds += TICK * bool(self._ends)
        for borrower in self._rand.sample(list(self._wants), len(self._wants)):
            scheduler, ticket = self.lenders[borrower[0]][0], self._tickets.get(borrower)
            if ticket and self._ends.get(ticket, self.now + 1) <= self.now:
                scheduler.release(ticket)
                del self._ends[ticket], self._tickets[borrower]
            elif ticket is None:
                self._tickets[borrower] = QueuedCall(borrower, 1, 4, *self._wants[borrower])
                scheduler.submit(self._tickets[borrower])
        for scheduler, bypass in self.lenders:
            for ticket in scheduler.grant():
                self._ends[ticket] = self.now + ticket.seconds
                self.granted[ticket.borrower] += 1
                self.streaks[-1] += ticket.steps * (self._native is not None)
            bypass.ours(scheduler.in_flight, len(scheduler.allowance.natives))


def test_an_idle_tail_is_lent_whole():
    assert Tail(LendingLimits(), busy=0).run(10).drafting_seconds > 9


@pytest.mark.parametrize("budget", [0.05, 0.1, 0.3])
@pytest.mark.parametrize("busy", [0.25, 1.0])
def test_the_budget_holds_and_is_used(budget, busy):
    assert 1 - budget <= Tail(LendingLimits(budget), busy).run(60).kept < 1 - budget / 2


@pytest.mark.parametrize(
    "setting", [{"bypass": True}, {"gateways": 2}, {"gateways": 3, "bypass": True}]
)
@pytest.mark.parametrize("busy", [0.25, 1.0])
def test_it_holds_for_users_and_gateways_that_only_the_engine_sees(setting, busy):
    tail = Tail(LendingLimits(), busy, **setting).run(90)
    assert tail.kept >= 0.9
    assert tail.drafting_seconds > 2


@pytest.mark.parametrize(("gateways", "harm"), [(2, 1.0), (3, 0.3)])
def test_gateways_that_cannot_see_each_others_calls_spend_it_once(gateways, harm):
    tail = Tail(LendingLimits(), 1.0, harm=harm, gateways=gateways)
    tail.shows_drafts = False  # as on SGLang
    assert 0.9 <= tail.run(60).kept < 0.98


def test_without_a_budget_the_same_users_suffer():
    assert Tail(LendingLimits(1.0), busy=0.5).run(30).kept < 0.5


def test_drafts_that_prove_harmless_get_more_time():
    harmful, mild = (Tail(LendingLimits(), 1.0, harm=harm).run(90) for harm in (1.0, 0.15))
    assert mild.drafting_seconds > 3 * harmful.drafting_seconds
    assert mild.kept >= 0.9


def test_a_budget_of_nothing_lends_only_idle_time():
    tail = Tail(LendingLimits(0.0), busy=0.05).run(60)
    assert sum(tail.streaks) == 0 < tail.drafting_seconds


def test_a_first_token_waits_for_one_call_at_most():
    tail = Tail(LendingLimits(0.5), busy=0.5).run(60)
    assert PREFILL + 0.02 < max(tail.first_tokens) <= PREFILL + tail._wants[0, 0][0] + 2 * TICK


@pytest.mark.parametrize("seed", range(12))
def test_nobody_starves_whatever_the_order(seed):
    rand = random.Random(seed)
    terms = LendingLimits(rand.choice([0.1, 0.5, 1.0]), draft_steps=rand.choice([2, 10]))
    tail = Tail(terms, rand.choice([0.6, 1.0]), targets=4, seed=seed)
    tail.lenders[0][0].set_size(rand.choice([2, 4, None]), None)
    tail.run(60)
    assert len(tail.granted) == 4
    assert max(tail.streaks) <= terms.draft_steps
    assert len(tail.first_tokens) >= 3


def scheduler(slots=None, cache=None):
    made = DraftScheduler(LendingLimits())
    made.set_size(slots, cache)
    made.advance(100.0)
    return made


def queued(made, *worths, **fields):
    tickets = [QueuedCall(at, 1, 4, 0.05, worth, **fields) for at, worth in enumerate(worths)]
    for ticket in tickets:
        made.submit(ticket)
    return tickets


def test_the_most_valuable_calls_go_first_and_take_half_of_the_slots():
    made = scheduler(slots=4)
    low, high, middle = queued(made, 0.1, 0.9, 0.5)
    assert made.grant() == [high, middle]
    made.release(high)
    assert made.grant() == [low]


@pytest.mark.parametrize(("natives", "waiting"), [(4, False), (1, True)])
def test_a_saturated_tail_is_left_alone(natives, waiting):
    made = scheduler(slots=4)
    made.saw_bypassing(natives, waiting)
    tickets = queued(made, 1.0)
    for now in (101, 200):
        made.advance(now)
        assert (made.grant(), made.busy) == ([], True)
    made.saw_bypassing(0, False)
    assert made.grant() == tickets


def test_new_prompts_wait_rather_than_flush_the_users_cache():
    made = scheduler(cache=1000)
    (first,) = queued(made, 1.0, reads=True)
    made.grant()
    made.release(first, written=900)
    made.allowance.last_native = 100.0 - IDLE_SECONDS
    (reading,), (drafting,) = queued(made, 1.0, reads=True), queued(made, 0.1)
    assert made.grant() == [drafting]
    made.advance(made.wake_at)
    assert made.grant() == [reading]


def test_targets_share_the_seats_and_what_one_leaves_goes_to_the_others():
    made = scheduler(slots=24, cache=6000)
    for borrower, sequences in (("a", 2), ("b", 50), ("c", 50)):
        made.demand(borrower, sequences)
    assert [made.room(borrower) for borrower in "abc"] == [(4, 1000), (5, 1000), (5, 1000)]


def test_a_stale_load_figure_does_not_turn_our_own_calls_into_users():
    made, bypass = scheduler(), DirectLoadEstimator()
    bypass.ours(calls=2, natives=1)
    bypass.ours(calls=0, natives=0)
    bypass.look(made, 100.0, 0.1, running=3, waiting=0, drafts=None)
    assert made.allowance.bypassing == 0
    bypass.look(made, 100.1, 0.1, running=3, waiting=0, drafts=None)
    assert made.allowance.bypassing == 3


def test_a_flapping_tail_is_tried_ever_more_rarely_and_then_forgiven():
    breaker, pauses = Breaker(), []
    breaker.probed(0)
    assert breaker.state == "closed"
    for now in range(10):
        breaker.failed(now)
        pauses.append(breaker.pause)
        breaker.probed(now)
        for _ in range(TRIAL_CALLS):
            assert breaker.state == "trial"
            breaker.answered(now)
    assert pauses == sorted(pauses) and pauses[0] < 1 and pauses[-1] == LAST_PAUSE
    breaker.failed(100)
    assert breaker.pause == pauses[0]


def test_outages_far_apart_do_not_add_up_where_no_call_came_between():
    breaker, pauses = Breaker(), set()
    for hour in range(8):
        breaker.probed(3600 * hour)
        breaker.failed(3600 * hour + 3590)
        pauses.add(breaker.pause)
    assert pauses == {FIRST_PAUSE}
