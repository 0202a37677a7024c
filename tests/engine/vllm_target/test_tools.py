"""`check`, `bench` and shadow mode on vLLM."""

import json
import re

import pytest

from spectre.gateway.cli import main
from spectre.gateway.engines import vllm_metrics
from spectre.gateway.tools.check.answers import cases
from tests.engine.servers import Gateway, until
from tests.engine.test_shadow import GREEDY, QUESTION, TOKENS


@pytest.fixture
def check(capsys):
    def check(target, *flags):
        return main(["check", "--target", target.url, *flags]), capsys.readouterr().out

    return check


def test_check_tells_a_ready_target_from_a_stock_one(check, vllm_target, vllm_stock, stock):
    status, text = check(vllm_target, "--drafter", stock.url)
    assert status == 0 and re.search(r": vLLM \d.*verifies up to 7 drafted tokens a step\n", text)
    status, text = check(vllm_stock, "--drafter", stock.url)
    assert status == 1 and text.count("FAULT") == 1, text
    assert "missing: SPECTRE_TARGET=1 in its environment" in text and "beside vLLM" in text
    assert "`SPECTRE_TARGET=1 vllm serve`" in text and "keep its own" not in text


@pytest.fixture
def few_cases(monkeypatch):
    """Triton's interpreter would take many minutes for all."""
    short = {"max_tokens": 6}
    counting, story = cases.COUNTING | short, cases.STORY | short
    penalized = cases.Case("a penalty", counting | {"repetition_penalty": 2}, penalized=True)
    sampled = next(cases.sampled())
    monkeypatch.setattr(cases, "COUNTING", counting)
    monkeypatch.setattr(cases, "STORY", story)
    monkeypatch.setattr(cases, "greedy", lambda _: [penalized])
    monkeypatch.setattr(cases, "sampled", lambda: [sampled])


@pytest.mark.usefixtures("few_cases")
def test_its_answers_agree_with_a_stock_reference(check, vllm_target, vllm_stock):
    with vllm_target.patience.for_all():
        status, text = check(vllm_target, "--answers", "--reference", vllm_stock.url)
    assert status == 0 and "7 answers agree with the reference's" in text, text
    assert "advice" not in text
    accepted, verified = map(int, re.search(r"(\d+) of (\d+) draft tokens", text).groups())
    assert 0 < accepted < verified


@pytest.mark.usefixtures("few_cases")
def test_another_engine_is_no_reference(check, vllm_target, stock, monkeypatch):
    monkeypatch.setattr(cases, "greedy", lambda _: [])
    with vllm_target.patience.for_all():
        status, text = check(vllm_target, "--answers", "--reference", stock.url)
    assert status == 0 and "agree with those without drafts" in text, text
    assert "the reference is SGLang, so this vLLM target is compared only with itself" in text


def test_bench_compares_drafts_with_none(vllm_target, stock, new_log, tmp_path):
    prompts, result = tmp_path / "prompts.txt", tmp_path / "result.json"
    prompts.write_text("Why is the sky blue?\n")
    with (
        Gateway(vllm_target.url, stock.url, mode="ordinary", log=new_log("bench")) as gateway,
        vllm_target.patience.for_all(),
    ):
        flags = ["--url", gateway.wait_for_drafts().url, "--model", "model", "--prompts", prompts]
        flags += ["--max-tokens", 20, "--repeats", 1, "--json", result]
        assert main(["bench", *map(str, flags)]) == 0
    report = json.loads(result.read_text())
    drafted = report["sides"][1]
    assert drafted["overall"]["against_baseline"]["identical"] == 1
    assert drafted["profile"]["tokens_per_step"] > 1
    # This server has a tool-call parser, so each token is an event.
    assert drafted["overall"]["tokens_per_step"] is None
    assert "--per-request-spec-decode-metrics" in str(report["warnings"])


@pytest.mark.parametrize("server", ["vllm_stock", "vllm_target"])
def test_shadow_mode_replays_its_answers_over_plain_decoding(request, stock, new_log, server):
    """A model that drafts for itself is right about every token."""
    chat = QUESTION | GREEDY
    begun = [*QUESTION["messages"], {"role": "assistant", "content": "It is"}]
    continued = {"messages": begun, "continue_final_message": True, "add_generation_prompt": False}
    requests = [
        ("/v1/chat/completions", chat | {"stream": True}),
        ("/v1/chat/completions", chat | continued),
        ("/v1/completions", {"prompt": "The capital of France is"} | GREEDY),
        ("/v1/messages", chat | {"stream": True}),
        ("/v1/responses", {"input": "Why?", "max_output_tokens": TOKENS, "temperature": 0}),
    ][: 1 if server == "vllm_target" else None]
    url = request.getfixturevalue(server).url
    with Gateway(url, stock.url, shadow=1, log=new_log("shadow")) as gateway:

        def pair():
            return json.loads(gateway.get("/spectre/status"))["models"]["target"]["shadow"][0]

        gateway.wait()
        until(lambda: not pair()["problem"], "the vocabulary and the drafter")
        for path, body in requests:
            gateway.post(path, body | {"model": "model"})
        until(lambda: pair()["answers"] == len(requests), "the replays")
        assert (pair()["tokens"], pair()["acceptance"]) == (len(requests) * (TOKENS - 1), 1)
        assert pair()["local_basis"] is None and not pair()["profile"]["local_length"]


def test_its_acceptance_length_is_read_from_its_metrics(vllm_target, vllm_stock, stock, new_log):
    """The plugin's drafts stand in for those of a drafter of its own: vLLM counts both alike."""
    with (
        Gateway(vllm_target.url, stock.url, mode="ordinary", log=new_log("counted")) as gateway,
        vllm_target.patience.for_all(),
    ):
        body = QUESTION | GREEDY | {"model": "model"}
        gateway.wait_for_drafts().post("/v1/chat/completions", body)
    local = vllm_metrics.local_speculation(vllm_target.get("/metrics").encode())
    assert local.length == 7 and 1 < local.acceptance_length < 8
    assert vllm_metrics.local_speculation(vllm_stock.get("/metrics").encode()) is None
