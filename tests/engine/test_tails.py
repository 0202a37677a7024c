"""Each kind of engine as a drafter."""

import asyncio
import os
import secrets
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest

from benchmarks.harness.servers import free_port
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines import openai
from spectre.gateway.engines.base import DraftRejected, Load
from spectre.gateway.engines.http import Api
from spectre.gateway.engines.probe import probe
from spectre.gateway.engines.sglang import SglangEngine
from spectre.gateway.speculation.drafts import DraftRequest
from spectre.gateway.tools.demo.gguf import convert
from tests.engine.servers import SMALL, Server, Vllm, gpus, need, snapshot

FINGERPRINT, VOCABULARY, END_OF_TURN = "c2cb4bfe305eedf9", 49152, 2
COUNTING = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20,"
FOR_DRAFTS = ("--parallel", 4, "--no-cache-idle-slots", "--slot-prompt-similarity", 0)


class Other(Server):
    ready_path = "/health"

    def __init__(self, *command, log, env=None):
        port = free_port()
        super().__init__([*command, "--host", "127.0.0.1", "--port", port], port, log, env)


def llama_server(*flags, log):
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    program = os.environ.get("SPECTRE_TEST_LLAMA") or shutil.which("llama-server", path=folders)
    need(program, "llama-server")
    model = convert(Path(snapshot(SMALL)))
    common = "--model", model, "--threads", 1, "--ctx-size", 8192, "--metrics"
    return Other(program, *common, *flags, log=log)


@pytest.fixture(scope="module")
def llama(new_log):
    with llama_server(*FOR_DRAFTS, log=new_log("llama")) as server:
        yield server.wait()


@pytest.fixture(scope="module")
def vllm(new_log):
    flags = "--scheduling-policy", "priority", "--enable-prompt-tokens-details"
    env = {} if gpus() else {"VLLM_USE_V2_MODEL_RUNNER": "0"}  # the other is too slow on a CPU
    with Vllm(SMALL, *flags, "--max-num-seqs", 16, log=new_log("vllm"), env=env) as server:
        # On a CPU this compiles a kernel, for longer than a draft call may take.
        server.wait().post("/v1/completions", {"prompt": "a", "max_tokens": 1, "logprobs": 0})
        yield server


@pytest.fixture(params=["stock", "llama", "vllm"])
def tail(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def session():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture
async def engine(tail, session):
    return await probe(session, Endpoint(tail.url))


async def guess(drafter, stream, count, continuation=()):
    return (await drafter.draft([DraftRequest.of(stream, continuation, count)]))[0]


async def load_until(engine, condition, pause=0.05):
    async with asyncio.timeout(60):
        while not condition(load := await engine.load()):
            await asyncio.sleep(pause)
    return load


async def test_it_is_recognised_and_reads_text_as_the_others_do(engine, request):
    kinds = {"stock": "sglang", "llama": "llama.cpp", "vllm": "vllm"}
    facts = engine.facts
    assert facts.kind == kinds[request.node.callspec.params["tail"]]
    assert (facts.fingerprint, facts.vocab_size) == (FINGERPRINT, VOCABULARY)
    assert 2000 < facts.window <= 2048 and facts.prefix_cache and await engine.unchanged()
    ids = await engine.tokenize("déjà  vu<|im_end|>")
    rocket = await engine.tokenize("🚀")
    texts = await engine.detokenize([ids, [], rocket[-1:], rocket])
    assert ids[-1] == END_OF_TURN and texts == ["déjà  vu<|im_end|>", "", "\ufffd", "🚀"]


async def test_it_guesses_the_end_of_a_turn_by_id_and_by_text(engine):
    prompt = await engine.render([{"role": "user", "content": "Say hi."}])
    assert prompt.endswith("Say hi.<|im_end|>\n<|im_start|>assistant\n")
    prompt += "Hello! How can I help you"
    drafter = engine.drafter()
    drafter.open(1, [*await engine.tokenize(prompt), VOCABULARY + 5], None)
    by_id, by_text = await guess(drafter, 1, 3), await engine.complete(prompt, 3, None)
    assert [by_text.text] == await engine.detokenize([by_id.tokens]) == [" today?<|im_end|>"]
    assert [p for _, p in by_text.pieces] == pytest.approx(by_id.confidences, abs=0.02)
    assert len(by_id.confidences) == 3 and all(0.5 < p < 1 for p in by_id.confidences)
    if engine.facts.kind != "vllm":
        rows = zip(by_id.tokens, by_id.confidences, by_id.runners_up, strict=True)
        assert all(other != token and 0 < q <= 1.01 - p for token, p, (other, q) in rows)
    assert (by_id.usage.prompt, by_id.usage.generated) == (by_text.usage.prompt, 3)


async def test_ids_inside_a_character_are_kept_and_fail_no_call(engine):
    rocket, drafter = tuple(await engine.tokenize("🚀")), engine.drafter()
    drafter.open(1, rocket * 6, None)
    assert len(rocket) == 3 and (await guess(drafter, 1, 5)).tokens == (rocket * 2)[:5]
    # Older builds of llama.cpp give up on a guess that starts inside one.
    assert (await guess(drafter, 1, 2, rocket[:1])).tokens in (rocket[1:], ())


async def test_a_stream_reuses_its_cache_and_another_tenant_does_not(engine):
    ids, drafter = await engine.tokenize(COUNTING * 2), engine.drafter()
    drafter.open(1, ids, secrets.token_hex())
    first = await guess(drafter, 1, 2)
    second = await guess(drafter, 1, 2, first.tokens)
    assert first.usage.cached == 0 and second.usage.cached >= len(ids) // 128 * 128 > 0
    drafter.open(1, ids, secrets.token_hex())
    assert (await guess(drafter, 1, 1)).usage.cached == 0


async def test_cancelling_stops_the_work(engine, tail):
    """Left to run, the call would make 1,900 tokens."""
    drafter = engine.drafter()
    drafter.open(1, await engine.tokenize(COUNTING[:20]), None)
    await load_until(engine, lambda load: not load.running)
    counter = {
        "sglang": "sglang:generation_tokens_total",
        "llama.cpp": "llamacpp:n_decode_total",
        "vllm": "vllm:generation_tokens_total",
    }[engine.facts.kind]
    before, aborts = tail.metric(counter), tail.metric("sglang:num_aborted_requests_total")
    call = asyncio.create_task(guess(drafter, 1, 1900))
    assert (await load_until(engine, lambda load: load.running)).drafts in (None, 1)
    call.cancel()
    # Older builds of llama.cpp look for a closed connection only after a second without replies.
    pause = 1.2 if engine.facts.kind == "llama.cpp" else 0.05
    await load_until(engine, lambda load: not load.running, pause)
    assert tail.metric(counter) - before < 1000
    if engine.facts.kind == "sglang":
        assert tail.metric("sglang:num_aborted_requests_total") == aborts + 1


async def test_a_context_past_the_window_is_refused_and_harms_nothing(engine):
    drafter = engine.drafter()
    drafter.open(1, [100] * 3000, None)
    with pytest.raises(DraftRejected):
        await guess(drafter, 1, 2)
    drafter.open(1, [100], None)
    assert (await guess(drafter, 1, 1)).tokens


async def test_it_drafts_as_a_plain_openai_server_too(tail, session):
    engine = await openai.probe(Api(session, Endpoint(tail.url)), "small")
    completion = await engine.complete("1, 2, 3, 4,", 3, None)
    assert (completion.text, completion.usage.generated) == (" 5,", 3)
    assert engine.facts.fingerprint is None and await engine.unchanged()


@pytest.mark.parametrize("name", ["stock", "vllm"])
def test_its_own_users_cannot_hit_a_drafts_cache(name, request):
    async def draft():
        async with aiohttp.ClientSession() as session:
            engine = await probe(session, Endpoint(server.url))
            await engine.complete(text, 1, "tenant")
            return (await engine.complete(text, 1, "tenant")).usage.cached

    server, text = request.getfixturevalue(name), secrets.token_hex(4) + COUNTING * 2
    assert asyncio.run(draft()) >= 128
    body = {"prompt": text, "max_tokens": 1, "cache_salt": "tenant"}
    usage = server.post("/v1/completions", body)["usage"]
    assert not (usage["prompt_tokens_details"] or {}).get("cached_tokens")


async def test_sglangs_metrics_label_draft_calls_or_leave_them_out(stock, session):
    name, label = "sglang:generation_tokens_total", str(1 << 30)
    engine = await probe(session, Endpoint(stock.url))
    without_priorities = replace(engine.facts, settings={})
    unlabelled = SglangEngine(Api(session, Endpoint(stock.url)), without_priorities)
    for each, counted in ((engine, 4), (unlabelled, 0)):
        before = stock.metric(name), stock.metric(name, priority=label)
        assert (await each.complete(COUNTING[:20], 4, None)).usage.generated == 4
        after = stock.metric(name), stock.metric(name, priority=label)
        assert after == (before[0] + counted, before[1] + counted)


async def test_sglangs_load_shows_a_user_during_short_draft_calls(stock, session):
    engine = await probe(session, Endpoint(stock.url))
    drafter = engine.drafter()
    drafter.open(1, [100, 101], None)
    own = {"prompt": "1, 2,", "max_tokens": 1900, "ignore_eos": True, "stream": True}
    async with session.post(f"{stock.url}/v1/completions", json=own):
        await load_until(engine, lambda load: load.running)
        for _ in range(2):
            await guess(drafter, 1, 4)
            assert await engine.load() == Load(1, drafts=0)
    await load_until(engine, lambda load: not load.running)


async def test_drafts_leave_llamas_users_their_slots_and_make_way(llama, session):
    engine = await probe(session, Endpoint(llama.url))
    drafter, ids = engine.drafter(), await engine.tokenize(COUNTING[:20])
    own = {"prompt": "A user's own words", "n_predict": 1, "id_slot": 0}
    llama.post("/completion", own)
    for stream in range(4):
        drafter.open(stream, ids, None)
    guesses = await drafter.draft([DraftRequest.of(stream, [], 2) for stream in range(4)])
    assert [len(each.tokens) for each in guesses] == [2, 2, 0, 0]
    assert llama.post("/completion", own)["timings"]["cache_n"] > 0

    body = own | {"n_predict": 1900, "ignore_eos": True, "id_slot": 3, "stream": True}
    async with session.post(f"{llama.url}/completion", json=body):
        assert await load_until(engine, lambda load: load.running) == Load(1, drafts=0)
        assert (await guess(drafter, 0, 2)).tokens == guesses[0].tokens
        assert await engine.load() == Load(1, drafts=0)  # so the draft did not wait for it


async def test_llama_with_careless_flags_drafts_well_and_has_a_hazard(llama, new_log, session):
    """By default its slots share a cache. Id 28 is a comma."""
    sampling = "--repeat-penalty", 3, "--logit-bias", "28-100", "--reverse-prompt", "6"
    with llama_server(*sampling, log=new_log("llama")) as server:
        engine = await probe(session, Endpoint(server.wait().url))
        drafter = engine.drafter()
        for stream, text in enumerate(["one two three four five six", "red green blue grey pink"]):
            drafter.open(stream, await engine.tokenize(text), None)
        guesses = [await guess(drafter, turn % 2, 1, [28] * (turn // 2)) for turn in range(10)]
        drafter.close(0)
        assert (await engine.complete("1, 2, 3, 4,", 8, None)).text == " 5, 6, 7"
    assert all(each.usage.cached >= 5 for each in guesses[-2:])
    assert "--parallel" in engine.facts.hazards[0]
    advised = await probe(session, Endpoint(llama.url))
    await advised.load()
    assert not advised.facts.hazards
