"""Every kind of engine against a tail that misbehaves. tests/engine/test_tails.py has real ones."""

import asyncio

import pytest
from aiohttp import web

from spectre.gateway.engines import http
from spectre.gateway.engines.base import DrafterError, DraftRejected, Load
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from tests.drafters.tail import BY_ID, KINDS, Tail

SECRET = "a private prompt"


async def draft(engine, count=2):
    drafter = engine.drafter()
    drafter.open(1, [5, 100, 6], None)
    return (await drafter.draft([DraftRequest.of(1, [1 << 30, 99], count)]))[0]


def sending(body, status=200):
    async def fault(_):
        return web.Response(body=body, status=status)

    return fault


async def endless(request):
    response = web.StreamResponse()
    await response.prepare(request)
    while True:
        await response.write(b" " * (1 << 16))


async def hang_up(request):
    request.transport.close()


async def not_http(request):
    request.transport.write(f"{SECRET}\r\n\r\n".encode())


@pytest.mark.parametrize("kind", KINDS)
async def test_each_kind_is_found_without_generating(kind):
    async with Tail(kind) as tail:
        engine = await tail.engine()
        assert (engine.facts.kind, engine.facts.vocab_size) == (kind, 100 * (kind in BY_ID))
        forced = await tail.engine("openai")
        assert (forced.facts.fingerprint, forced.facts.window) == (None, engine.facts.window)
        assert await engine.unchanged() and await forced.unchanged() and not tail.calls
        tail.routes["/tokenize"] = {"tokens": [2]}
        tail.routes["/v1/models"]["data"][0] |= {"id": "other", "meta": {"n_vocab": 5}}
        tail.routes["/api/tags"] = {"models": [{"name": "small:latest", "digest": "2"}]}
        assert not await engine.unchanged() and not await forced.unchanged()


async def test_an_engine_that_fails_for_a_moment_is_not_taken_for_another_kind():
    async with Tail("sglang") as tail:
        tail.routes["/server_info"] = 503
        with pytest.raises(DrafterError, match="/server_info answered 503"):
            await tail.engine()
        assert (await tail.engine("openai")).facts.kind == "openai"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("garbage", ["<html>", [], {}, {"data": [1], "tokens": [-1]}, 401, 500])
async def test_garbage_on_any_route_is_a_drafter_error_or_harmless(kind, garbage):
    async with Tail(kind) as tail:
        sound = tail.routes
        for path in sound:
            tail.routes = sound | {path: garbage}
            try:
                engine = await tail.engine()
                await engine.load()
            except DrafterError:
                continue
            assert engine.facts.window in (63, 64, 2048)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        (sending(SECRET, 500), DrafterError, "answered 500"),
        (sending(SECRET, 400), DraftRejected, "answered 400"),
        (sending("", 401), DrafterError, "set this model's key"),
        (sending(""), DrafterError, "did not answer as expected"),
        (sending("[]"), DrafterError, "0 answers to 1 prompts|did not answer as expected"),
        (sending('{"choices": []}'), DrafterError, "did not answer as expected"),
        (sending(f'"{SECRET}"'), DrafterError, "did not answer as expected"),
        (sending(b"\xff\xfe"), DrafterError, "did not answer as expected"),
        (sending('{"a":' * 50_000), DrafterError, "did not answer as expected"),
        (endless, DrafterError, "answered with over"),
        (hang_up, DrafterError, "cannot be reached"),
        (not_http, DrafterError, "broken HTTP"),
    ],
)
async def test_a_bad_reply_is_named_and_never_quoted(kind, fault, error, cause, monkeypatch):
    monkeypatch.setattr(http, "MAX_REPLY", 1 << 19)
    async with Tail(kind) as tail:
        engine, tail.fault = await tail.engine(), fault
        with pytest.raises(error, match=cause) as raised:
            await (draft(engine) if kind in BY_ID else engine.complete(SECRET, 2, None))
        assert SECRET not in repr(raised.value)


@pytest.mark.parametrize("kind", BY_ID)
async def test_a_guess_is_cut_at_its_count_and_at_an_id_that_is_none(kind):
    async with Tail(kind) as tail:
        engine = await tail.engine()
        drafter = engine.drafter()
        drafter.open(1, [5], None)
        for tail.ids, kept in ([7] * 999, (7, 7, 7)), ([7, 100, 8], (7,)), ([-1, 7], ()), ([], ()):
            (result,) = await drafter.draft([DraftRequest.of(1, [], 3)])
            assert (result.tokens, result.confidences, result.prefilling) == (kept, (), False)
        for tail.count in (-5, 1 << 60):
            assert (await drafter.draft([DraftRequest.of(1, [], 3)]))[0].usage.prompt == 0
        drafter.close(1)
        assert await drafter.draft([DraftRequest.of(1, [], 3)]) == [DraftResult(())]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_text_that_is_too_long_is_cut(kind):
    async with Tail(kind) as tail:
        tail.text = "a" * 100_000
        assert (await (await tail.engine()).complete("b", 2, None)).text == "a" * 512


@pytest.mark.parametrize("kind", BY_ID)
async def test_ids_past_the_tails_vocabulary_never_reach_it(kind):
    async with Tail(kind) as tail:
        assert (await draft(await tail.engine())).tokens == (7,)
        (body,) = tail.calls
        assert (body.get("prompt") or body["input_ids"][0]) == [5, 6, 99]


async def test_a_kept_connection_that_closes_costs_no_call():
    async def once(request):
        tail.fault = None
        await hang_up(request)

    async with Tail("llama.cpp") as tail:
        tail.fault = once
        assert (await draft(await tail.engine())).tokens == (7,)


async def test_one_failure_cancels_the_rest_of_the_call():
    cancelled = asyncio.Event()

    async def fault(_):
        if len(tail.calls) == 2:
            return web.Response(status=503)
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async with Tail("vllm") as tail:
        drafter, tail.fault = (await tail.engine()).drafter(), fault
        for stream in (1, 2):
            drafter.open(stream, [5], None)
        with pytest.raises(DrafterError, match="503"):
            await drafter.draft([DraftRequest.of(1, [], 1), DraftRequest.of(2, [], 1)])
        await asyncio.wait_for(cancelled.wait(), 20)


async def test_sglang_is_told_of_a_cancelled_call_and_of_no_other():
    arrived = asyncio.Queue()

    async def stall(_):
        arrived.put_nowait(None)
        await asyncio.Future()

    async with Tail("sglang") as tail:
        tail.routes["/v1/loads"] = {"loads": [{"num_running_reqs": 3}]}
        engine, tail.fault, calls = await tail.engine(), stall, []
        for showing in (0, 1):  # a call shows in the load once another has started after it
            calls.append(asyncio.create_task(draft(engine)))
            await arrived.get()
            assert await engine.load() == Load(3, drafts=showing)
        calls[0].cancel()
        aborted = await asyncio.wait_for(tail.aborted.get(), 20)
        assert [body["rid"][0].startswith(aborted) for body in tail.calls] == [True, False]
        calls[1].cancel()
        await asyncio.wait_for(tail.aborted.get(), 20)


@pytest.mark.parametrize(
    ("settings", "priority", "in_metrics"),
    [
        ({}, 1 << 30, False),
        ({"enable_priority_scheduling": True}, 1 << 30, True),
        (
            {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True},
            -1 << 30,
            True,
        ),
        ({"abort_on_priority_when_disabled": True}, None, False),
    ],
)
async def test_the_marks_follow_sglangs_settings(settings, priority, in_metrics):
    async with Tail("sglang", **settings) as tail:
        await draft(await tail.engine())
    (body,) = tail.calls
    assert (body.get("priority"), body.get("log_metrics", True)) == (priority, in_metrics)


@pytest.mark.parametrize(
    ("kind", "refused", "kept"),
    [
        ("vllm", "priority", "cache_salt"),
        ("openai", "cache_salt", "logprobs"),
        ("openai", "logprobs", "cache_salt"),
        ("openai", "user", "presence_penalty"),
        ("openai", "presence_penalty", "cache_salt"),
        ("openai", "repetition_penalty", "logprobs"),
    ],
)
async def test_a_field_that_a_server_refuses_is_not_sent_again(kind, refused, kept):
    async def fault(_):
        return web.Response(status=400) if refused in tail.calls[-1] else None

    async with Tail(kind) as tail:
        engine, tail.fault = await tail.engine(), fault
        assert (await engine.complete("b", 2, None)).text == "a"
        tail.calls.clear()
        await engine.complete("b", 2, None)
        (body,) = tail.calls
        assert kept in body


async def test_a_prompt_that_is_refused_does_not_cost_the_priority():
    async with Tail("vllm") as tail:
        engine, tail.fault = await tail.engine(), sending("", 400)
        with pytest.raises(DraftRejected):
            await draft(engine)
        tail.fault = None
        await draft(engine)
        assert tail.calls[-1]["priority"] == 1 << 30


async def test_vllms_load_is_that_of_all_its_engines():
    async with Tail("vllm") as tail:
        assert await (await tail.engine()).load() == Load(3, 4)


async def test_the_configs_name_picks_one_of_a_servers_models():
    async with Tail("openai") as tail:
        tail.routes["/v1/models"]["data"].append({"id": "small", "context_length": 512})
        facts = (await tail.engine(name="small")).facts
        assert (facts.model, facts.window) == ("small", 512)
        with pytest.raises(DrafterError, match="lists 2 models, and none is 'tiny'"):
            await tail.engine(name="tiny")
