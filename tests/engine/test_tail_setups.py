"""Tiny SGLang tails that are set up in ways which matter to drafts, and to their own users."""

import asyncio
import json
import random
from dataclasses import replace

import aiohttp
import pytest
import torch
import transformers

from benchmarks.harness.servers import until_async
from spectre.engine_patches import draft_protocol as wire
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines import sglang
from spectre.gateway.engines.http import Api
from spectre.gateway.engines.probe import probe
from spectre.gateway.speculation.drafts import DraftRequest
from spectre.gateway.tools.demo.sglang import TAIL_FLAGS
from tests.engine.miniature import families, models
from tests.engine.servers import Engine, gpus, two_cores

EMBEDDING, IMAGE = 257, 259  # the tokenizer has 261 ids
PREFERRED = {
    "presence_penalty": -2,
    "frequency_penalty": -2,
    "repetition_penalty": 0.2,
    "min_new_tokens": 8,
    "logit_bias": {"65": 4},
    "stop_regex": ".",
}
ENDS = 40, 64, 128, 150, 200  # of the slices in which a prompt is read
ONE_SLOT = ("--max-running-requests", 1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**models.SIZES | {"vocab_size": EMBEDDING})
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    models.byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def servers(model, new_log):
    preferred = "--preferred-sampling-params", json.dumps(PREFERRED)
    careless = "--enable-priority-scheduling", "--max-queued-requests", 1
    with (
        Engine(model, *ONE_SLOT, *TAIL_FLAGS, *preferred, log=new_log("advised")) as advised,
        Engine(model, *ONE_SLOT, *careless, log=new_log("careless")) as careless,
    ):
        yield {"advised": advised.wait(), "careless": careless.wait()}


@pytest.fixture
async def session():
    async with aiohttp.ClientSession() as session:
        yield session


async def guess(engine, prompt, continuation=(), count=8, settled=0):
    drafter = engine.drafter()
    drafter.open(1, prompt, None)
    (found,) = await drafter.draft([DraftRequest.of(1, continuation, count, settled)])
    drafter.close(1)
    return found


async def until(engine, condition):
    async def holds():
        return condition(await engine.load())

    await until_async(holds, interval=0.01)


@pytest.mark.parametrize(("name", "harmed"), [("advised", False), ("careless", True)])
@pytest.mark.parametrize("users", [1, 2])
async def test_a_draft_harms_a_user_only_on_a_tail_with_hazards(
    servers, session, name, harmed, users
):
    """One user holds the only slot, and a second one waits for it, when the draft comes."""
    url = servers[name].url

    async def ask(rid, tokens):
        sampling = dict.fromkeys(PREFERRED) | {"max_new_tokens": tokens, "ignore_eos": True}
        body = {"rid": rid, "input_ids": [1, 2], "sampling_params": sampling}
        async with session.post(f"{url}/generate", json=body) as response:
            return response.status, await response.json()

    engine = await probe(session, Endpoint(url))
    assert len(engine.facts.hazards) == 2 * harmed
    await until(engine, lambda load: not load.running and not load.waiting)
    asked = [asyncio.create_task(ask("running", 2000))]
    await until(engine, lambda load: load.running)
    if users == 2:
        asked.append(asyncio.create_task(ask("waiting", 2)))
        await until(engine, lambda load: load.waiting)
    draft = asyncio.create_task(guess(engine, [3, 4], count=1))
    await until(engine, lambda load: draft.done() or load.waiting == users)
    if harmed:
        await draft
        await until(engine, lambda load: load.running)
    await session.post(f"{url}/abort_request", json={"rid": "running"})
    (_, running), *waiting = await asyncio.gather(*asked)
    assert (await draft).tokens
    assert running["meta_info"]["num_retractions"] == harmed
    assert [status for status, _ in waiting] == [503 if harmed else 200] * (users - 1)


async def test_no_id_past_the_embedding_reaches_the_model(servers, session):
    engine = await probe(session, Endpoint(servers["advised"].url))
    assert engine.facts.vocab_size == EMBEDDING
    assert await engine.tokenize("<|image_pad|>") == [IMAGE]
    with_images = await guess(engine, [5, IMAGE, 6], [EMBEDDING, 7, IMAGE, 8], settled=2)
    assert with_images.tokens == (await guess(engine, [5, 6, 7, 8])).tokens
    by_text = await engine.complete("a<|image_pad|>b", 4, None)
    assert (by_text.text, by_text.usage.prompt) == ((await engine.complete("ab", 4, None)).text, 2)


async def test_its_preferred_sampling_does_not_reach_drafts(servers, session):
    preferring, plain = [await probe(session, Endpoint(each.url)) for each in servers.values()]
    expected = (await guess(plain, [5, 6, 7], count=24)).tokens
    assert len(expected) == 24
    assert (await guess(preferring, [5, 6, 7], count=24)).tokens == expected
    assert await preferring.complete("abc", 12, None) == await plain.complete("abc", 12, None)
    sampling = {"temperature": 0, "max_new_tokens": 24, "min_new_tokens": 0, "stop_regex": None}
    own = servers["advised"].post(
        "/generate", {"input_ids": [5, 6, 7], "sampling_params": sampling}
    )
    assert tuple(own["output_ids"]) != expected


@pytest.mark.skipif(gpus() == 1, reason="needs two GPUs")
async def test_each_stream_stays_with_the_rank_that_has_read_it(model, new_log, session):
    rng, env = random.Random(0), two_cores() | {wire.VARIABLE: "1"}
    prompts = [[rng.randrange(256) for _ in range(100)] for _ in range(3)]
    with Engine(model, "--dp-size", 2, log=new_log("ranks"), env=env) as server:
        endpoint = Endpoint(server.wait().url)
        facts = (await probe(session, endpoint)).facts
        assert facts.ranks == 2 and facts.plugin

        async def run(**changes):
            """The tokens of each draft, and the most that a call after the first had to read."""
            drafter = sglang.SglangEngine(
                Api(session, endpoint), replace(facts, **changes)
            ).drafter()
            for stream, prompt in enumerate(prompts):
                drafter.open(stream, prompt, str(changes))
            rounds = [
                await drafter.draft(
                    [DraftRequest.of(stream, [9] * length, 3) for stream in range(3)]
                )
                for length in range(4)
            ]
            for stream in range(3):
                drafter.close(stream)
            read = [each.usage.prompt - each.usage.cached for some in rounds[1:] for each in some]
            return [[each.tokens for each in some] for some in rounds], max(read)

        expected, read_without_ranks = await run(plugin=False, ranks=1)
        assert read_without_ranks > 100
        for plugin in (False, True):
            tokens, read = await run(plugin=plugin)
            assert tokens == expected and read <= 2
    assert "after a fault" not in server.output()


async def test_a_recurrent_tail_caches_where_its_facts_say(tmp_path, new_log, session):
    model, rng = families.save("qwen3-next", tmp_path), random.Random(0)
    prompt = [rng.randrange(256) for _ in range(200)]
    # Under the overlap scheduler it gets the cache that is a GPU's default.
    with Engine(model, log=new_log("recurrent"), env={"SPECTRE_CPU_OVERLAP": "1"}) as server:
        engine = await probe(session, Endpoint(server.wait().url))
        assert engine.facts.recurrent and engine.facts.cache_step == 64
        cached = [(await guess(engine, prompt[:end], count=1)).usage.cached for end in ENDS]
    assert cached == [0, 0, 64, 128, 128]
