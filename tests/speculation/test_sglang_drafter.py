"""The drafter against a tail that misbehaves. tests/engine has it against a real one."""

import aiohttp
import pytest
from aiohttp import test_utils, web

from spectre.gateway.drafters.base import DrafterError, DraftRejected, EngineFacts, Guess, Request
from spectre.gateway.drafters.sglang import SglangDrafter
from spectre.gateway.endpoint import Endpoint

SOUND = '[{"output_ids": [7], "meta_info": {"output_token_logprobs": [[0.0, 7, null]]}}]'


async def draft(text=SOUND, status=200, **settings):
    """The guesses, and the body that the tail was sent."""
    bodies = []

    async def generate(request):
        bodies.append(await request.json())
        return web.Response(text=text, status=status)

    app = web.Application()
    app.router.add_post("/generate", generate)
    async with test_utils.TestServer(app) as server, aiohttp.ClientSession() as session:
        facts = EngineFacts("", vocab_size=100, window=50, settings=settings)
        drafter = SglangDrafter(session, Endpoint(str(server.make_url(""))), facts)
        drafter.open(1, [5, 100, 6], None)
        return await drafter.draft([Request(1, [1 << 30, 99], 2)]), bodies[0]


async def test_ids_past_the_tails_vocabulary_never_reach_it():
    guesses, body = await draft()
    assert (guesses, body["input_ids"]) == ([Guess((7,), (1.0,))], [[5, 6, 99]])


@pytest.mark.parametrize(
    ("settings", "priority"),
    [
        ({}, 1 << 30),
        (
            {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True},
            -1 << 30,
        ),
        ({"abort_on_priority_when_disabled": True}, None),
    ],
)
async def test_the_priority_follows_the_tails_settings(settings, priority):
    assert (await draft(**settings))[1].get("priority") == priority


@pytest.mark.parametrize(
    ("text", "status", "cause"),
    [
        ("", 500, "answered 500"),
        ("", 401, "set this model's key"),
        ("", 200, "did not answer as SGLang does"),
        ('[{"output_ids": ["x"]}]', 200, "did not answer as SGLang does"),
        ("[]", 200, "0 answers to 1 prompts"),
        (" " * (17 << 20), 200, "over 16777216 bytes"),
    ],
    ids=["error", "key", "nothing", "garbage", "too few", "too much"],
)
async def test_a_bad_reply_is_named(text, status, cause):
    with pytest.raises(DrafterError, match=cause):
        await draft(text, status)


async def test_a_400_is_the_requests_fault_and_not_the_tails():
    with pytest.raises(DraftRejected):
        await draft(status=400)
