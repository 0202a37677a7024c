"""What the gateway says itself to clients of Anthropic's and Ollama's APIs."""

import anthropic
import pytest

from tests.proxy.scripted import answer

MESSAGES = [{"role": "user", "content": "Hi"}]
KEY = {"x-api-key": "k"}


@pytest.fixture
async def troubled(serve, engines):
    """A gateway on which each model meets another of its errors."""
    garbled, gone, tail = await engines(), await engines(), await engines()
    garbled.reply = b"nonsense\r\n\r\n"
    models = {
        "garbled": {"urls": garbled.url, "drafters": "tail"},
        "gone": {"urls": gone.url, "drafters": "tail"},
        "tail": {"urls": tail.url},
    }
    front = await serve(models=models, client_keys="k", limits={"body": "2KB"})
    gone.stop()
    return front


ERRORS = [  # key, body, status, code, Anthropic's type
    ("k", {"model": "tail", "priority": 1 << 30}, 400, "invalid_priority", "invalid_request_error"),
    ("wrong", {"model": "tail"}, 401, "invalid_api_key", "authentication_error"),
    ("k", {"model": "nope"}, 404, "model_not_found", "not_found_error"),
    ("k", {"model": "tail", "system": "x" * 3000}, 413, "body_too_large", "request_too_large"),
    ("k", {"model": "garbled"}, 502, "engine_failed", "api_error"),
    ("k", {"model": "gone"}, 503, "engine_unavailable", "overloaded_error"),
]


@pytest.mark.parametrize("call", ["create", "stream", "count_tokens"])
async def test_anthropics_client_reads_the_gateways_errors(troubled, call):
    for key, body, status, code, kind in ERRORS:
        url = f"http://127.0.0.1:{troubled.port}"
        async with anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0) as client:
            request = {"model": body["model"], "messages": MESSAGES, "extra_body": body}
            with pytest.raises(anthropic.APIStatusError) as raised:
                if call == "count_tokens":
                    await client.messages.count_tokens(**request)
                else:
                    await client.messages.create(**request, max_tokens=1, stream=call == "stream")
        said = raised.value.body
        assert (raised.value.status_code, set(said), said["type"]) == (
            status,
            {"type", "error"},
            "error",
        )
        assert (said["error"]["type"], said["error"]["code"]) == (kind, code)
        assert said["error"]["message"]


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate", "/api/show", "/%61pi/embed?a=b"])
async def test_an_error_on_ollamas_routes_is_a_string(troubled, path):
    for key, body, status, code, _ in ERRORS:
        got = await troubled.ask(path, body | {"stream": True}, {"x-api-key": key})
        assert (got.status, got.json["code"]) == (status, code)
        assert isinstance(got.json["error"], str)


async def test_errors_before_routing_and_faults_have_the_routes_shape(
    troubled, monkeypatch, caplog
):
    assert "open_routes" in (await troubled.ask("/api/pull", {}, KEY)).json["error"]
    got = await troubled.ask("/v1/messages/flush_cache", {}, KEY)
    assert (got.json["type"], got.json["error"]["type"]) == ("error", "permission_error")
    for path in ("/v1/messages_of_another_api", "/apiary", "/v1/completions?to=/api/chat"):
        assert (await troubled.ask(path, {})).error == (401, "invalid_api_key")

    monkeypatch.setattr(troubled.gateway.fleet, "find", lambda name: 1 / 0)
    monkeypatch.setattr("spectre.gateway.proxy.client.logger.disabled", True)
    got = await troubled.ask("/v1/messages", {}, KEY)
    assert (got.status, got.json["type"], got.json["error"]["type"]) == (500, "error", "api_error")
    assert isinstance((await troubled.ask("/api/chat", {}, KEY)).json["error"], str)


def tags(*names):
    return answer({"models": [{"name": n, "model": n, "size": len(n)} for n in names]})


async def test_api_tags_lists_every_model(serve, engines):
    sglang, ollama, vllm = await engines(), await engines(), await engines()
    sglang.routes["/api/tags"] = tags("org/big")
    ollama.routes["/api/tags"] = tags("another:1b", "small:latest")
    models = {
        "big": {"urls": sglang.url, "aliases": "chat"},
        "small": {"urls": ollama.url},
        "plain": {"urls": vllm.url},
    }
    front = await serve(models=models)
    listed = (await front.ask("/api/tags")).json["models"]
    assert [(card["name"], card["model"], card["size"]) for card in listed] == [
        ("big", "big", len("org/big")),
        ("chat", "chat", len("org/big")),
        ("small", "small", len("small:latest")),
        ("plain", "plain", 0),
    ]
    cards = (await front.ask("/v1/models")).json["data"]
    assert [card["id"] for card in cards] == [card["name"] for card in listed]

    vllm.routes["/v1/models"] = ollama.routes["/api/tags"] = answer({"error": "no"}, 401)
    assert [card["name"] for card in (await front.ask("/api/tags")).json["models"]] == [
        "big",
        "chat",
    ]
    sglang.routes["/api/tags"] = answer({"error": "no"}, 401)
    assert (await front.ask("/api/tags")).status == 401


@pytest.mark.parametrize("subroute", ["input_tokens", "compact", "render", "not_invented_yet"])
async def test_a_fixed_subroute_of_responses_is_no_id(serve, engines, subroute):
    first, second = await engines("first"), await engines("second")
    first.routes[f"/v1/responses/{subroute}"] = answer()  # would claim it, if it were asked
    front = await serve(models={"first": {"urls": first.url}, "second": {"urls": second.url}})
    for body, reached in (({"model": "second"}, "second"), ({}, "first")):
        assert (await front.ask(f"/v1/responses/{subroute}", body)).json == {"from": reached}
    assert not [p for p in first.probes + second.probes if "responses" in p.target]
    assert await front.metric("spectre_requests_total", route="/v1/responses/{id}") == 0


async def test_counting_tokens_after_a_response_reaches_the_replica_that_stores_it(serve, engines):
    pool = [await engines(name) for name in "abc"]
    pool[2].routes["/v1/responses/resp_1"] = answer()
    front = await serve(models={"big": {"urls": [each.url for each in pool]}})
    for _ in range(6):
        got = await front.ask("/v1/responses/input_tokens", {"previous_response_id": "resp_1"})
        assert got.json == {"from": "c"}
