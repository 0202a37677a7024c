"""`spectre check` against servers of every kind. tests/engine/test_clients.py has real ones."""

import asyncio
import itertools
import json
import re
import socket
from unittest.mock import AsyncMock

import pytest

from benchmarks.harness.servers import free_port
from spectre.gateway.cli import main
from spectre.gateway.engines import vllm_metrics
from spectre.gateway.tools.check import command as check_module
from spectre.gateway.tools.check import diagnosis
from tests.drafters.tail import Tail
from tests.proxy.scripted import answer
from tests.shadow.test_vllm import SPECULATING

RECURRENT = 'vllm:cache_config_info{mamba_block_size="16"} 1.0\n'


@pytest.fixture
def check(tmp_path, capsys, unread_vocabularies):
    async def check(models, *flags, **settings):
        file = tmp_path / "checked.yaml"
        file.write_text(json.dumps({"models": models, **settings}))
        status = await asyncio.to_thread(main, ["check", "--config", str(file), *flags])
        return status, "".join(capsys.readouterr())

    return check


def pair(target, tail, **more):
    return {"big": {"urls": target.url, "drafters": "small", **more}, "small": {"urls": tail.url}}


async def test_a_sound_fleet_passes_and_nothing_is_generated(check, lookalikes):
    target = await lookalikes(plugin=True, key="k")
    tail = await lookalikes(enable_priority_scheduling=True, disable_priority_preemption=True)
    target.routes["/v1/models"] = lambda: {"data": [{"id": "big"}]}
    tail.routes["/v1/models"] = lambda: {"data": [{"id": "small"}]}
    status, text = await check(pair(target, tail, key="k"))
    assert status == 0
    assert text.splitlines()[1:] == [
        f"ok    big at {target.url}: SGLang 1.0, org/model, verifies up to 7 drafted tokens a step",
        f"ok    small at {tail.url}: SGLang 1.0, org/model",
    ]
    assert not {"/generate", "/health"} & {*target.paths, *tail.paths}


async def test_offline_probes_nothing_and_a_bad_file_fails(check, lookalikes):
    server = await lookalikes()
    assert (await check(pair(server, server), "--offline"))[0] == 0
    status, text = await check({"big": {"url": server.url}})
    assert status == 1 and "checked.yaml:1: models.big: unknown key 'url'; did you mean" in text
    assert not server.paths


async def test_a_stock_target_hears_all_that_its_restart_needs(check, lookalikes):
    target = await lookalikes(speculative_algorithm="EAGLE", pp_size=2, frontend="rust")
    status, text = await check(pair(target, await lookalikes(vocabulary=2)))
    assert status == 1
    for expected in (
        f"FAULT big at {target.url}",
        "missing: SPECTRE_TARGET=1",
        "advice: keep its own EAGLE drafter: the",
        "in the way: --pp-size above 1",
        "in the way: SGLANG_RUST_SERVER",
        "has another vocabulary",
    ):
        assert expected in text


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, []),
        ({"speculative_eagle_topk": 4}, ["topk above 1: set it to 1.*changes the baseline"]),
        ({"speculative_use_rejection_sampling": True}, ["rejection-sampling: drop it$"]),
        ({"speculative_algorithm": "NGRAM"}, ["NGRAM .it stacks on EAGLE.*gives up its gain"]),
    ],
)
async def test_a_head_stays_and_only_what_cannot_be_stacked_is_in_the_way(
    check, lookalikes, settings, expected
):
    head = {"speculative_algorithm": "EAGLE3", "speculative_num_steps": 3}
    states = [{"avg_spec_accept_length": 2}, {"avg_spec_accept_length": 2.5}, {}]
    target = await lookalikes(**head | settings, internal_states=states)
    _, text = await check(pair(target, await lookalikes()))
    for pattern, found in zip(expected, re.findall("in the way: (.*)", text), strict=True):
        assert re.search(pattern, found)
    kept = "keep its own EAGLE3 drafter (acceptance length 2.25"
    assert (kept in text) == ("NGRAM" not in text)


@pytest.mark.parametrize("name", ["local", "lookup"])
async def test_a_drafter_may_have_the_name_of_another_source(check, lookalikes, name):
    target, tail = await lookalikes(plugin=True), await lookalikes()
    models = {"big": {"urls": target.url, "drafters": name}, name: {"urls": tail.url}}
    status, text = await check(models)
    assert status == 0 and f'advice: in the metrics, source="{name}" is also' in text


@pytest.mark.parametrize(
    ("settings", "architectures", "expected"),
    [
        ({}, ["DeepseekV4ForCausalLM"], ["DeepSeek V4 and V4.1"]),
        ({}, ["Qwen4ExpForConditionalGeneration"], ["Qwen4"]),
        ({"quantization": "minimax_m3_nvfp4"}, None, ["MiniMax M3.1 in NVFP4"]),
        (
            {"kv_cache_dtype": "nvfp4", "attention_backend": "trtllm_mha"},
            [{}],
            ["--kv-cache-dtype nvfp4 on trtllm_mha"],
        ),
        (
            {"enable_two_batch_overlap": True, "dcp_size": 2},
            7,
            ["--dcp-size above 1", "--enable-two-batch-overlap"],
        ),
        ({"attention_backend": "flashinfer"}, ["Gemma3ForCausalLM"], []),
    ],
)
async def test_a_model_or_a_kernel_that_the_plugin_refuses_is_named(
    check, lookalikes, settings, architectures, expected
):
    target = await lookalikes(**settings)
    target.routes["/model_info"] = lambda: {"architectures": architectures}
    _, text = await check(pair(target, await lookalikes()))
    assert re.findall("in the way: (.*)", text) == expected


@pytest.mark.parametrize(
    ("target", "tail", "status", "expected"),
    [
        (
            {"plugin": False, "speculative_algorithm": "SPECTRE"},
            {},
            1,
            "plugin that failed to load",
        ),
        ({"key": "k"}, {}, 1, "it wants an API key"),
        ({}, {"vocabulary": 2}, 0, "has another vocabulary, so its drafts are translated"),
        ({}, {"is_embedding": True}, 1, "in the way of drafting: --is-embedding"),
        ({}, {"max_req_input_len": None}, 1, "it cannot draft"),
        ({}, {}, 0, "advice: it serves ['org/model'], and may refuse the name 'big'"),
        ({}, {}, 0, "advice: with --enable-priority-scheduling"),
        ({}, {"disable_radix_cache": True}, 0, "advice: with --disable-radix-cache"),
        ({}, {"model_path": "a\x1b[2J\nok"}, 0, r"a\x1b[2J\nok"),
    ],
)
async def test_each_finding(check, lookalikes, target, tail, status, expected):
    servers = await lookalikes(**{"plugin": True} | target), await lookalikes(**tail)
    got, text = await check(pair(*servers))
    assert got == status and expected in text


@pytest.mark.parametrize(
    ("kind", "traits", "keys", "status", "expected"),
    [
        ("llama.cpp", {}, {}, 0, "llama.cpp, m.gguf, 4 slots of 64"),
        ("llama.cpp", {"slots": 1}, {}, 0, "give it --parallel 4"),
        ("llama.cpp", {"load": False}, {}, 0, "drop --no-slots"),
        ("llama.cpp", {}, {"engine": "vllm"}, 1, "is this a vLLM server?"),
        ("vllm", {}, {}, 0, "--scheduling-policy priority"),
        ("vllm", {"prefix_cache": False}, {}, 0, "without --enable-prefix-caching"),
        ("vllm", {}, {"engine": "openai"}, 0, "it would draft in token ids"),
        ("openai", {}, {}, 0, "2048 tokens are assumed: set `window`"),
    ],
)
async def test_every_kind_of_tail_gets_its_own_advice(
    check, lookalikes, kind, traits, keys, status, expected
):
    async with Tail(kind, **traits) as tail:
        models = pair(await lookalikes(plugin=True), tail)
        models["small"] |= keys
        got, text = await check(models)
    assert got == status and expected in text
    assert not tail.calls


async def test_a_key_is_needed_only_where_the_gateway_would_send_it(check, lookalikes):
    model = {"urls": (await lookalikes(key="right")).url}
    assert (await check({"m": model}))[0] == 0
    assert (await check({"m": model}, client_keys="c"))[0] == 1
    status, text = await check({"m": model | {"key": "hunter2"}})
    assert status == 1 and "answers 401 to this model's key" in text and "hunter2" not in text


async def test_a_link_key_is_enough_for_a_target(check, lookalikes, monkeypatch):
    models = pair(await lookalikes(plugin=True, key="k", link_key="link"), await lookalikes())
    for key, status, expected in (("link", 0, "verifies up to"), ("wrong", 1, "SPECTRE_LINK_KEY")):
        monkeypatch.setenv("SPECTRE_LINK_KEY", key)
        got, text = await check(models)
        assert got == status and expected in text


@pytest.mark.parametrize(
    ("routes", "expected"),
    [
        ({"/health/liveliness": lambda: "alive", "/server_info": dict}, "a router (LiteLLM)"),
        ({"/spectre/live": lambda: {"live": True}}, "another spectre gateway"),
        (
            {
                "/server_info": (
                    {"model_path": "m", "random_seed": n} for n in itertools.count()
                ).__next__
            },
            "a load balancer",
        ),
    ],
)
async def test_a_router_may_serve_a_model_but_is_no_target(check, lookalikes, routes, expected):
    router = await lookalikes(plugin=True)
    router.routes = routes
    status, text = await check(pair(router, await lookalikes()))
    assert status == 1 and f"this is {expected}" in text
    assert (await check({"m": {"urls": router.url}}))[0] == 0


async def test_the_engines_behind_sglang_router_are_checked_as_targets(check, lookalikes):
    router, tail, good, stock = [await lookalikes(plugin=plugin) for plugin in (0, 0, 1, 0)]
    workers = [{"url": "http://prefill.invalid", "worker_type": "prefill"}]
    router.routes = {"/workers": lambda: {"workers": workers}}
    status, text = await check(pair(router, tail))
    assert status == 1 and "lists no decode server" in text
    workers.append({"url": good.url, "worker_type": "decode"})
    status, text = await check(pair(router, tail))
    assert status == 0 and "engines that decode: 1, that only prefill: 1" in text
    workers.append({"url": stock.url, "worker_type": "decode"})
    status, text = await check(pair(router, tail))
    assert status == 1 and text.count("FAULT") == 1 and "missing: SPECTRE_TARGET=1" in text
    status, text = await check(pair(good, router))
    assert status == 1 and "this is a router (sglang-router), not an engine" in text


async def test_another_engine_may_serve_a_model_but_is_no_target(check, engine, lookalikes):
    status, text = await check(pair(engine, await lookalikes()))
    assert status == 1 and "only SGLang and vLLM can verify drafts" in text
    status, text = await check({"m": {"urls": engine.url}})
    assert status == 0 and "it serves ['org/engine']" in text
    engine.routes["/v1/models"] = answer(b"<html>")
    assert "is this an engine?" in (await check({"m": {"urls": engine.url}}))[1]


@pytest.mark.parametrize(
    ("metrics", "said", "unsaid"),
    [
        ("", "missing: SPECTRE_TARGET=1", "keep its own"),
        (SPECULATING, "keep its own drafter (acceptance length 1.60 ", "in the way"),
        (RECURRENT, "in the way: recurrent state and no --speculative-config", "keep its own"),
        (RECURRENT + SPECULATING, "keep its own drafter", "in the way"),
    ],
)
async def test_a_stock_vllm_hears_what_its_metrics_show(check, lookalikes, metrics, said, unsaid):
    async with Tail("vllm") as target:
        target.routes["/metrics"] = metrics
        status, text = await check(pair(target, await lookalikes()))
    assert status == 1 and "installed beside vLLM" in text and said in text and unsaid not in text
    assert "(vLLM does on every route): match the config" in text


@pytest.mark.parametrize(
    ("metrics", "said"),
    [(SPECULATING, "the gain over its own drafter"), ("", "whether it speculates is unknown")],
)
async def test_a_shadowed_vllms_baseline_is_named(check, lookalikes, monkeypatch, metrics, said):
    monkeypatch.setattr(diagnosis, "load_vocabulary", AsyncMock())
    async with Tail("vllm") as target:
        target.routes["/metrics"] = metrics
        status, text = await check(pair(target, await lookalikes(), shadow="5%"))
    assert status == 0 and said in text and "real drafts will need SPECTRE_TARGET=1" in text


async def test_vllms_that_answer_in_turn_are_a_load_balancer(check, lookalikes, monkeypatch):
    pages = (b"\nprocess_start_time_seconds %d" % n for n in itertools.cycle((1, 2)))
    monkeypatch.setattr(vllm_metrics, "read", AsyncMock(side_effect=pages))
    async with Tail("vllm") as target:
        status, text = await check(pair(target, await lookalikes()))
    assert status == 1 and "this is a load balancer" in text


async def test_every_server_that_is_down_is_named(check, engines, monkeypatch):
    async def resolve(host):
        if host == "absent.test":
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return (host,)

    monkeypatch.setattr(check_module, "resolve", resolve)
    starting, garbled = await engines(), await engines()
    starting.routes["/ready"] = answer(status=503)
    garbled.routes["/v1/models"] = b"SSH-2.0\r\n\r\n"
    urls = [free_port(), starting.url, garbled.url, "absent.test:1"]
    status, text = await check({"m": {"urls": urls}})
    assert (status, text.count("FAULT")) == (1, 4)
    for expected in ("connection refused", "/ready answers 503", "be reached", "no address"):
        assert expected in text
