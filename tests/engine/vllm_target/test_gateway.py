"""Unmodified clients through a gateway to vLLM. The tail is SGLang, which is faster on a CPU."""

import json

import pytest
import yaml

from spectre.engine_patches import draft_protocol
from tests.engine.servers import AS_A_TAIL, SMALL, Engine, Gateway, until
from tests.engine.test_clients import (
    CLIENTS,
    GREEDY,
    MESSAGES,
    TOKENS,
    chat,
    drafts_accepted,
    openai_at,
    run_guidellm,
)


@pytest.fixture(scope="module")
def gateway(vllm_target, stock, new_log):
    with Gateway(vllm_target.url, stock.url, mode="ordinary", log=new_log("gateway")) as gateway:
        yield gateway.wait_for_drafts()


@pytest.fixture
def patient(vllm_target):
    with vllm_target.patience.for_all():
        yield


@pytest.fixture(scope="module")
def story(vllm_stock):
    return chat(vllm_stock, False)


@pytest.mark.parametrize("path", CLIENTS)
def test_a_client_gets_the_stock_answer_with_drafts(gateway, vllm_stock, patient, path):
    ask = CLIENTS[path]
    expected = ask(vllm_stock, False)
    assert len(expected) >= TOKENS
    for stream in (False, True):
        with drafts_accepted(gateway):
            assert ask(gateway, stream) == expected


@pytest.mark.parametrize(
    ("path", "messages"), [("/invocations", MESSAGES), ("/v1/chat/completions/batch", [MESSAGES])]
)
def test_its_own_routes_get_drafts(gateway, story, patient, path, messages):
    with drafts_accepted(gateway):
        reply = gateway.post(path, {"messages": messages, "max_tokens": TOKENS, **GREEDY})
    assert reply["choices"][0]["message"]["content"] == story


def test_guidellm_runs_through_the_gateway(gateway, patient, tmp_path):
    run_guidellm(gateway, tmp_path, 2, model="model")  # vLLM refuses the config's name for it


def test_the_status_page_shows_its_drafts(gateway, patient):
    def shown():
        return json.loads(gateway.get("/spectre/page.json"))["targets"][0]

    chat(gateway, True)
    until(lambda: shown()["acceptance"], "the page's next sample")
    page = shown()
    assert page["tokens_a_step"] > 1 and not page["local_drafter"]
    assert "drafter" in [source["name"] for source in page["sources"]]


def test_drafts_by_text_are_translated_with_its_vocabulary(
    vllm_target, stock, story, patient, new_log
):
    gateway = Gateway(vllm_target.url, stock.url, mode="ordinary", log=new_log("by-text"))
    config = yaml.safe_load(gateway.config.read_text())
    config["models"]["drafter"]["engine"] = "openai"
    gateway.config.write_text(json.dumps(config))
    with gateway, drafts_accepted(gateway.wait_for_drafts()):
        assert gateway.speculation()["drafters"][0]["path"] == "text"
        assert chat(gateway, False) == story


def test_a_pool_of_both_engines_gets_drafts_on_each(
    vllm_target, target, stock, story, patient, new_log
):
    def replicas():
        return json.loads(pool.get("/spectre/status"))["models"]["target"]["replicas"]

    def accepted_by_vllm():
        return vllm_target.metric("vllm:spec_decode_num_accepted_tokens_total")

    urls = [vllm_target.url, target.url]
    with (
        Gateway(urls[0], stock.url, urls=urls, mode="ordinary", log=new_log("pool")) as pool,
        target.patience.for_all(),
    ):
        until(lambda: pool.wait().metric("spectre_replicas_healthy") == 3, "both replicas")
        until(lambda: all(each["speculation"]["drafting"] for each in replicas()), "both links")
        before = accepted_by_vllm()
        # A request that is open on one replica sends the next ones to the other.
        body = {"messages": MESSAGES, "max_tokens": TOKENS, **GREEDY}
        with vllm_target.patience.holding(), target.patience.holding():
            create, streams = openai_at(pool).chat.completions.create, []
            while not all(replica["in_flight"] for replica in replicas()):
                assert len(streams) < 8
                streams.append(create(stream=True, **body))
        for stream in streams:
            assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == story
        until(lambda: not any(r["speculation"]["sequences"] for r in replicas()), "the verdicts")
        on_vllm = accepted_by_vllm() - before
        assert on_vllm > 0 and pool.accepted() > on_vllm


def test_a_tail_with_the_plugin_makes_its_draws(vllm_target, patient, new_log):
    """At this temperature the likeliest token is seldom drawn."""
    body = {"messages": MESSAGES, "max_tokens": 32, "temperature": 2, "top_k": 20}
    plugin = {draft_protocol.VARIABLE: "1"}
    with (
        Engine(SMALL, *AS_A_TAIL, log=new_log("plugin"), env=plugin) as tail,
        Gateway(vllm_target.url, tail.wait().url, mode="ordinary", log=new_log("noise")) as gateway,
    ):
        gateway.wait_for_drafts().post("/v1/chat/completions", body | {"ignore_eos": True})
        accepted = gateway.settled().accepted()
        assert accepted > 0.7 * gateway.metric("spectre_draft_tokens_offered_total") > 10


def test_a_tail_that_dies_within_an_answer_costs_none(vllm_target, story, new_log):
    body = {"messages": MESSAGES, "max_tokens": TOKENS, "stream": True, **GREEDY}
    with (
        Engine(SMALL, *AS_A_TAIL, log=new_log("mortal")) as tail,
        Gateway(vllm_target.url, tail.wait().url, mode="ordinary", log=new_log("left")) as gateway,
    ):
        gateway.wait_for_drafts()
        with vllm_target.patience.holding():
            stream = openai_at(gateway).chat.completions.create(**body)
            until(lambda: gateway.metric("spectre_draft_calls_total", outcome="ok"), "a draft")
            tail.kill()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == story
        until(lambda: "drafter" in (gateway.speculation()["problem"] or ""), "the status to say so")
        assert chat(gateway, False) == story
