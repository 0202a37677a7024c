"""Opened admin routes that act on a whole pool."""

import errno
import os

import aiohttp
import pytest

from spectre.gateway.proxy import broadcast
from tests.proxy.scripted import END, STREAM, answer, chunk, until

FAILED = (502, "replicas_failed")


@pytest.fixture
async def pool(engines):
    return [await engines(name) for name in "abc"]


@pytest.fixture
async def front(serve, pool, tail):
    models = {"big": {"urls": [each.url for each in pool]}, "small": {"urls": tail.url}}
    return await serve(models=models, open_routes=["/abort_request", "/flush_cache", "/api/pull"])


async def test_every_replica_of_the_model_gets_the_clients_request(front, pool, tail):
    sent = {"Authorization": "Bearer own", "Content-Type": "application/json", "X-Request-Id": "7"}
    for each in pool:
        each.reply = answer(b"done", 200, b"Content-Type: text/plain\r\nVary: Origin\r\n")
    got = await front.ask("/abort_request?timeout=1.5", b'{"rid":  "r1"}', sent)
    assert (got.status, got.body) == (200, b"done")
    assert (got.get("content-type"), got.get("vary")) == ("text/plain", "Origin")
    for each in pool:
        [seen] = each.seen
        assert (seen.target, seen.body) == ("/abort_request?timeout=1.5", b'{"rid":  "r1"}')
        assert {name: seen.get(name.lower()) for name in sent} == sent
        assert seen.get("host") == f"127.0.0.1:{each.port}"
    assert not tail.seen
    assert (await front.ask("/flush_cache?model=small")).json == {"from": "tail"}
    assert await front.metric("spectre_requests_total", route="admin", status="200") == 2


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (answer(b"Flush cache failed.\n", 400), "400 Flush cache failed."),
        (answer(b"", 500), "500"),
        (answer(b"", 307, b"Location: /elsewhere\r\n"), "307"),
        (answer({"success": False}), '200 {"success": false}'),
        (STREAM + chunk(b'{"status": "a"}\n{"error": "b"}\n') + END, '200 {"error": "b"}'),
        (answer(bytes(2 << 20)), "its answer is over"),
        (b"nonsense\r\n\r\n", ""),
    ],
    ids=range(7),
)
async def test_one_failure_is_reported_with_its_replica(front, pool, reply, said):
    pool[1].reply = reply
    got = await front.ask("/flush_cache", b"")
    assert got.error == FAILED
    message = got.json["error"]["message"]
    assert message.startswith(f"it failed on 1 of 3 replicas: {pool[1].url}: ") and said in message
    assert [len(each.seen) for each in pool] == [1, 1, 1]


async def test_an_ejected_replica_is_still_tried_and_reported(front, pool):
    pool[0].routes["/ready"] = answer(status=503)
    pool[2].stop()
    for index in (0, 2):
        front.replicas("big")[index].eject("a test")
    got = await front.ask("/flush_cache")
    assert got.error == FAILED
    assert got.json["error"]["message"].endswith(
        f"1 of 3 replicas: {pool[2].url}: connection refused"
    )
    assert [len(each.seen) for each in pool] == [1, 1, 0]


async def test_the_gateways_own_shortage_is_not_taken_for_an_engines_answer(
    front, pool, tail, monkeypatch
):
    connect = aiohttp.TCPConnector.connect

    async def short_of_descriptors(self, request, *args, **kwargs):
        if request.url.port in (pool[1].port, tail.port) and "Via" in request.headers:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return await connect(self, request, *args, **kwargs)

    monkeypatch.setattr(aiohttp.TCPConnector, "connect", short_of_descriptors)
    got = await front.ask("/flush_cache")
    assert got.error == FAILED
    assert f"1 of 3 replicas: {pool[1].url}: the gateway is" in got.json["error"]["message"]
    for path in ("/v1/models", "/v1/responses/resp_1"):
        assert (await front.ask(path)).error == (503, "gateway_overloaded")


async def test_a_refusal_by_all_is_the_engines_own(front, pool):
    for each in pool:
        each.reply = answer({"error": "Unauthorized"}, 401)
    got = await front.ask("/flush_cache")
    assert (got.status, got.json) == (401, {"error": "Unauthorized"})
    pool[2].reply = answer(status=400)
    assert (await front.ask("/flush_cache")).error == FAILED


async def test_a_long_stream_of_progress_is_read_to_its_end(front, pool, monkeypatch):
    monkeypatch.setattr(broadcast, "_MAX_KEPT", 1000)
    progress = chunk(b'{"status": "pulling"}\n' * 20_000)
    for each in pool:
        each.reply = STREAM + progress + chunk(b'{"status": "success"}\n') + END
    got = await front.ask("/api/pull", {})
    assert got.status == 200 and len(got.body) <= 1000
    assert got.body.endswith(b'{"status": "success"}\n') and got.body.startswith(b'{"status"')


async def test_the_replicas_are_asked_at_once_and_let_go_when_the_client_leaves(front, pool):
    for each in pool:
        each.reply = None
    client = await front.begin("/flush_cache")
    held = [await each.next() for each in pool]
    client.close()
    for connection in held:
        await connection.closed()
    await until(lambda: not front.gateway.proxy.budget.requests)
