"""Clients that leave, and engines that break, stall or come back."""

import asyncio
import contextlib

import pytest

from benchmarks.harness.servers import free_port
from spectre.gateway.proxy import client as client_module
from spectre.gateway.proxy import replica, upstream
from tests.proxy.scripted import END, STREAM, answer, chunk, until

PIECE = chunk(bytes(1 << 16))


async def flood(connection, piece=PIECE):
    """Writes until the peer has stopped reading, and returns the number of pieces."""
    for count in range(1, 2000):
        connection.writer.write(piece)
        for _ in range(20):  # many short waits, so that one pause of the machine is no stall
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(connection.writer.drain(), 0.01)
                break
        else:
            return count
    raise AssertionError("the gateway took 128 MB that nobody reads")


@pytest.mark.parametrize("sent", [b"", STREAM, STREAM + chunk(b"data: 1\n\n")], ids=len)
async def test_a_disconnect_reaches_the_engine(front, engine, sent):
    engine.reply = None
    client = await front.begin(body={})
    held = await engine.next()
    if sent:
        await held.send(sent)
        await client.head()
    client.close()
    await held.closed()
    await front.idle()
    assert await front.metric("spectre_requests_total", status="200" if sent else "499") == 1
    assert await front.metric("spectre_requests_in_flight") == 0
    assert front.replicas()[0].healthy


async def test_half_an_upload_reaches_no_engine(front, engine):
    client = await front.begin(method="POST", headers={"Content-Length": 1000})
    await client.send(b"{" * 500)
    await until(lambda: front.gateway.proxy.budget.buffered == 500)
    client.close()
    await front.idle()
    assert not engine.seen


@pytest.mark.parametrize(
    ("version", "sent", "error"),
    [
        ("1.1", STREAM + chunk(b"data: 1\n\n"), asyncio.IncompleteReadError),
        ("1.1", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf", asyncio.IncompleteReadError),
        ("1.0", STREAM + chunk(b"data: 1\n\n"), ConnectionResetError),
    ],
    ids=["chunked", "sized", "http-1.0"],
)
async def test_a_cut_answer_is_an_error_and_is_not_repeated(serve, engines, version, sent, error):
    both = [await engines(), await engines()]
    front = await serve(models={"big": {"urls": [each.url for each in both]}})
    for each in both:
        each.reply = None
    client = await front.begin(body={}, version=version)
    held = await (await until(lambda: [each for each in both if each.seen]))[0].next()
    await held.send(sent)
    held.writer.close()
    with pytest.raises(error):
        await client.message()
        await client.rest()
    assert sum(len(each.seen) for each in both) == 1
    assert await front.metric("spectre_answers_cut_total", model="big") == 1


async def test_broken_chunks_cut_the_answer(front, engine):
    engine.reply = None
    client = await front.begin(body={})
    held = await engine.next()
    await held.send(STREAM)
    await client.head()
    await held.send(b"zz\r\n" + END)
    assert await client.rest() == b""


@pytest.mark.parametrize("reused", [False, True])
async def test_a_request_that_the_engine_has_read_is_not_sent_again(front, engine, reused):
    if reused:
        await front.ask(body={})
    engine.reply = None
    client = await front.begin(body={})
    (await engine.next()).writer.close()
    assert (await client.message()).error == (502, "engine_failed")
    assert len(engine.seen) == 1 + reused


async def test_an_idle_connection_closed_as_it_is_reused_gives_no_502(front, engine, monkeypatch):
    await front.ask(body={})
    reuse = upstream.Pool.reuse

    def reuse_and_lose(pool):
        taken = reuse(pool)
        # The engine's FIN is now in our socket, where the event loop has not seen it yet.
        for connection in engine.connections:
            connection.close()
        return taken

    monkeypatch.setattr(upstream.Pool, "reuse", reuse_and_lose)
    assert (await front.ask(body={"n": 2})).status == 200
    assert [seen.json for seen in engine.seen] == [{}, {"n": 2}]
    assert await front.metric("spectre_retries_total") == 1


@pytest.mark.parametrize(
    "reply",
    [
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        b"HTTP/1.1 200 OK\r\nA: b\nSet-Cookie: c\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nA: " + b"b" * 300_000,
        b"HTTP/1.1 101 Switching Protocols\r\n\r\n",
        STREAM + b"-1\r\n",
    ],
    ids=range(6),
)
async def test_an_answer_that_is_not_http_is_a_502(front, engine, reply):
    engine.reply = reply
    assert (await front.ask(body={})).error == (502, "engine_failed")


@pytest.mark.parametrize(
    "sent",
    [
        b"\x16\x03\x01 a TLS hello\r\n\r\n",
        b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"GET / HTTP/1.1\r\nHost: a\r\nA: b\rx-spectre-tag: c\r\n\r\n",
    ],
    ids=range(4),
)
async def test_a_request_that_is_not_http_is_a_400(front, engine, sent):
    client = await front.connect()
    await client.send(sent)
    assert (await client.message()).error == (400, "invalid_http")
    assert not engine.seen


@pytest.mark.parametrize("status", [400, 429, 500, 503])
async def test_an_engines_errors_pass_once_and_eject_nothing(front, engine, status):
    engine.reply = answer(b"its own words", status)
    for _ in range(20):
        got = await front.ask(body={})
        assert (got.status, got.body) == (status, b"its own words")
    assert len(engine.seen) == 20
    assert await front.metric("spectre_ejections_total") == 0


async def test_a_slow_reader_slows_the_engine_and_loses_nothing(front, engine):
    engine.reply = None
    client = await front.begin(body={})
    held = await engine.next()
    await held.send(STREAM)
    pieces = await flood(held)
    assert 0 < front.gateway.proxy.budget.buffered < 400_000
    held.writer.write(END)
    assert len((await client.message()).body) == pieces << 16


@pytest.mark.parametrize("how", ["half-close", "stall"])
async def test_a_reader_that_has_stopped_for_good_is_dropped(front, engine, monkeypatch, how):
    monkeypatch.setattr(client_module, "STALL_SECONDS", 0.5 if how == "stall" else 600)
    engine.reply = None
    client = await front.begin(body={})
    held = await engine.next()
    await held.send(STREAM)
    with contextlib.suppress(ConnectionError):
        await flood(held)
    if how == "half-close":
        client.writer.write_eof()
    await held.closed()
    await front.idle()


async def test_a_websocket_to_a_slow_engine_is_held_back(front, engine):
    engine.reply = None
    client = await front.begin(headers={"Connection": "Upgrade", "Upgrade": "websocket"})
    held = await engine.next()
    await held.send(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n")
    await client.head()
    size = await flood(client) * len(PIECE)
    assert len(await asyncio.wait_for(held.reader.readexactly(size), 10)) == size


async def test_an_engine_may_start_late_and_restart(serve, engines):
    port = free_port()
    front = await serve(wait=False, models={"big": {"urls": port}})
    assert (await front.ask("/spectre/live")).status == 200
    for _ in range(2):
        refused = await front.ask(body={})
        assert (refused.error, refused.get("retry-after")) == ((503, "engine_unavailable"), "1")
        assert (await front.ask("/spectre/ready")).error == (503, "not_ready")
        engine = await engines(port=port)
        assert (await front.ask(body={})).status == 200  # before any health check
        await front.healthy()
        assert (await front.ask("/spectre/ready")).status == 200
        engine.stop()


async def test_a_dead_replica_costs_no_request_and_returns(serve, engines):
    first, second = await engines("first"), await engines("second")
    front = await serve(models={"big": {"urls": [first.url, second.url]}})
    first.stop()
    assert {(await front.ask(body={})).json["from"] for _ in range(30)} == {"second"}
    assert await front.metric("spectre_ejections_total") == 1
    [down, _] = (await front.ask("/spectre/status")).json["models"]["big"]["replicas"]
    assert (down["healthy"], down["problem"]) == (False, "connection refused")
    await first.start()
    await front.healthy()
    assert {(await front.ask(body={})).json["from"] for _ in range(30)} == {"first", "second"}


@pytest.mark.parametrize("ready", [answer(status=503), None], ids=["503", "frozen"])
async def test_a_failed_health_check_ejects_but_cuts_no_stream(serve, engines, monkeypatch, ready):
    monkeypatch.setattr(replica, "CHECK_SECONDS", 0.02)
    monkeypatch.setattr(replica, "CHECK_TIMEOUT_SECONDS", 1)
    sick, well = await engines("sick"), await engines("well")
    front = await serve(models={"big": {"urls": sick.url}})
    sick.reply = None
    client = await front.begin(body={})
    held = await sick.next()
    await front.reload(models={"big": {"urls": [sick.url, well.url]}})
    sick.routes["/ready"] = ready
    await until(lambda: [each.healthy for each in front.replicas()] == [False, True])
    monkeypatch.setattr(replica, "CHECK_TIMEOUT_SECONDS", 600)  # no stall ejects the other one
    await held.send(answer(b"late"))
    assert (await client.message()).body == b"late"
    assert {(await front.ask(body={})).json["from"] for _ in range(20)} == {"well"}
    assert "/health" not in [probe.target for probe in sick.probes]


async def test_an_engine_without_ready_is_judged_by_health(serve, engine):
    del engine.routes["/ready"]
    engine.routes["/health"] = answer(status=503)
    front = await serve(wait=False, models={"big": {"urls": engine.url}})
    await until(lambda: front.replicas()[0].problem == "/health answers 503")
    engine.routes["/health"] = answer()
    await front.healthy()
