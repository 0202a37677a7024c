import asyncio
import gzip
import random

import aiohttp
import pytest
from aiohttp import web

from tests.proxy.scripted import END, STREAM, answer, chunk, request, until

ODD_JSON = '{ "z":1.10,"model":"big", "unknown":{"b":[],"a":"\\u00e9é"},"z":1e400 }\n'.encode()
NOISE = random.Random(0).randbytes(3 << 20)


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v1/chat/completions", ODD_JSON),
        ("POST", "/v1/embeddings?a=%2f&a=b+c&&%zz", b'{"input": NaN}'),
        ("PUT", "/generate", b"not json \xff"),
        ("POST", "/v1/audio/transcriptions", NOISE),
        ("PATCH", "/new/Route%2Fof%20a//later/engine/", b""),
        ("GET", "/model_info", b"a body"),
        ("DELETE", "/v1/files/1", None),
        ("OPTIONS", "/v1/messages", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_request_and_answer_pass_byte_for_byte(front, engine, method, path, body):
    engine.reply = answer((body or b"")[::-1], status=418)
    got = await front.ask(path, body, method=method)
    [seen] = engine.seen
    assert seen.line == f"{method} {path} HTTP/1.1".encode()
    assert seen.body == (body or b"")
    assert seen.get("content-length") == (None if body is None else str(len(body)))
    assert (got.line, got.body) == (b"HTTP/1.1 418 X", (body or b"")[::-1])


async def test_headers_keep_their_order_spelling_and_repeats(front, engine):
    sent = [("X-b", "1"), ("traceparent", "00-ab"), ("x-B", "caf\xe9"), ("X-Request-Id", "r")]
    engine.reply = answer(headers=b"Set-Cookie: a=1\r\nx-request-ID: r\r\nSet-Cookie: b=\xe9\r\n")
    got = await front.ask(headers=sent)
    assert engine.seen[0].headers == [
        (b"Host", f"127.0.0.1:{engine.port}".encode()),
        *((name.encode(), value.encode("latin-1")) for name, value in sent),
        (b"Via", b"1.1 spectre"),
        (b"X-Forwarded-For", b"127.0.0.1"),
        (b"X-Forwarded-Proto", b"http"),
        (b"X-Forwarded-Host", b"front"),
    ]
    assert got.headers == [
        (b"Set-Cookie", b"a=1"),
        (b"x-request-ID", b"r"),
        (b"Set-Cookie", b"b=\xe9"),
        (b"Content-Length", b"2"),
    ]
    await front.ask()
    assert engine.seen[1].get("cookie") is None


async def test_hop_by_hop_headers_stop_and_forwarding_headers_grow(front, engine):
    hops = {"Connection": "X-Hop, keep-alive", "X-Hop": "1", "Keep-Alive": "5", "TE": "trailers"}
    hops["Proxy-Authorization"] = "Basic x"
    engine.reply = answer(headers=b"Connection: X-Hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\n")
    earlier = {"Via": "1.0 edge", "X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "https"}
    got = await front.ask(headers=hops | earlier)
    [seen] = engine.seen
    assert not [name for name in hops if seen.get(name.lower())]
    assert seen.all("via") == ["1.0 edge", "1.1 spectre"]
    assert seen.all("x-forwarded-for") == ["192.0.2.1, 127.0.0.1"]
    assert seen.all("x-forwarded-proto") == ["https"]
    assert got.headers == [(b"Content-Length", b"2")]


async def test_max_forwards_counts_down_and_a_loop_ends(front, engine):
    await front.ask(method="OPTIONS", headers={"Max-Forwards": "2"})
    assert (await front.ask(method="OPTIONS", headers={"Max-Forwards": "0"})).status == 204
    assert [seen.get("max-forwards") for seen in engine.seen] == ["1"]
    await front.reload(models={"big": {"urls": front.port}})
    assert (await front.ask()).error == (508, "loop")


async def test_compressed_bodies_stay_compressed_and_are_routed(serve, pair, tail):
    front = await serve(models=pair)
    packed = gzip.compress(b'{"model": "small"}')
    tail.reply = answer(packed, headers=b"Content-Encoding: gzip\r\n")
    got = await front.ask(body=packed, headers={"Content-Encoding": "gzip"})
    for message in (tail.seen[0], got):
        assert (message.body, message.get("content-encoding")) == (packed, "gzip")


async def test_a_chunked_upload_after_100_continue_arrives_with_its_length(front, engine):
    headers = {"Transfer-Encoding": "chunked", "Expect": "100-continue"}
    client = await front.begin(method="POST", headers=headers)
    assert (await client.head()).status == 100
    await client.send(chunk(b"ab") + chunk(NOISE) + END)
    assert (await client.message()).status == 200
    [seen] = engine.seen
    assert (seen.body, seen.get("transfer-encoding"), seen.get("expect")) == (
        b"ab" + NOISE,
        None,
        None,
    )


async def test_redirects_are_not_followed_and_do_not_lead_round_the_gateway(front, engine):
    for location, expected in [
        (f"{engine.url}/v1/completions?a", "/v1/completions?a"),
        (f"{engine.url}//example.org/", "/example.org/"),
        ("https://example.org/x", "https://example.org/x"),
    ]:
        engine.reply = answer(status=307, headers=f"Location: {location}\r\n".encode())
        got = await front.ask("/v1/completions/", {})
        assert (got.status, got.get("location")) == (307, expected)
    assert len(engine.seen) == 3


async def test_each_piece_arrives_before_the_next_is_sent(front, engine):
    engine.reply = None
    client = await front.begin(body={})
    upstream = await engine.next()
    await upstream.send(STREAM)
    assert (await client.head()).get("content-type") == "text/event-stream"
    for piece in (b"data: \xf0\x9f", b"\x99\x82\n", b"\n", b"data: " + NOISE):
        sending = asyncio.create_task(upstream.send(chunk(piece)))
        assert await client.chunk() == piece
        await sending
    await upstream.send(END)
    assert await client.chunk() == b""


async def test_an_answer_that_comes_a_byte_at_a_time(front, engine):
    engine.reply = None
    client = await front.begin(body={})
    upstream = await engine.next()
    body = b"3;ext=1\r\nabc\r\n0\r\nTrailer: kept\r\n\r\n"
    for byte in b"HTTP/1.1 103 Early Hints\r\n\r\n" + STREAM + body:
        await upstream.send(bytes([byte]))
        await asyncio.sleep(0.001)
    assert (await client.head()).status == 200
    assert await client.reader.readexactly(len(body)) == body
    await front.idle()


async def test_one_connection_serves_pipelined_requests_of_every_framing(front, engine):
    replies = {
        "/head": b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n",
        "/empty": b"HTTP/1.1 204 No Content\r\n\r\n",
        "/stream": STREAM + chunk(b"s") + END,
        "/sized": answer(b"abc"),
    }
    engine.reply = lambda seen: replies[seen.target]
    client = await front.connect()
    await client.send(request("/head", method="HEAD") + b"".join(map(request, [*replies][1:])))
    assert (await client.head()).get("content-length") == "99"
    assert [(await client.message()).body for _ in range(3)] == [b"", b"s", b"abc"]
    assert sum(each.request in engine.seen for each in engine.connections) == 1


async def test_bytes_after_an_answer_reach_no_client(front, engine):
    engine.reply = answer(b"first") + answer(b"stray")
    client = await front.begin()
    assert (await client.message()).body == b"first"
    engine.reply = answer(b"second")
    await client.send(request())
    assert (await client.message()).body == b"second"


async def test_an_http_1_0_client_gets_a_stream_without_chunks(front, engine):
    engine.reply = STREAM + chunk(b"a") + chunk(b"b") + END
    client = await front.begin(body={}, version="1.0")
    assert (await client.head()).get("transfer-encoding") is None
    assert await client.rest() == b"ab"


async def test_an_answer_that_ends_with_its_connection(front, engine):
    engine.reply = None
    client = await front.begin()
    upstream = await engine.next()
    await upstream.send(b"HTTP/1.0 200 OK\r\n\r\nall of it")
    upstream.writer.close()
    assert (await client.message()).body == b"all of it"


async def test_there_is_no_limit_of_100_connections(front, engine):
    engine.reply = None
    clients = [await front.begin(body={}) for _ in range(250)]
    for upstream in [await engine.next() for _ in clients]:
        await upstream.send(answer())
    assert {(await client.message()).status for client in clients} == {200}


async def test_an_offer_of_h2c_is_dropped_and_the_request_served(front, engine):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    assert (await front.ask(body=b"{ }", headers=offer)).status == 200
    [seen] = engine.seen
    assert (seen.body, seen.get("upgrade"), seen.get("http2-settings")) == (b"{ }", None, None)


async def test_a_websocket_passes_both_ways_with_its_subprotocol_and_close_code(serve, engine):
    async def echo(request):
        socket = web.WebSocketResponse(protocols=["realtime"], max_msg_size=0)
        if not socket.can_prepare(request):
            return web.Response()
        await socket.prepare(request)
        async for message in socket:
            if message.data == "bye":
                await socket.close(code=4321)
            else:
                await socket.send_bytes(message.data[::-1])
        return socket

    runner = web.ServerRunner(web.Server(echo))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    front = await serve(
        models={"big": {"urls": engine.url}, "ear": {"urls": runner.addresses[0][1]}}
    )
    url = f"ws://127.0.0.1:{front.port}/v1/realtime?model=ear"
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(url, protocols=["realtime"], compress=15, max_msg_size=0) as socket,
    ):
        assert socket.protocol == "realtime"
        for payload in (b"ab", NOISE):
            await socket.send_bytes(payload)
            assert await socket.receive_bytes() == payload[::-1]
        await socket.send_str("bye")
        assert (await socket.receive()).data == 4321
    await front.idle()
    await runner.cleanup()


async def test_a_declined_upgrade_opens_no_tunnel(front, engine):
    engine.reply = answer(status=403)
    client = await front.connect()
    upgrade = request("/v1/realtime", headers={"Connection": "Upgrade", "Upgrade": "websocket"})
    await client.send(upgrade + request("/verify_tokens", b"{}"))
    got = await client.message()
    assert (got.status, got.get("connection")) == (403, "close")
    assert await client.rest() == b""
    await until(lambda: engine.seen)
    assert [seen.target for seen in engine.seen] == ["/v1/realtime"]
