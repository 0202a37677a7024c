from dataclasses import replace

import pytest

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools.bench import counters
from spectre.gateway.tools.bench.figures import figures
from spectre.gateway.tools.bench.mixed import load_figures
from spectre.gateway.tools.bench.native_load import LoadWindow
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.report import report
from spectre.gateway.tools.bench.tables import render
from spectre.gateway.tools.bench.trials import Side, Trial, Workload
from spectre.gateway.tools.stream import Answer, AnswerError, Arrival, Recording
from tests.tools.chat_server import event


def trial(place, steps, per_step, step_seconds, first=2.0, repeat=0, group="g"):
    arrivals = [Arrival(first + n * step_seconds, 1 + n * per_step, "") for n in range(steps + 1)]
    answer = Answer(tuple(arrivals), 7, stepwise=True)
    return Trial(Prompt(place, group, []), repeat, answer, answer.seconds)


def record(*events):
    recording = Recording()
    for seconds, data in enumerate(events):
        recording.add(seconds, data)
    return recording.answer()


def test_rates_pool_tokens_and_time_instead_of_averaging_answers():
    result = figures([trial("a", 10, 1, 1.0, first=1), trial("b", 10, 3, 0.5, first=4)], None)

    assert result.decode_rate == pytest.approx(40 / 15)
    assert result.throughput == pytest.approx(42 / 20)
    assert result.first_token_seconds == 2.5
    assert result.tokens_per_step == 2
    assert result.inter_token_p50_seconds == pytest.approx(0.5 / 3)
    assert result.inter_token_p99_seconds == 1


def test_a_ratio_uses_only_prompts_that_both_sides_answered():
    baseline = [trial("a", 12, 1, 1), trial("b", 12, 1, 1), trial("slow", 12, 1, 100)]
    ours = [trial("a", 6, 2, 1, first=3), trial("b", 3, 4, 1, first=3), trial("fast", 1, 99, 1)]
    against = figures(ours, baseline).against_baseline

    assert against.pairs == 2
    assert against.decode_rate.value == pytest.approx(24 / 9)
    assert (against.decode_rate.min, against.decode_rate.max) == (2, 4)
    assert against.first_token_seconds.value == 1.5


def test_the_interval_is_seeded_and_narrows_with_prompts_but_not_with_repeats():
    def interval(prompts, repeats):
        places = [(n, repeat) for n in range(prompts) for repeat in range(repeats)]
        baseline = [trial(str(n), 8, 1, 1, repeat=repeat) for n, repeat in places]
        ours = [trial(str(n), 8, 1 + n % 4, 1, repeat=repeat) for n, repeat in places]
        return figures(ours, baseline).against_baseline.decode_rate.interval

    few, many = interval(8, 1), interval(64, 1)
    assert few[0] < many[0] < 2.5 < many[1] < few[1]
    assert many[1] - many[0] == pytest.approx(2 * 1.96 * (1.25 / 64) ** 0.5, rel=0.1)
    assert interval(8, 4) == few
    assert interval(1, 4) is None


def test_the_answers_of_one_wave_count_as_one_in_the_interval():
    def ratio(waves, streams):
        def side(speed):
            places = [(wave, stream) for wave in range(waves) for stream in range(streams)]
            return [replace(trial(f"{w}.{s}", 8, speed(w), 1), wave=str(w)) for w, s in places]

        return figures(side(lambda w: 1 + w % 4), side(lambda _: 1)).against_baseline.throughput

    assert ratio(8, 32).interval == pytest.approx(ratio(8, 1).interval)
    assert ratio(1, 32).interval is None


def test_the_share_that_a_native_user_keeps_has_an_interval_over_the_windows():
    def side(step_seconds):
        windows = [LoadWindow(0.5, 9, [trial("a", 8, 1, each).answer]) for each in step_seconds]
        return Side("", Endpoint("http://a"), windows=windows)

    (drifting,) = load_figures(side([1.25, 2.5, 5]), side([1, 2, 4]))
    assert drifting.native.decode_rate_kept_interval == pytest.approx((0.8, 0.8))
    (uneven,) = load_figures(side([1, 2] * 4), side([1] * 8))
    low, high = uneven.native.decode_rate_kept_interval
    assert 0.5 < low < uneven.native.decode_rate_kept < high < 1
    for ours, theirs in (([1.25, 2.5], [1, 2, 9]), ([1.25, 2.5, 9], [1, 2])):
        (short,) = load_figures(side(ours), side(theirs))
        assert short.native.decode_rate_kept == pytest.approx(0.8)


@pytest.mark.parametrize(("baseline_step", "warned"), [(1.0, False), (1.1, True)])
def test_a_speed_up_above_the_tokens_per_step_is_called_out(baseline_step, warned):
    ours = trial("a", 6, 2, 1)
    sides = [
        Side("plain", Endpoint("http://a"), trials=[trial("a", 12, 1, baseline_step)]),
        Side("ours", Endpoint("http://b"), trials=[ours]),
    ]
    text = render(report(Workload([ours.prompt], {}), sides, interrupted=False))
    assert ("ours: the speed-up exceeds the tokens per step (overall 2.20x" in text) == warned


def test_answers_of_one_token_and_groups_with_none_give_no_rate():
    only = trial("a", 0, 1, 1)
    sides = [Side(name, Endpoint("http://a"), trials=[only]) for name in "xy"]
    work = Workload([only.prompt, Prompt("b", "unreached", [])], {})
    result = report(work, sides, interrupted=True)

    assert result.sides[1].overall.decode_rate is None
    assert result.sides[1].overall.against_baseline.decode_rate is None
    assert "unreached" not in render(result)


def test_tokens_come_from_usage_not_from_chunks():
    answer = record(
        event("", 0),  # a role, sent before any token
        event("🙂", 2),  # its first half had no text
        event("a b c", 5),
        event("!", 5),
        event(finish="stop"),
        event(tokens=6),  # the end of the sequence has no text either
    )
    assert (answer.text, answer.tokens, answer.prompt_tokens) == ("🙂a b c!", 6, 7)
    assert (answer.first_token_seconds, answer.decode_tokens, answer.decode_seconds) == (1, 4, 4)
    assert answer.steps() == [(3, 1), (1, 3)]


def test_a_burst_of_events_is_one_step_where_the_engine_counts_its_steps():
    recording = Recording()
    for tokens, seconds in enumerate([1, 2, 2.01, 2.02, 3, 4, 4.01], 1):
        recording.add(seconds, event(str(tokens), tokens))
    recording.add(4.02, event(finish="length"))
    recording.add(4.02, b'{"sglext": {"spec_tokens_details": {"spec_verify_ct": 3}}}')
    arrivals = recording.answer().arrivals
    assert [(each.tokens, each.text) for each in arrivals] == [
        (1, "1"),
        (4, "234"),
        (5, "5"),
        (7, "67"),
    ]
    assert recording.answer().decode_seconds == pytest.approx(3.01)


def test_a_server_that_only_gives_a_total_has_a_rate_but_no_steps():
    answer = record(event(""), event("a"), event("b c"), event(finish="stop", tokens=9))
    result = figures([Trial(Prompt("a", "g", []), 0, answer, 3)], None)

    assert (answer.text, result.decode_rate, result.first_token_seconds) == ("ab c", 4, 1)
    assert result.tokens_per_step is result.inter_token_p50_seconds is None


def test_reasoning_and_tool_calls_are_part_of_the_answer():
    answer = record(
        b'{"choices": [{"delta": {"reasoning_content": "hm"}}]}',
        b'{"choices": [{"delta": {"tool_calls": [{"id": "1", "function": {"arguments": "{}"}}]}}]}',
        event(finish="tool_calls", tokens=2),
    )
    assert answer.text == "hm{}"


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([event("a", 1)], "ended before"),
        ([event("a"), event(finish="stop")], "counted no tokens"),
        ([event("a", 1), event(finish="abort")], "abort"),
        ([event("a", 1), b'{"error": {"message": "out of memory"}}'], "out of memory"),
        ([b"<html>"], "not a chat completion chunk"),
    ],
)
def test_a_broken_stream_is_a_failure(events, message):
    with pytest.raises(AnswerError, match=message):
        record(*events)


def test_counters_skip_a_restart_and_take_in_new_series():
    steps, calls = ("steps", ()), ("calls", ())
    sums = {}
    counters.add_growth(sums, {steps: 5}, {steps: 8, calls: 2})
    counters.add_growth(sums, {steps: 8, calls: 2}, {steps: 1, calls: 9})
    counters.add_growth(sums, None, {steps: 50})
    assert sums == {steps: 3, calls: 2}
