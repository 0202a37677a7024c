"""The main job, through the official client: a 360M target, a stock 135M tail and the gateway."""

import contextlib
import functools
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from benchmarks.harness.servers import free_port
from spectre.gateway.speculation.lending.breaker import TRIAL_CALLS
from tests.engine.cases import STORY
from tests.engine.servers import AS_A_TAIL, MEDIUM, PLUGIN, SMALL, Engine, Gateway, until
from tests.engine.wire import Wire

KEY = "the-engines-key"
TAIL_WINDOW = 112
QUESTIONS = [STORY, "Write a Python function that reverses a string.", "Why is the sky blue?"]


@pytest.fixture(scope="module")
def engines(new_log):
    tail_flags = *AS_A_TAIL, "--enable-metrics", "--context-length", TAIL_WINDOW
    with (
        Engine(MEDIUM, *PLUGIN, "--api-key", KEY, log=new_log("360m")) as target,
        Engine(SMALL, *tail_flags, log=new_log("tail")) as tail,
    ):
        yield target.wait(), tail.wait()


@pytest.fixture(scope="module")
def tail(engines):
    return engines[1]


@pytest.fixture(scope="module")
def patiently(engines):
    return engines[0].patience.for_all


@pytest.fixture
def patient(patiently):
    with patiently():
        yield


@pytest.fixture(scope="module")
def wire(engines):
    wire = Wire(engines[0].port)
    yield wire
    wire.close()


@pytest.fixture(scope="module")
def gateway(wire, tail, new_log):
    with Gateway(wire.url, tail.url, mode="ordinary", key=KEY, log=new_log("gateway")) as gateway:
        yield gateway.wait_for_drafts()


def ask(server, question, tokens=24, model="target", **extra):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
    return client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        max_tokens=tokens,
        **{"temperature": 0, "logprobs": True} | extra,
    )


def tokens_of(choice):
    return [entry.token for entry in choice.logprobs.content] if choice.logprobs else []


def answer(server, question, tokens=24, **extra):
    return tokens_of(ask(server, question, tokens, **extra).choices[0])


@pytest.fixture(scope="module")
def own(engines):
    """The target's own answer, with no gateway."""
    return functools.cache(functools.partial(answer, engines[0]))


@pytest.mark.parametrize("mode", ["ordinary", "parallel", "auto"])
def test_greedy_answers_are_the_targets_own(engines, patiently, own, new_log, mode):
    def drafted():
        return gateway.metric("spectre_draft_calls_total", outcome="ok")

    urls = (engine.url for engine in engines)
    with (
        Gateway(*urls, mode=mode, key=KEY, log=new_log(mode)) as gateway,
        ThreadPoolExecutor() as pool,
        contextlib.nullcontext() if mode == "auto" else patiently(),  # `auto` may stop drafting
    ):
        gateway.wait_for_drafts()
        with engines[0].patience.holding():
            first = pool.submit(answer, gateway, STORY, 40)
            until(drafted, "a first draft")
        assert first.result() == own(STORY, 40)
        together = list(pool.map(functools.partial(answer, gateway), QUESTIONS))
        assert together == list(map(own, QUESTIONS))
        gateway.settled()
        # How many drafts arrive in time in the other modes is a matter of speed.
        if mode == "ordinary":
            assert 30 < gateway.accepted() < gateway.metric("spectre_draft_tokens_offered_total")
            assert gateway.metric("spectre_rollbacks_total") > 0
        until(lambda: gateway.metric("spectre_sequences") == 0, "all sequences to close")
        assert psutil.Process(gateway.process.pid).memory_info().rss < 150e6


def test_a_sampled_answer_uses_drafts_and_the_header_turns_them_off(gateway, patient):
    sampled, before = {"temperature": 0.7, "seed": 1}, gateway.settled().accepted()
    plain = answer(gateway, STORY, **sampled, extra_headers={"x-spectre": "off"})
    assert gateway.accepted() == before
    assert answer(gateway, STORY, **sampled) == plain
    assert gateway.settled().accepted() > before


def test_each_sample_of_a_request_gets_drafts_and_stays_the_targets_own(gateway, patient):
    def samples(**extra):
        choices = ask(gateway, STORY, 16, n=3, temperature=0.7, seed=1, **extra).choices
        return list(map(tokens_of, choices))

    plain, before = samples(extra_headers={"x-spectre": "off"}), gateway.settled().accepted()
    assert samples() == plain and plain[0] != plain[1]
    assert gateway.settled().accepted() > before + 3


def test_the_status_says_why_a_sequence_has_no_drafts(engines, new_log):
    target = engines[0]
    with (
        Gateway(target.url, f"http://127.0.0.1:{free_port()}", key=KEY, log=new_log("alone")) as it,
        ThreadPoolExecutor() as pool,
    ):
        until(lambda: it.wait().speculation()["linked"], "the link")
        with target.patience.holding():
            asked = pool.submit(answer, it, STORY, 4)
            until(lambda: it.speculation()["without_drafts"] == {"no_drafter": 1}, "the reason")
        assert asked.result()
        until(lambda: not it.speculation()["without_drafts"], "the sequence to close")


def test_draft_calls_carry_the_priority_and_reuse_the_tails_cache(gateway, tail, patient):
    def counts():
        return [tail.metric(f"sglang:{kind}_tokens_total") for kind in ("prompt", "cached")]

    before = counts()
    answer(gateway, QUESTIONS[2])
    prompt, cached = (now - then for now, then in zip(counts(), before, strict=True))
    assert cached > 0.75 * prompt > 0
    assert tail.metric("sglang:prompt_tokens_total", priority=str(1 << 30)) > 0


def test_the_tails_own_users_are_served_too(gateway, tail):
    assert answer(gateway, STORY, 8, model="drafter") == answer(tail, STORY, 8)


def test_they_cannot_find_a_targets_prompt_in_the_tails_cache(gateway, tail, patient):
    ids = list(range(2000, 2020))
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 4, "temperature": 0}}
    gateway.post("/generate", body, {"Authorization": f"Bearer {KEY}"})
    assert tail.post("/generate", body)["meta_info"]["cached_tokens"] == 0


def test_a_prompt_and_an_answer_that_overflow_the_tails_window_get_drafts(gateway, own, patient):
    question = "The harbour keeps a ledger of ships and tides. " * 9 + "Count from 1 to 40."
    before = gateway.settled().accepted()
    reply = ask(gateway, question, 40)
    assert reply.usage.prompt_tokens > TAIL_WINDOW
    assert tokens_of(reply.choices[0]) == own(question, 40)
    assert gateway.settled().accepted() > before + 10
    assert gateway.metric("spectre_draft_calls_total", outcome="rejected") == 0


@pytest.fixture
def interrupted(gateway, patiently, own):
    """A streamed answer's tokens, in two parts: until a draft has been accepted, and the rest.

    The target waits for the rest's drafts no longer than a real one does.
    """
    before, tokens = gateway.settled().accepted(), []
    with patiently():
        stream = ask(gateway, STORY, 40, stream=True)
        for chunk in stream:
            tokens += tokens_of(chunk.choices[0])
            if gateway.accepted() > before:
                break
    assert len(tokens) < 30
    return tokens, (token for chunk in stream for token in tokens_of(chunk.choices[0]))


@pytest.fixture
def drafting_resumes(gateway, patiently, own):
    def check():
        gateway.wait_for_drafts()
        # A tail that has failed is on trial at first, and the gateway asks for no wait.
        for _ in range(TRIAL_CALLS + 1):
            before = gateway.settled().accepted()
            with patiently():
                assert answer(gateway, STORY, 12) == own(STORY, 12)
        assert gateway.settled().accepted() > before

    return check


def test_a_dropped_link(gateway, wire, own, interrupted, drafting_resumes):
    start, rest = interrupted
    with wire.links_cut():
        assert [*start, *rest] == own(STORY, 40)
        until(lambda: not gateway.speculation()["linked"], "the status to say so")
    drafting_resumes()


def test_a_frozen_tail(tail, own, interrupted, drafting_resumes):
    start, rest = interrupted
    tail.signal(signal.SIGSTOP)
    try:
        assert [*start, *rest] == own(STORY, 40)
    finally:
        tail.signal(signal.SIGCONT)
    drafting_resumes()


def test_a_killed_tail(gateway, tail, own, interrupted, drafting_resumes):
    start, rest = interrupted
    tail.kill()
    try:
        assert [*start, *rest] == own(STORY, 40)
        until(lambda: "drafter" in (gateway.speculation()["problem"] or ""), "the status to say so")
    finally:
        tail.start().wait()
    drafting_resumes()


def proxied_plainly(gateway, expected, advice):
    until(lambda: advice in (gateway.wait().speculation()["problem"] or ""), "the problem")
    for _ in range(2):
        assert answer(gateway, STORY, 8) == expected
    assert gateway.accepted() == 0
    assert gateway.output().count(advice) == 1


def test_a_target_without_the_plugin(tail, new_log):
    with Gateway(tail.url, tail.url, log=new_log("stock")) as gateway:
        proxied_plainly(gateway, answer(tail, STORY, 8), "SPECTRE_TARGET=1")


def test_a_gateway_without_the_engines_key(engines, own, new_log):
    with Gateway(*(engine.url for engine in engines), log=new_log("keyless")) as gateway:
        proxied_plainly(gateway, own(STORY, 8), "give this model the engine's API key")
