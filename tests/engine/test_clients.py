"""Unmodified clients, and `spectre check`, against real engines."""

import contextlib
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from http.client import HTTPConnection

import anthropic
import openai
import pytest

from benchmarks.harness.servers import free_port
from benchmarks.proxy.servers import PEERS, router_command
from spectre.gateway.cli import main
from spectre.gateway.proxy.routes import GENERATION
from tests.engine.servers import SMALL, Gateway, Server, need, snapshot, until

TOKENS = 12
TEXT = "Counting up: 1, 2, 3, 4,"
MESSAGES = [{"role": "user", "content": "Tell a short story about a lighthouse keeper."}]
GREEDY = {"model": "model", "temperature": 0}

pytestmark = pytest.mark.usefixtures("patient")


@contextlib.contextmanager
def drafts_accepted(gateway):
    before = gateway.settled().accepted()
    yield
    assert gateway.settled().accepted() > before


def openai_at(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def chat(server, stream):
    create = openai_at(server).chat.completions.create
    answer = create(messages=MESSAGES, max_tokens=TOKENS, stream=stream, **GREEDY)
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
    return answer.choices[0].message.content


def completion(server, stream):
    create = openai_at(server).completions.create
    answer = create(prompt=TEXT, max_tokens=TOKENS, stream=stream, **GREEDY)
    return "".join(part.choices[0].text for part in (answer if stream else [answer]))


def response(server, stream):
    create = openai_at(server).responses.create
    answer = create(input=MESSAGES, max_output_tokens=TOKENS + 4, stream=stream, **GREEDY)
    if stream:
        return "".join(e.delta for e in answer if e.type == "response.output_text.delta")
    return answer.output_text


def message(server, stream):
    messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    request = {"model": "model", "messages": MESSAGES, "max_tokens": TOKENS}
    request["extra_body"] = {"temperature": 0}
    if stream:
        with messages.stream(**request) as events:
            return events.get_final_text()
    return messages.create(**request).content[0].text


CLIENTS = {
    "/v1/chat/completions": chat,
    "/v1/completions": completion,
    "/v1/responses": response,
    "/v1/messages": message,
}
_PARAMS = {"sampling_params": {"temperature": 0, "max_new_tokens": TOKENS}}
_OLLAMA = {"model": "model", "stream": False, "options": {"temperature": 0, "num_predict": TOKENS}}
NATIVE = {  # path: the request, and where its answer has the text
    "/generate": ({"text": TEXT, **_PARAMS}, lambda a: a["text"]),
    "/api/chat": ({"messages": MESSAGES, **_OLLAMA}, lambda a: a["message"]["content"]),
    "/api/generate": ({"prompt": TEXT, **_OLLAMA}, lambda a: a["response"]),
    "/invocations": (
        {"messages": MESSAGES, "max_tokens": TOKENS, **GREEDY},
        lambda a: a["choices"][0]["message"]["content"],
    ),
    "/vertex_generate": (
        {"instances": [{"text": TEXT}], "parameters": _PARAMS},
        lambda a: a["predictions"][0]["text"],
    ),
}


def test_only_audio_and_vllms_own_routes_are_left_out():
    audio = {"/v1/audio/transcriptions", "/v1/audio/translations"}
    vllms = {"/v1/chat/completions/batch", "/inference/v1/generate", "/cohere/v2/chat"}
    assert set(GENERATION) - {*CLIENTS, *NATIVE} == audio | vllms


@pytest.mark.parametrize("path", CLIENTS)
def test_a_client_gets_the_stock_answer_with_drafts_streamed_or_not(gateway, stock, path):
    ask = CLIENTS[path]
    expected = ask(stock, False)
    assert len(expected) >= TOKENS
    for stream in (False, True):
        with drafts_accepted(gateway):
            assert ask(gateway, stream) == expected


@pytest.mark.parametrize("path", NATIVE)
def test_a_native_route_gives_the_stock_answer_with_drafts(gateway, stock, path):
    body, text = NATIVE[path]
    with drafts_accepted(gateway):
        assert text(gateway.post(path, body)) == text(stock.post(path, body)) != ""


def test_these_drafts_do_not_depend_on_the_tails_speed(gateway, stock):
    """A real target would finish this answer alone, while the tail stands still."""
    body, text = NATIVE["/invocations"]
    with drafts_accepted(gateway), ThreadPoolExecutor() as pool:
        stock.signal(signal.SIGSTOP)
        try:
            answer = pool.submit(gateway.post, "/invocations", body)
            assert not wait([answer], timeout=2).done
        finally:
            stock.signal(signal.SIGCONT)
        assert text(answer.result())


def test_the_first_token_and_the_usage_of_real_streams_are_recognised(gateway):
    def counts():
        names = ("time_to_first_token", "time_per_output_token")
        return [gateway.metric(f"spectre_{name}_seconds_count", arm="drafts") for name in names]

    def chat_with_usage(server, stream):
        options = {"stream": stream, "stream_options": {"include_usage": True}}
        create = openai_at(server).chat.completions.create
        list(create(messages=MESSAGES, max_tokens=TOKENS, **options, **GREEDY))

    for ask in (chat_with_usage, response, message):
        expected = [count + 1 for count in counts()]
        ask(gateway, True)
        until(lambda expected=expected: counts() == expected, f"the times of {ask.__name__}")


def test_models_and_errors_reach_the_client_as_its_own_types(gateway, stock):
    client = openai_at(gateway)
    assert [(m.id, m.max_model_len) for m in client.models.list()] == [
        ("target", 2048),
        ("drafter", 2048),
    ]
    with pytest.raises(openai.NotFoundError) as missing:
        client.models.retrieve("absent")
    assert missing.value.code == "model_not_found"
    refusals = []
    for server in (gateway, stock):
        with pytest.raises(openai.BadRequestError) as refusal:
            openai_at(server).completions.create(model="model", prompt="a", top_p=7)
        refusals.append(refusal.value.body)
    assert refusals[0] == refusals[1]


def test_follow_ups_find_their_response_among_replicas(target, stock, new_log):
    replicas = {"urls": [target.url, stock.url], "speculate": 0}
    with Gateway(target.url, stock.url, log=new_log("replicas"), **replicas) as gateway:
        until(lambda: gateway.wait().metric("spectre_replicas_healthy") == 3, "both replicas")
        responses = openai_at(gateway).responses
        # The gateway sees the making of the first, and has to ask for the other two.
        for maker in (gateway, target, stock):
            request = {"input": "Hi", "max_output_tokens": 16, **GREEDY}
            *_, last = openai_at(maker).responses.create(stream=True, **request)
            made = last.response
            assert {responses.retrieve(made.id).output_text for _ in range(6)} == {made.output_text}
            answer = responses.create(previous_response_id=made.id, **request)
            assert answer.usage.input_tokens > made.usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_gives_up_stops_the_engine(gateway, stream):
    def running():
        return gateway.speculation()["sequences"]

    before = gateway.settled().metric("spectre_target_tokens_total")
    body = {"text": TEXT, "stream": stream}
    body["sampling_params"] = {"max_new_tokens": 2000, "ignore_eos": True}
    with contextlib.closing(HTTPConnection("127.0.0.1", gateway.port)) as connection:
        connection.request(
            "POST", "/generate", json.dumps(body), {"Content-Type": "application/json"}
        )
        until(running, "the request to start")
    until(lambda: not running(), "the engine to drop the request")
    assert gateway.metric("spectre_target_tokens_total") - before < 1500
    assert gateway.metric("spectre_requests_in_flight") == 0


def test_check_tells_a_ready_target_from_a_stock_one(gateway, target, stock, tmp_path, capsys):
    def check(url, tail=stock):
        models = {"big": {"urls": url, "drafters": "small"}, "small": {"urls": tail.url}}
        (tmp_path / "spectre.yaml").write_text(json.dumps({"models": models}))
        return main(["check", "--config", str(tmp_path / "spectre.yaml")]), capsys.readouterr().out

    status, text = check(target.url)
    assert status == 0 and "drafted tokens a step" in text, text
    status, text = check(stock.url, tail=target)
    findings = [line.strip() for line in text.splitlines() if " - " in line]
    findings = [line for line in findings if not line.startswith("- advice")]
    assert status == 1 and len(findings) == 1, text
    assert findings[0].startswith("- missing: SPECTRE_TARGET=1")
    status, text = check(gateway.url)
    assert status == 1 and "another spectre gateway" in text


def run_guidellm(gateway, tmp_path, requests, **settings):
    need((PEERS / "guidellm/bin/guidellm").exists(), "guidellm")
    greedy = {"body": {"temperature": 0}}  # or every draft might rightly be rejected
    backend = {"kind": "openai_http", "target": gateway.url, "extras": greedy, **settings}
    command = [PEERS / "guidellm/bin/guidellm", "run", "--disable-progress"]
    for flag, value in {
        "backend": json.dumps(backend),
        "profile": "kind=concurrent,streams=2",
        "constraint": f"kind=max_requests,count={requests}",
        "tokenizer": f"kind=huggingface_auto,model={snapshot(SMALL)}",
        "data": f"kind=synthetic_text,prompt_tokens=32,output_tokens={TOKENS}",
        "output": f"kind=json,path={tmp_path / 'report.json'}",
    }.items():
        command += [f"--{flag}", value]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    with drafts_accepted(gateway):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    [run] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals = run["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (requests, 0)
    assert run["metrics"]["output_token_count"]["successful"]["mean"] == TOKENS


def test_guidellm_runs_through_the_gateway(gateway, tmp_path):
    run_guidellm(gateway, tmp_path, 6)


def test_sglang_router_takes_two_gateways_for_engines(
    gateway, target, stock, new_log, tmp_path, capsys
):
    need((PEERS / "sglang-router/bin/sglang-router").exists(), "sglang-router")
    with Gateway(target.url, stock.url, mode="ordinary", log=new_log("sidecar")) as second:
        second.wait_for_drafts()
        port = free_port()
        command = router_command(port, [gateway.url, second.url])
        with Server(command, port, new_log("router"), {"HF_HUB_OFFLINE": "1"}) as router:
            router.ready_path = "/readiness"
            router.wait()

            def healthy():
                return [w["is_healthy"] for w in json.loads(router.get("/workers"))["workers"]]

            until(lambda: healthy() == [True, True], "the router to take both gateways")
            assert [model.id for model in openai_at(router).models.list()]
            for ask in (chat, completion):
                expected = ask(stock, False)
                for stream in (False, True):
                    with drafts_accepted(gateway), drafts_accepted(second):
                        assert [ask(router, stream) for _ in range(2)] == [expected] * 2

            models = {"a": {"urls": router.url, "drafters": "b"}, "b": {"urls": stock.url}}
            (tmp_path / "spectre.yaml").write_text(json.dumps({"models": models}))
            assert main(["check", "--config", str(tmp_path / "spectre.yaml")]) == 1
            assert "this is another spectre gateway" in capsys.readouterr().out
