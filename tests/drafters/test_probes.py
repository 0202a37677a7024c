"""What a probe finds out about a tail, and that no passing fault makes it wrong for good."""

import contextlib
from pathlib import Path

import aiohttp
import pytest
import yaml
from aiohttp import web

from spectre.engine_patches import draft_protocol as wire
from spectre.engine_patches.protocol import LINK_KEY_VARIABLE
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines import vocab_size
from spectre.gateway.engines.base import DrafterError, DraftRejected
from spectre.gateway.engines.http import Api
from spectre.gateway.engines.sglang_settings import hazards
from spectre.gateway.runtime import tail_replica
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.runtime.tail_queue import TailQueue
from spectre.gateway.speculation.drafts import DraftRequest
from spectre.gateway.tools.demo.sglang import TAIL_FLAGS
from tests.drafters.tail import KINDS, Tail
from tests.proxy.scripted import until

PLUGIN = {"version": wire.VERSION, "drafts": []}
ADVISED = {"enable_priority_scheduling": True, "disable_priority_preemption": True}


def respond(fault, request):
    if fault == "reset":
        request.transport.abort()
        return web.Response()
    return web.Response(status=fault)


async def settled(tail, kind):
    """As a gateway does: it probes until that succeeds, and again whenever the tail has changed."""
    for _ in range(4):
        try:
            engine = await tail.engine(kind)
            if await engine.unchanged():
                return engine
        except DrafterError:
            continue
    raise AssertionError("it never settles")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("configured", "fault"),
    [("auto", 429), ("auto", 500), ("auto", "time-out"), ("openai", 503), ("openai", "reset")],
)
async def test_a_passing_fault_on_any_route_leaves_no_wrong_fact(
    kind, configured, fault, monkeypatch
):
    paths, failing, left = [], None, 0
    send = Api._read_once

    async def fail(request):
        nonlocal left
        paths.append(request.path)
        if request.path == failing and left:
            left -= 1
            return respond(fault, request)

    async def time_out(api, path, *rest):
        nonlocal left
        if path.partition("?")[0] == failing and left:
            left = 0
            raise TimeoutError
        return await send(api, path, *rest)

    monkeypatch.setattr(vocab_size, "MAX_VOCABULARY", 128)  # for a shorter search
    if fault == "time-out":
        monkeypatch.setattr(Api, "_read_once", time_out)
    async with Tail(kind) as tail:
        tail.embedding, tail.any_fault = 90, fail
        if kind == "sglang":
            tail.routes[wire.PATH] = PLUGIN
        right = await tail.engine(configured)
        assert right.facts.plugin == (kind == "sglang" and configured == "auto")
        for failing in set(paths):  # noqa: B007
            left = 2 if fault == "reset" else 1  # a closed connection is tried again
            found = await settled(tail, configured)
            assert (type(found), found.facts, left) == (type(right), right.facts, 0)


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_plugin_is_not_taken_for_absent(status):
    async with Tail("sglang") as tail:
        tail.routes[wire.PATH] = status
        with pytest.raises(DrafterError, match=f"answered {status}"):
            await tail.engine()


async def test_the_plugin_is_sent_the_link_key_without_its_newline(monkeypatch):
    async def guard(request):
        if request.path == wire.PATH and request.headers.get("Authorization") != "Bearer key":
            return web.Response(status=401)

    async with Tail("sglang") as tail:
        tail.routes[wire.PATH], tail.any_fault = PLUGIN, guard
        monkeypatch.setenv(LINK_KEY_VARIABLE, "key\n")
        assert (await tail.engine()).facts.plugin
        monkeypatch.setenv(LINK_KEY_VARIABLE, "two\nlines")
        with pytest.raises(DrafterError, match=LINK_KEY_VARIABLE):
            await tail.engine()


@pytest.mark.parametrize("status", [400, 401, 404, 501])
async def test_a_plugin_that_is_off_is_found_once_it_is_on(status):
    async with Tail("sglang") as tail:
        tail.routes[wire.PATH] = status
        engine = await tail.engine()
        assert not engine.facts.plugin and await engine.unchanged()
        tail.routes[wire.PATH] = PLUGIN
        assert not await engine.unchanged()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(("kind", "field"), [("vllm", "priority"), ("openai", "cache_salt")])
async def test_a_passing_fault_in_the_first_call_costs_no_field(kind, field, status):
    async def once(_):
        tail.fault = None
        return web.Response(status=status)

    async with Tail(kind) as tail:
        engine, tail.fault = await tail.engine(), once
        with pytest.raises(DrafterError):
            await engine.complete("b", 2, None)
        await engine.complete("b", 2, None)
        assert field in tail.calls[-1]


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize(("kind", "field"), [("vllm", "priority"), ("openai", "cache_salt")])
async def test_one_refused_call_costs_no_field(kind, field, failing):
    async def once(_):
        tail.fault = None
        return web.Response(status=400)

    async with Tail(kind) as tail:
        engine = await tail.engine()
        for call in range(3):
            tail.fault = once if call == failing else None
            with contextlib.suppress(DraftRejected):
                await engine.complete("b", 2, None)
        assert all(field in call for call in tail.calls)


@pytest.mark.parametrize(
    ("path", "nth", "status"),
    [("/server_info", 1, 404), ("/detokenize", 15, 400), ("/generate", 1, 404)],
)
async def test_a_fact_from_a_passing_refusal_is_put_right(path, nth, status, monkeypatch):
    asked, found = [], []

    async def once(request):
        asked.append(request.path)
        if request.path == path and asked.count(path) == nth:
            return web.Response(status=status)

    def changed():
        if engine := replica.engine:
            found.append((engine.facts.kind, engine.facts.vocab_size))

    monkeypatch.setattr(tail_replica, "RECHECK_SECONDS", 0.01)
    async with Tail("sglang") as tail, aiohttp.ClientSession() as session:
        tail.embedding, tail.any_fault = 99, once
        tail_queue = TailQueue("small", DraftMetrics(None), lambda: None)
        replica = tail_replica.TailReplica(
            tail_replica.Tail("small", Endpoint(tail.url)), tail_queue, session, changed
        )
        await until(lambda: len(found) == 2)
        replica.task.cancel()
    assert found[0] != found[1] == ("sglang", 99)


@pytest.mark.parametrize(
    "change",
    [
        {"model_path": "the same tokenizer, and a smaller embedding"},
        {"disable_priority_preemption": True},
        {"schedule_low_priority_values_first": True},
        {"preferred_sampling_params": {"presence_penalty": 1}},
        {"internal_states": [{}, {}]},
        {"disable_radix_cache": True},
    ],
)
async def test_a_restart_with_other_flags_is_noticed(change):
    async with Tail("sglang", enable_priority_scheduling=True) as tail:
        engine = await tail.engine()
        tail.routes["/server_info"] |= {"random_seed": 1, "startup_time": 2}
        assert await engine.unchanged()
        tail.routes["/server_info"] |= change
        assert not await engine.unchanged()


@pytest.mark.parametrize(
    ("settings", "remedies"),
    [
        ({}, []),
        (ADVISED, []),
        ({"enable_priority_scheduling": True}, ["add --disable-priority-preemption"]),
        (ADVISED | {"max_queued_requests": 8}, ["drop --max-queued-requests"]),
        ({"max_queued_requests": 8}, ["drop --max-queued-requests"]),
        (ADVISED | {"retraction_policy": "priority"}, ["drop --retraction-policy priority"]),
        ({"radix_eviction_policy": "priority"}, ["drop --radix-eviction-policy priority"]),
        (
            ADVISED
            | {"radix_eviction_policy": "priority", "schedule_low_priority_values_first": True},
            [],
        ),
    ],
)
@pytest.mark.parametrize("configured", ["auto", "openai"])
async def test_sglangs_hazards_name_their_remedies(settings, remedies, configured):
    async with Tail("sglang", **settings) as tail:
        facts = (await tail.engine(configured)).facts
    assert [hazard.rpartition(": ")[2] for hazard in facts.hazards] == remedies


async def test_vllms_queue_limit_is_a_hazard_once_it_shows():
    line = 'vllm:admission_rejections_total{{model_name="m",reason="max_num_queued_reqs"}} {}\n'
    async with Tail("vllm") as tail:
        metrics = tail.routes["/metrics"]
        tail.routes["/metrics"] = metrics + line.format(0.0)
        engine = await tail.engine()
        assert not engine.facts.hazards
        tail.routes["/metrics"] = metrics + line.format(10.0)
        assert not await engine.unchanged()
        (hazard,) = (await settled(tail, "auto")).facts.hazards
        assert "drop --max-num-queued-reqs" in hazard


@pytest.mark.parametrize("configured", ["auto", "openai"])
async def test_llamas_shared_cache_is_a_hazard_once_it_has_emptied_a_slot(configured):
    async with Tail("llama.cpp") as tail:
        engine = await tail.engine(configured)
        for tokens, count in (5, 0), (0, 1):
            slot = {"is_processing": False, "n_prompt_tokens": tokens}
            tail.routes["/slots"] = [slot | {"id": number} for number in range(4)]
            await engine.load()
            assert len(engine.facts.hazards) == count


def test_no_tail_that_is_shipped_has_a_hazard():
    root = Path(__file__).parents[2]
    compose = yaml.safe_load((root / "configs/compose/compose.yaml").read_text())["services"]
    pods = yaml.safe_load_all((root / "configs/kubernetes/engines/tail.yaml").read_text())
    commands = [TAIL_FLAGS, compose["tail-gpu"]["command"], compose["tail-cpu"]["command"]]
    commands.append(next(pods)["spec"]["template"]["spec"]["containers"][0]["args"])
    for command in commands:
        settings = {word.strip("-").partition("=")[0].replace("-", "_"): True for word in command}
        assert settings["enable_priority_scheduling"] and not list(hazards(settings))


async def test_on_vllm_a_draft_ranks_behind_every_user():
    """Short of KV, it preempts the request with the largest number. A user's is 0 by default."""
    async with Tail("vllm") as tail:
        await (await tail.engine()).complete("b", 2, None)
        assert tail.calls[0]["priority"] == 1 << 30


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
@pytest.mark.parametrize(("embedding", "valid"), [(90, 90), (99, 99), (100, 100), (128, 100)])
async def test_only_ids_with_a_text_and_an_embedding_are_sent(kind, embedding, valid):
    async with Tail(kind) as tail:
        tail.embedding = embedding
        tail.routes["/tokenize"] = {"tokens": [5, 99]}
        engine = await tail.engine()
        assert (engine.facts.vocab_size, engine.facts.hazards) == (valid, ())
        drafter = engine.drafter()
        drafter.open(1, [valid, valid - 1], None)
        await drafter.draft([DraftRequest.of(1, [valid, 3, valid], 2, settled=1)])
        await engine.complete("text", 2, None)
    by_id, by_text = (
        body.get("prompt") or (body.get("input_ids") or body["text"])[0] for body in tail.calls
    )
    assert by_id == [valid - 1, 3]
    assert by_text == ([5] if valid < 100 else "text")


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
async def test_an_embedding_of_unknown_size_is_a_hazard(kind):
    async def refuse(_):
        return web.Response(status=400, text="for another reason")

    async with Tail(kind) as tail:
        tail.embedding, tail.fault = 1 << 40, refuse
        facts = (await tail.engine()).facts
    assert facts.vocab_size == 100 and "size of its embedding" in facts.hazards[0]


@pytest.mark.parametrize("kind", ["vllm", "openai"])
async def test_calls_override_a_servers_default_penalties(kind):
    async with Tail(kind) as tail:
        await (await tail.engine()).complete("b", 2, None)
    neutral = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
    assert neutral.items() <= tail.calls[0].items()


@pytest.mark.parametrize(
    ("settings", "step", "recurrent"),
    [
        ({}, 1, False),
        ({"page_size": 16}, 16, False),
        ({"page_size": 1, "uses_mamba_radix_cache": True}, 64, True),
        ({"page_size": 256, "uses_mamba_radix_cache": True}, 256, True),
    ],
)
async def test_where_sglang_can_cache(settings, step, recurrent):
    async with Tail("sglang", **settings) as tail:
        facts = (await tail.engine()).facts
    assert (facts.cache_step, facts.recurrent) == (step, recurrent)


@pytest.mark.parametrize(("size", "state_size"), [(16, None), (544, 544)])
async def test_where_vllm_can_cache(size, state_size):
    labels = f'block_size="{size}",mamba_block_size="{state_size}"'
    async with Tail("vllm") as tail:
        tail.routes["/metrics"] = f"vllm:cache_config_info{{{labels}}} 1.0\n"
        facts = (await tail.engine()).facts
    assert (facts.cache_step, facts.recurrent) == (size, bool(state_size))


async def test_the_configs_name_picks_one_of_ollamas_models():
    async with Tail("ollama") as tail:
        tail.routes["/api/tags"]["models"].append({"name": "big:7b", "digest": "2"})
        assert (await tail.engine(name="small")).facts.model == "small:latest"
        assert (await tail.engine(name="big:7b")).facts.model == "big:7b"
        with pytest.raises(DrafterError, match="lists 2 models, and none is 'tiny'"):
            await tail.engine(name="tiny")
