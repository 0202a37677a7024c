"""From an answer's bytes and times to a profile's figures."""

import pytest

from spectre.gateway.shadow import tap as tap_module
from spectre.gateway.shadow.limits import MAX_BYTES
from spectre.gateway.shadow.measures import ReplayStats, TargetTimes
from spectre.gateway.shadow.tap import Tap, Timing
from spectre.gateway.speculation.profile import CallTime
from tests.shadow.servers import event


def delta(index=0, finish=None, **said):
    return event({"choices": [{"index": index, "delta": said, "finish_reason": finish}]})


def listen(pieces, whole=True):
    tap = Tap("", b"", lambda _: None)
    tap.on_head(b"text/event-stream; charset=utf-8")
    for piece in pieces:
        tap.on_content(piece, 1)
    tap.on_end(whole)
    return tap


def test_a_stream_may_be_split_anywhere_and_only_its_first_choice_counts():
    stream = b": ping\r\n\r\n" + delta(role="assistant") + delta(reasoning_content="Hm")
    stream += delta(content="é") + delta(1, content="other") + delta(content="!", finish="stop")
    for size in (1, 7, len(stream)):
        tap = listen((stream[at : at + size] for at in range(0, len(stream), size)), whole=False)
        assert (tap.skip, tap.read().reasoning, tap.read().text) == (None, "Hm", "é!")


@pytest.mark.parametrize(
    ("pieces", "whole", "reason"),
    [
        ([delta(content="a")], False, "failed"),
        ([delta(content="a", finish="abort")], True, "failed"),
        ([event({"error": {"message": "a"}})], True, "failed"),
        ([b"data: \xff\n"], True, "unreadable"),
        ([event({"output_ids": [-1]})], True, "unreadable"),
        ([b"a" * MAX_BYTES, b"a"], True, "too_large"),
    ],
)
def test_a_broken_stream_is_skipped(pieces, whole, reason):
    assert listen(pieces, whole).skip.reason == reason


@pytest.mark.parametrize("runs", [([5], [5, 5], [5, 5, 6]), ([5], [5], [6])])
def test_generate_streams_all_so_far_or_only_what_is_new(runs):
    counted = enumerate(runs, 1)
    events = [event({"output_ids": r, "meta_info": {"completion_tokens": n}}) for n, r in counted]
    assert listen(events).read().ids == [5, 5, 6]


@pytest.mark.parametrize("tokens_an_event", [1, 3])
def test_step_times_go_by_the_requests_in_flight_and_leave_out_stalls(monkeypatch, tokens_an_event):
    now = [0.0]
    monkeypatch.setattr(tap_module, "monotonic", lambda: now[0])
    tap = Tap("", b"", lambda _: None)
    tap.on_head(b"text/event-stream")
    steps = [(1, 0.5), *[(1, 0.02)] * 6, (4, 0.9), *[(4, 0.03)] * 6, (4, 2.0)]
    for in_flight, seconds in steps:
        now[0] += seconds * tokens_an_event
        tap.on_content(delta(content="a"), in_flight)
    pace = TargetTimes()
    pace.observe(Timing(seconds=60), 10, 20)  # not streamed, so it does not count
    pace.observe(tap.timing, 1000, len(steps) * tokens_an_event)
    assert pace.step_ms() == {1: 20, 4: 30}
    assert pace.prefill_rate() == pytest.approx(2000 / tokens_an_event)


def test_call_times_tell_overhead_from_tokens_despite_a_stall():
    stats = ReplayStats()
    for tokens in (2, 3, 5) * 3:
        stats.timed(1, tokens, 0.004 + 0.002 * tokens)
    stats.timed(1, 5, 3.0)
    stats.timed(8, 5, 3.0)  # too few
    assert stats.call_ms() == {1: CallTime(4, 2)}
