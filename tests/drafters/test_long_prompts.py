"""Many samples of one long prompt: each reaches the tail whole, and none keeps a copy."""

import json
import random
import tracemalloc
from array import array

import pytest
from aiohttp import web

from spectre.engine_patches import draft_protocol as wire
from spectre.gateway.drafters.windowed import Windowed
from spectre.gateway.engines.common import intern_prompt
from spectre.gateway.speculation.drafts import DraftRequest
from tests.drafters.tail import BY_ID, VOCABULARY, Tail

PROMPT = array("I", random.Random(0).choices(range(VOCABULARY + 1), k=128_000))
KNOWN = [token for token in PROMPT if token < VOCABULARY]
SAMPLES = 16


@pytest.mark.parametrize("kind", BY_ID)
async def test_a_body_that_is_sent_in_chunks_arrives_whole_even_at_the_second_try(kind):
    async def hang_up(request):
        tail.fault = None
        request.transport.close()

    async with Tail(kind) as tail:
        drafter, tail.fault = (await tail.engine()).drafter(), hang_up
        drafter.open(1, PROMPT, None)
        (guess,) = await drafter.draft([DraftRequest.of(1, [3, 4], 1, settled=1)])
    contexts = [body.get("prompt") or body["input_ids"][0] for body in tail.calls]
    assert guess.tokens == (7,) and contexts == [[*KNOWN, 3, 4]] * 2


@pytest.mark.parametrize("route", [*BY_ID, "plugin"])
@pytest.mark.parametrize("window", [100_000, 200_000])
async def test_samples_keep_no_copies(route, window):
    sizes = []

    async def discard(request):
        if request.path not in (wire.PATH, "/generate", "/completion", "/v1/completions"):
            return None
        body = json.loads(await request.content.read())
        if request.path != wire.PATH:
            return web.json_response(tail._answer(body))
        sizes.append(sum(len(update["tokens"]) for update in body["updates"]))
        drafts = [{"tokens": [7]}] * len(body["updates"])
        return web.json_response({"version": wire.VERSION, "drafts": drafts})

    async def add_samples(streams):
        for stream in streams:
            drafter.open(stream, PROMPT[:], None)  # a slice is a copy
        guesses = await drafter.draft([DraftRequest.of(stream, [3], 1) for stream in streams])
        assert all(guess.tokens == (7,) for guess in guesses)

    async with Tail("sglang" if route == "plugin" else route, slots=4 * SAMPLES) as tail:
        if route == "plugin":
            tail.routes[wire.PATH] = {"version": wire.VERSION, "drafts": []}
        drafter = Windowed((await tail.engine()).drafter(), window)
        tail.any_fault = discard
        await add_samples([0])
        tracemalloc.start()
        try:
            for stream in range(1, SAMPLES):
                drafter.open(stream, PROMPT[:], None)
            opened = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        await add_samples(range(1, SAMPLES))
    assert opened < len(PROMPT)  # bytes: a quarter of one copy
    assert max(sizes, default=0) < 3 * len(PROMPT)  # the plugin takes 16 MiB in a call


def test_prompts_that_differ_in_one_id_are_not_shared():
    first = intern_prompt(PROMPT)
    for position in (0, 1, 64_001, len(PROMPT) - 2):
        other = PROMPT[:]
        other[position] += 1
        assert intern_prompt(other) == other != first
    assert intern_prompt(PROMPT, VOCABULARY) is not intern_prompt(PROMPT)
    assert intern_prompt(PROMPT, VOCABULARY).tolist() == KNOWN
    assert intern_prompt(list(PROMPT), VOCABULARY).tolist() == KNOWN
