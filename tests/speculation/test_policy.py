import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre.gateway.speculation.estimates import DraftTime, StepTime
from spectre.gateway.speculation.policy import CostModel, choose, profits, threshold

seconds = st.floats(0.001, 1)


@settings(derandomize=True, deadline=None)
@given(st.floats(1.01, 8), st.integers(2, 16), seconds, seconds)
def test_the_threshold_is_the_papers_and_the_two_rates_meet_there(tokens, width, target, draft):
    ordinary_round = target + (width - 1) * draft
    share = threshold(tokens, ordinary_round, target)
    assert share == pytest.approx((width - 1) * tokens * draft / ((tokens - 1) * ordinary_round))
    assert ((1 - share) * tokens + share) / target == pytest.approx(tokens / ordinary_round)


def test_a_tail_too_slow_to_hide_rules_parallel_mode_out():
    assert threshold(2.0, ordinary_round=1.0, parallel_round=1.1) < 0


def test_drafts_that_gain_nothing_are_not_waited_for():
    assert threshold(1.0, ordinary_round=1.1, parallel_round=1.0) == 1


def test_a_draft_is_verified_as_far_as_it_pays():
    def worth_verifying(probs, prices):
        return profits(np.cumprod(probs), np.array(prices)).argmax()

    prices = 0.4, 0.8, 1.2
    assert worth_verifying([0.9, 0.9, 0.3], prices) == 2
    assert worth_verifying([0.3, 0.9, 0.9], prices) == 0
    assert worth_verifying([0.3, 0.9, 0.9], (0, 0, 0.5)) == 2


@pytest.mark.parametrize(("unseated", "drafts"), [(0, True), (1 / 128, True), (0.5, False)])
def test_a_small_gain_is_given_up_only_for_many_sequences_with_no_tail(unseated, drafts):
    costs = CostModel(0.7, 128, 128, lambda n: 0.025 + 0.01 * n, lambda *_: 0.001, 0.0, True)
    assert bool(choose(costs, [1, 2], "auto", unseated).length) == drafts


def test_a_slow_width_that_ran_twice_is_believed_for_longer():
    time = StepTime()
    for rows, cost in [(1, 0.1), (32, 0.3), (32, 0.3)] + [(1, 0.1)] * 100:
        time.observe(rows, cost)
    assert time.predict(32) == pytest.approx(0.3)


def test_a_machine_that_slows_down_moves_widths_that_were_not_tried_since():
    time = StepTime()
    for rows, cost in [(1, 0.1), (4, 0.2)] * 10 + [(4, 0.4)] * 20:
        time.observe(rows, cost)
    assert (time.predict(1), time.predict(4)) == pytest.approx((0.2, 0.4), rel=0.02)


def test_a_width_that_is_slow_at_each_use_is_timed_again_ever_more_seldom():
    time, tried_at = StepTime(), []
    time.observe(7, 0.1)
    for step in range(1000):
        if time.predict(8) < 0.15:
            tried_at.append(step)
            time.observe(8, 0.2)
        else:
            time.observe(7, 0.1)
    assert tried_at == [0, 65, 322, 899]


def test_a_slow_width_is_timed_again_even_if_a_wider_batch_ran_when_it_was_due():
    time = StepTime()
    for rows, cost in [(7, 0.1), (8, 0.2), *[(7, 0.1)] * 60, *[(32, 0.4)] * 10, (7, 0.1)]:
        time.observe(rows, cost)
    assert time.predict(8) < 0.15


def test_one_stalled_call_barely_moves_the_draft_time():
    time = DraftTime()
    time.observe(1, 4, 0.04)
    time.observe(1, 4, 30.0)
    assert 0.04 < time.predict(1, 4) < 0.05


def test_a_calls_overhead_is_told_from_its_tokens():
    time = DraftTime()
    for tokens in [2, 5] * 20:
        time.observe(1, tokens, 0.1 + 0.01 * tokens)
    assert (time.predict(1, 1), time.predict(1, 7)) == pytest.approx((0.11, 0.17), rel=0.03)


def test_a_few_late_calls_do_not_pass_for_overhead():
    time = DraftTime()
    assert time.overhead(1) == 0
    for tokens in [2, 5] * 100:
        time.observe(1, tokens, 0.005 + 0.01 * tokens)
    for tokens, seconds in [(2, 0.05), (5, 0.055)] * 2:
        time.observe(1, tokens, seconds)
    assert time.overhead(1) == pytest.approx(0.5, abs=0.15)
