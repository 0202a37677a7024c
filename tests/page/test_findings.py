"""From steps to counts, from counts to figures, and from figures to words."""

from collections import defaultdict

import pytest

from spectre.engine_patches.protocol import Commit, Step, Verdict
from spectre.gateway.config.schema import Model
from spectre.gateway.page import figures
from spectre.gateway.page.explain import explain
from spectre.gateway.page.history import SLOTS, History, total
from spectre.gateway.runtime.link_metrics import LinkMeter, no_counts
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.server import peers
from spectre.gateway.speculation.estimates import StepTime


def estimate(*steps):
    """Each is (rows, seconds, waited, tokens), at a batch of two."""
    time = StepTime()
    meter = LinkMeter("m", DraftMetrics(None), time.predict, lambda: "ordinary")
    for rows, seconds, waited, tokens in steps:
        step = Step(seconds=seconds, batch=2, width=rows // 2, rows=rows, waited=waited)
        commit = Commit(sequence=1, position=0, tokens=(7,) * (tokens // 2))
        meter.saw(Verdict(commits=(commit, commit), step=step))
        time.observe(rows, seconds)
        meter.count_steps()
    return figures.estimated(meter.take_counts()[0])


def test_the_estimate_counts_waits_and_wider_steps():
    assert estimate((2, 0.02, 0, 2), (8, 0.03, 0.03, 6)) == 1.0
    assert estimate((2, 0.02, 0, 2), (8, 0.03, 0, 8)) == 2.0


def test_no_estimate_rests_on_a_step_size_that_was_never_run():
    assert estimate(*[(8, 0.03, 0, 6)] * 20) is None
    assert estimate(*[(8, 0.03, 0, 6)] * 20, (2, 0.02, 0, 2)) is None


def arms(plain, drafts, streams=3):
    seconds = {"plain_token_seconds": plain * streams, "drafts_token_seconds": drafts * 9}
    return seconds | {"plain_streams": streams, "drafts_streams": 9}


def test_a_measured_speed_up_needs_a_few_streams_in_each_arm():
    assert figures.measured(total([arms(0.03, 0.02)])) == 1.5
    assert figures.measured(total([arms(0.03, 0.02, streams=2)])) is None


def test_history_is_bounded_and_forgets_models_that_are_gone():
    history = History()
    history.add("gone", 0, {"steps": 1})
    for slot in range(3 * SLOTS):
        history.add("kept", slot, {"steps": slot})
        history.forget(slot)
    assert {key: len(series) for key, series in history.series.items()} == {"kept": SLOTS}
    assert history.slots("kept", 3 * SLOTS)[-2:] == [{"steps": 3 * SLOTS - 1}, {}]


def test_a_tail_loses_time_to_every_worker():
    history = History()
    for native, delay in ((8.0, 0.3), (10.0, 0.4), (2.0, 0.1)):
        history.merge("tail", {5: {"native": native, "delay": delay}})
    assert figures.slowdown(total(history.slots("tail", 5))) == 0.08


def replica(url="http://big", healthy=True, problem=None, sequences=0, without=None, **tail):
    drafter = {"name": "small", "url": "http://small", "problem": None, "load": "idle"}
    drafters = [drafter | {"lend": "on", "max_slowdown": 0.1} | tail]
    speculation = {"linked": True, "drafting": not problem, "problem": problem}
    speculation |= {"sequences": sequences, "drafters": drafters, "without_drafts": without or {}}
    own = {"url": url, "healthy": healthy, "problem": None if healthy else "refused"}
    return own | {"in_flight": 0, "speculation": speculation}


def steps(speed, **more):
    counts = {"steps": 100, "tokens": 150, "batch": 6400, "priced_steps": 100}
    return counts | {"plain_seconds": speed, "spent_seconds": 1} | more


ONE = [replica()]
LOCAL = {"local_offered": 300, "local_accepted": 48}
OUTDONE = [replica(sequences=3, without={"local_is_better": 2})]


@pytest.mark.parametrize(
    ("settings", "replicas", "minute", "state", "words"),
    [
        ({}, ONE, steps(1.4), "good", "1.40\u00d7 estimated"),
        ({"speculate": 0.05}, ONE, steps(1.4), "good", "Only 5% of requests"),
        ({}, [replica(load="busy")], steps(1.4), "good", "has requests of its own"),
        ({}, ONE, steps(1.0) | arms(0.03, 0.02), "warning", "1.50\u00d7 measured, 1.00\u00d7 est"),
        ({}, ONE, steps(1.4, priced_steps=0), "quiet", "unknown gain"),
        ({}, ONE, steps(1.4) | LOCAL, "good", "estimated, over the target's own drafter"),
        ({}, ONE, steps(1, priced_steps=0, accepted=30) | LOCAL, "quiet", "unknown gain"),
        (
            {},
            ONE,
            steps(1, priced_steps=0, accepted=2) | LOCAL,
            "warning",
            "add at most 0.02 tokens a step",
        ),
        ({}, OUTDONE, steps(1.0) | LOCAL, "quiet", "Not sped up: its own drafter does as well"),
        ({}, OUTDONE, steps(0.8) | LOCAL, "warning", "Slowed down"),
        ({}, ONE, {}, "quiet", "no traffic"),
        ({}, ONE, {"plain_answers": 2}, "quiet", "x-spectre: off"),
        ({}, ONE, {"drafts_answers": 2}, "quiet", "reported no step"),
        ({}, [replica(sequences=1)], {}, "quiet", "not begun to decode"),
        ({"speculate": 0}, ONE, {}, "quiet", "speculate to 0"),
        ({}, ONE, steps(1.0, off=90), "warning", "off for 90% of steps: at a batch of 64"),
        ({}, ONE, steps(1.0, offered=100, accepted=20), "warning", "kept only 20%"),
        ({}, ONE, steps(1.0, offered=5, accepted=4, late=90), "warning", "after their step"),
        ({"mode": "ordinary"}, ONE, steps(0.7), "warning", "Slowed down: drafting does not pay"),
        ({"mode": "ordinary"}, ONE, steps(1.0), "warning", "Try mode: auto"),
        ({}, [replica(load="busy")], steps(1.0), "warning", "its tail is busy with its own users"),
        ({}, [replica(load="busy", max_slowdown=1)], steps(1.0), "warning", "does not pay"),
        ({}, [replica(load="saturated")], steps(1.0), "warning", "left alone"),
        ({}, [replica(lend="drain")], steps(1.0), "warning", "draining"),
        ({}, [replica(sequences=3, without={"no_seat": 2})], steps(1.0), "warning", "most seq"),
        ({}, [replica(sequences=3, without={"no_seat": 1})], steps(1.0), "warning", "not pay"),
        ({}, [replica(sequences=3, without={"late": 3})], steps(1.0), "warning", "not pay"),
        ({}, [replica(problem="no plugin")], {}, "fault", "http://big: no plugin"),
        ({}, [replica(problem="x"), replica("b", problem="x")], {}, "fault", "big and 1 more: x"),
        ({}, [*ONE, replica("b", healthy=False)], steps(2), "warning", "Only 1 of 2 replicas"),
        ({}, [replica(healthy=False)], {}, "fault", "not healthy (refused)"),
        ({}, [], {}, "fault", "has an address"),
    ],
)
def test_the_reason_is_given_in_words(settings, replicas, minute, state, words):
    config = Model(urls=(), drafters=("small",), **settings)
    found = explain(config, {"replicas": replicas}, total([minute]), defaultdict(no_counts))
    assert found.state == state
    assert words in " ".join([found.headline, *found.reasons])


def test_a_tail_between_two_of_its_own_requests_still_counts_as_busy():
    config, tails = Model(urls=(), drafters=("small",)), {"http://small": total([{"native": 40}])}
    assert "own users" in explain(config, {"replicas": ONE}, total([steps(1.0)]), tails).headline


def test_shadow_figures_of_workers_are_weighed_by_their_tokens():
    def worker(tokens, acceptance, speed_up, problem=None):
        candidate = {"name": "small", "url": "u", "problem": problem, "answers": 1, "streams": 1}
        candidate |= {"tokens": tokens, "acceptance": acceptance, "profile": {"of": tokens}}
        candidate |= {"groups": [tokens], "local_acceptance_length": None, "local_basis": None}
        model = {"replicas": [], "shadow": [candidate | {"predicted_speed_up": speed_up}]}
        model["shadow_skipped"] = {"media": 2}
        counts = {"workers": 1, "in_flight": 0, "buffered_bytes": 0}
        return counts | {"config": {"error": None}, "models": {"big": model}}

    merged = worker(0, None, None)
    peers.add(merged, worker(100, 0.4, None))
    peers.add(merged, worker(300, 0.8, 1.5, "slow"))
    [small] = merged["models"]["big"]["shadow"]
    assert (small["answers"], small["tokens"], small["problem"]) == (3, 400, "slow")
    assert (small["acceptance"], small["predicted_speed_up"]) == (0.7, 1.5)
    assert small["profile"] == {"of": 300} and small["groups"] == [300]
    assert merged["models"]["big"]["shadow_skipped"] == {"media": 6}
