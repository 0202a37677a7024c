import pytest

from spectre.gateway.proxy import budget
from tests.proxy.scripted import STREAM, answer, chunk, request, until


async def test_the_default_body_limit_is_64_mb(front, engine):
    body = b'{"prompt": "%b"}' % (b"x" * ((64 << 20) - 14))
    assert (await front.ask(body=body)).status == 200
    assert engine.seen[0].body == body
    headers = {"Content-Length": len(body) + 1, "Expect": "100-continue"}
    assert (await front.ask(method="POST", headers=headers)).error == (413, "body_too_large")


async def test_a_large_body_is_refused_whether_sent_whole_or_in_chunks(serve, engine):
    front = await serve(models={"big": {"urls": engine.url}}, limits={"body": "1KB"})
    for size in (1025, 8 << 20):
        assert (await front.ask(body=bytes(size))).error == (413, "body_too_large")
    client = await front.begin(method="POST", headers={"Transfer-Encoding": "chunked"})
    await client.send(chunk(bytes(1000)) * 2)
    assert (await client.message()).error == (413, "body_too_large")
    assert not engine.seen


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/", {"A": "b" * 70_000}),
        ("/", {f"A{n}": "b" * 1000 for n in range(70)}),
        ("/", {f"A{n}": "b" for n in range(300)}),
        ("/" + "a" * 70_000, {}),
    ],
    ids=["long", "sum", "many", "path"],
)
async def test_large_headers_are_a_431(front, engine, path, headers):
    assert (await front.ask(path, headers=headers)).error == (431, "headers_too_large")
    assert (await front.ask(headers={"Cookie": "c" * 60_000})).status == 200
    assert len(engine.seen) == 1


@pytest.mark.parametrize(
    "first", [{"body": bytes(200_000)}, {"method": "OPTIONS", "headers": {"Max-Forwards": 0}}]
)
async def test_endless_headers_are_refused_before_they_end(front, first):
    client = await front.begin(**first)
    assert (await client.message()).status in (200, 204)
    await client.send(request(headers={f"A{n}": "b" * 30_000 for n in range(3)})[:-2])
    assert (await client.message()).error == (431, "headers_too_large")


async def test_too_many_open_requests_are_a_429_but_probes_pass(serve, engine):
    front = await serve(models={"big": {"urls": engine.url}}, limits={"requests": 2})
    engine.reply = None
    clients = [await front.begin(body={}) for _ in range(2)]
    held = [await engine.next() for _ in clients]
    refused = await front.ask(body={})
    assert (refused.error, refused.get("retry-after")) == ((429, "too_many_requests"), "1")
    assert (await front.ask("/spectre/ready")).status == 200
    engine.reply = answer()
    await held[0].send(answer(headers=b"Connection: close\r\n"))
    await until(lambda: front.gateway.proxy.budget.requests == 1)
    assert (await front.ask(body={})).status == 200


async def test_bodies_count_against_the_total_until_their_answers_begin(serve, engine):
    limits = {"body": "1MB", "buffered": "1.5MB"}
    front = await serve(models={"big": {"urls": engine.url}}, limits=limits)
    await front.begin(method="POST", headers={"Content-Length": 1 << 20})  # only promised
    engine.reply = None
    client = await front.begin(body=bytes(1 << 20))
    held = await engine.next()
    engine.reply = answer()
    assert (await front.ask(body=bytes(1 << 20))).error == (429, "too_many_bytes")
    await held.send(STREAM)
    await client.head()
    assert (await front.ask(body=bytes(1 << 20))).status == 200


async def test_an_upload_that_stops_is_a_408(front, monkeypatch):
    monkeypatch.setattr(budget, "BODY_SILENCE_SECONDS", 0.05)
    got = await front.ask(method="POST", headers={"Content-Length": 10})
    assert got.error == (408, "body_timeout")
