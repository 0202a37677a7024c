"""A body goes to the model that an engine's parser would read in it, or is refused with a cause."""

import asyncio
import gzip
import json
import random
import zlib
from types import SimpleNamespace

import pytest
import zstandard
from multidict import CIMultiDict

from spectre.gateway.config.schema import Limits
from spectre.gateway.proxy import relay, routing_fields, windows
from spectre.gateway.proxy.budget import Budget, Upload
from spectre.gateway.proxy.errors import GatewayError
from spectre.gateway.proxy.json_scanner import MAX_DEPTH
from spectre.gateway.proxy.metrics import Metrics
from spectre.gateway.proxy.routing_fields import RoutingReader
from tests.proxy.scripted import answer, request

MB = 1 << 20
BUDGET = Budget(Limits(), Metrics())
GZIP = {"Content-Encoding": "gzip"}
ZSTD = {"x-body-compressed": "zstd"}
FORM = {"Content-Type": "multipart/form-data; boundary=X"}
FILE = 'name="file"; filename="a.wav"', random.Random(0).randbytes(100_000)
MODEL = 'name="model"', b"second"


def naming_second(value):
    return b'{"t": %b, "model": "second"}' % value


def text(size, end=b""):
    return b'"%b%b"' % (b"x" * size, end)


def nested(depth):
    return naming_second(b"[" * (depth - 1) + b"]" * (depth - 1))


def form(*parts):
    part = b"--X\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n"
    return b"".join(part % (name.encode(), value) for name, value in parts) + b"--X--\r\n"


@pytest.fixture
async def two(serve, engines):
    first, second = await engines("first"), await engines("second")
    front = await serve(models={"first": {"urls": first.url}, "second": {"urls": second.url}})
    return front, first, second


SMALL = naming_second(b"0")
READABLE = {
    "lone surrogate": lambda: (naming_second(text(5 * MB, rb"\ud83d")), {}),
    "-Infinity": lambda: (naming_second(b"[-Infinity, %b]" % text(5 * MB)), {}),
    "gzip of 20 MB": lambda: (gzip.compress(naming_second(text(20 * MB)), 1), GZIP),
    "gzip of arrays": lambda: (gzip.compress(naming_second(b"[%bNaN]" % (b"[]," * MB)), 1), GZIP),
    "gzip in members": lambda: (gzip.compress(SMALL[:9]) + gzip.compress(SMALL[9:]), GZIP),
    "deflate": lambda: (zlib.compress(SMALL), {"Content-Encoding": "identity, Deflate"}),
    "zstd": lambda: (zstandard.compress(naming_second(text(5 * MB))), ZSTD),
    "zstd in frames": lambda: (zstandard.compress(SMALL[:9]) + zstandard.compress(SMALL[9:]), ZSTD),
    "utf-16": lambda: (naming_second(text(3 * MB)).decode().encode("utf-16"), {}),
    "nested to the limit": lambda: (nested(MAX_DEPTH), {}),
    "many fields": lambda: (naming_second(b'0, "model": "first", "a": ' * 20_000 + b"0"), {}),
    "spaces": lambda: (b'%b{"model"%b:%b"second"%b}' % ((b" " * 100_000,) * 4), {}),
    "5,000 digits": lambda: (naming_second(b"[NaN, %b]" % (b"1" * 5000)), {}),
    "JSON called a form": lambda: (naming_second(b"NaN"), FORM),
    "between two files": lambda: (form(FILE, MODEL, FILE), FORM),
    "form with two": lambda: (form(("name=model", b"first"), FILE, MODEL), FORM),
    "form in a file": lambda: (
        form(MODEL, (FILE[0], form(("name=model", b"first")).replace(b"--X", b"--Y"))),
        FORM,
    ),
    "form after a preamble": lambda: (b'{"a"\r\n' + form(('x=";"; NAME=model', b"second")), FORM),
    "gzip of a form": lambda: (gzip.compress(form(FILE, MODEL)), FORM | GZIP),
    "urlencoded": lambda: (
        b"model=first&a=%b&mod%%65l=s%%65cond" % (b"x" * 100_000),
        {"Content-Type": "application/x-www-form-urlencoded"},
    ),
}


@pytest.mark.parametrize("case", READABLE)
async def test_a_body_reaches_the_model_that_it_names(two, case):
    front, _, second = two
    body, headers = READABLE[case]()
    assert (await front.ask(body=body, headers=headers)).json == {"from": "second"}
    assert second.seen[0].body == body


@pytest.mark.parametrize(
    "body", [{"name": "second"}, {"Model": "second"}, {"model": "", "NAME": "second"}], ids=str
)
async def test_on_ollamas_routes_a_body_is_read_as_ollama_reads_it(two, body):
    front, _, _ = two
    assert (await front.ask("/api/show", body=body)).json == {"from": "second"}
    assert (await front.ask("/v1/completions", body=body)).json == {"from": "first"}


UNREADABLE = {
    "nested over the limit": (nested(MAX_DEPTH + 1) + b" " * 200_000, {}, "1024 levels"),
    "nested 2,000 deep": (nested(2000), {}, "1024 levels"),
    "nested without end": (b'{"a":' + b"[" * 100_000, {}, "1024 levels"),
    "brotli": (SMALL, {"Content-Encoding": "br"}, "encoding is 'br'"),
    "gzip twice": (gzip.compress(gzip.compress(SMALL)), [*GZIP.items()] * 2, "'gzip, gzip'"),
    "not gzip": (SMALL, GZIP, "does not inflate"),
    "not zstd": (SMALL, ZSTD, "does not inflate"),
    "gzip cut short": (gzip.compress(SMALL)[:-12], GZIP, "cut short"),
    "zstd cut short": (zstandard.compress(naming_second(text(9000)))[:-3], ZSTD, "cut short"),
    "stray quote": (naming_second(b'"a"b"'), {}, "not valid JSON"),
    "no comma": (b'{"a": 1 "model": "second"}', {}, "not valid JSON"),
    "closed early": (naming_second(b"1}"), {}, "not valid JSON"),
    "single quotes": (b"{'model': 'second'}", {}, "not valid JSON"),
    "bare name": (b'{"model": second}', {}, "not valid JSON"),
    "long name": (b'{"model": "second:%b"}' % (b"a" * 5000), {}, "over 4096 bytes"),
    "long name in a form": (form(("name=model", b"a" * 5000)), FORM, "over 4096 bytes"),
    "other boundary": (form(MODEL).replace(b"--X", b"--Y"), FORM, "form is malformed"),
    "no boundary": (form(MODEL), {"Content-Type": "multipart/form-data"}, "form is malformed"),
    "bare newlines": (form(MODEL).replace(b"\r", b""), FORM, "form is malformed"),
}


@pytest.mark.parametrize("case", UNREADABLE)
async def test_an_unreadable_body_is_refused_with_the_cause(two, case):
    front, first, second = two
    body, headers, cause = UNREADABLE[case]
    got = await front.ask(body=body, headers=headers)
    assert got.error == (400, "unreadable_body")
    assert cause in got.json["error"]["message"]
    assert not first.seen + second.seen


async def test_with_one_model_an_unreadable_body_is_the_engines_to_judge(front, engine):
    for body, headers, _ in UNREADABLE.values():
        assert (await front.ask(body=body, headers=headers)).status == 200
        assert engine.seen[-1].body == body


@pytest.mark.parametrize(("pack", "headers"), [(gzip.compress, GZIP), (zstandard.compress, ZSTD)])
async def test_the_body_limit_holds_for_the_inflated_size(serve, pair, pack, headers):
    front = await serve(models=pair, limits={"body": "1MB"})
    body = b'{"model": "small"}'.rjust(MB)
    assert (await front.ask(body=pack(body), headers=headers)).json == {"from": "tail"}
    got = await front.ask(body=pack(body + b" "), headers=headers)
    assert got.error == (413, "body_too_large")
    assert "inflates" in got.json["error"]["message"]


async def read(body, headers=(), piece=1 << 18, reader=None):
    upload = Upload(BUDGET)
    upload.pieces = [body[at : at + piece] for at in range(0, len(body), piece)]
    upload.size = len(body)
    asked = SimpleNamespace(headers=CIMultiDict(headers), path="/generate")
    return await (reader or RoutingReader()).read(asked, upload)


KEYS = ["model", "model", "priority", "parameters", "messages", "previous_response_id", "a", ""]
LETTERS = [*'"\\\\{}[]:, \n\0é🙂m', "\ud83d", '"model":"x"']
SCALARS = ["NaN", "-Infinity", "1e400", "-0.5", "7", "1073741824", "null", "true"]
ENCODINGS = ["utf-8"] * 6 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"]


def random_json(rand, depth=0):
    """Written by hand: `json.dumps` repeats no key, and escapes in one way only."""

    def space():
        return rand.choice(["", "", " ", "\r\n\t  "])

    def string(content):
        escaped = (
            rand.choice([json.dumps(c, ensure_ascii=False), json.dumps(c)])[1:-1]
            if rand.random() < 0.9 or not c.isascii()
            else f"\\u{ord(c):04X}"
            for c in content
        )
        return f'"{"".join(escaped)}"'

    kind = rand.randrange(5 if depth < 3 else 3) if depth else 4
    if kind < 2:
        return string("".join(rand.choices(LETTERS, k=rand.randrange(6))))
    if kind == 2:
        return rand.choice(SCALARS)
    items = [space() + random_json(rand, depth + 1) + space() for _ in range(rand.randrange(6))]
    if kind == 3:
        return f"[{','.join(items)}]"
    members = (f"{space()}{string(rand.choice(KEYS))}{space()}:{item}" for item in items)
    return f"{{{','.join(members)}{space()}}}"


def as_python_reads(body):
    def name(value):
        return value if isinstance(value, str) and value else None

    fields = json.loads(body)
    inner = fields.get("parameters")
    claims = [fields.get("priority"), inner.get("priority") if isinstance(inner, dict) else None]
    claims = [routing_fields._UNUSABLE if isinstance(c, list | dict) else c for c in claims]
    priorities = tuple(claim for claim in claims if claim is not None)
    return name(fields.get("model")), name(fields.get("previous_response_id")), repr(priorities)


async def test_the_fields_are_those_of_pythons_parser_wherever_the_windows_end(monkeypatch):
    rand = random.Random(0)
    for _ in range(1500):
        body = random_json(rand).encode(rand.choice(ENCODINGS), "surrogatepass")
        monkeypatch.setattr(windows, "WINDOW", rand.choice([4, 5, 7, 16, 61, 4096]))
        usual = await read(body)
        scanned = await read(gzip.compress(body, 1), GZIP, piece=rand.randint(1, 50))
        for got in (usual, scanned):
            fields = got.model, got.previous_response, repr(got.priorities)
            assert fields == as_python_reads(body), body
        assert usual.prefix == scanned.prefix, body


async def test_a_damaged_body_is_read_as_python_reads_it_or_fails_cleanly(monkeypatch):
    rand, refused = random.Random(1), 0
    monkeypatch.setattr(routing_fields, "MAX_AT_ONCE", 0)
    for _ in range(1500):
        body = bytearray(random_json(rand).encode(errors="surrogatepass"))
        at = rand.randrange(1, len(body))
        body[at : at + rand.randrange(3)] = rand.choice(
            [b"", *(b"%c" % c for c in b'"\\{}[],:\xff')]
        )
        monkeypatch.setattr(windows, "WINDOW", rand.choice([4, 7, 4096]))
        try:
            got = await read(bytes(body))
        except GatewayError:
            refused += 1
            with pytest.raises(ValueError):
                json.loads(body)
            continue
        try:
            assert got.model == as_python_reads(body)[0], body
        except ValueError:
            continue  # which its engine will say
    assert 100 < refused < 1400


async def test_a_long_body_keeps_its_prefix_its_prediction_and_an_inner_priority():
    messages = json.dumps([{"role": "user", "content": "é" * 100_000}])
    fields = {
        "prediction": {"content": "p" * 100_000},
        "parameters": {"a": "x" * MB, "priority": 3},
    }
    got = await read(f'{{"messages": {messages}, {json.dumps(fields)[1:]}'.encode())
    assert got.prefix == messages.encode()[: routing_fields.MAX_PREFIX]
    assert (got.prediction, got.priorities) == ("p" * 100_000, (3,))
    tiny_until_its_end = b'{"priority": 0.%b1e200020}' % (b"0" * 200_000)
    assert (await read(tiny_until_its_end)).priorities == (routing_fields._UNUSABLE,)


async def count_turns(counts):
    while True:
        await asyncio.sleep(0)
        counts.append(0)


@pytest.mark.parametrize("case", ["lone surrogate", "gzip of arrays", "zstd", "between two files"])
async def test_bodies_share_one_window_in_each_turn_of_the_loop(two, monkeypatch, case):
    """With no time for a second window, so that the test counts and does not time."""
    front, _, _ = two
    monkeypatch.setattr(routing_fields, "TURN_SECONDS", 0)
    feed, fed = routing_fields._Scan.feed, [0]

    def counted(scan, window):
        fed[-1] += len(window)
        feed(scan, window)

    monkeypatch.setattr(routing_fields._Scan, "feed", counted)
    body, headers = READABLE[case]()
    counting = asyncio.create_task(count_turns(fed))
    answers = await asyncio.gather(*(front.ask(body=body, headers=headers) for _ in range(3)))
    counting.cancel()
    assert [got.json["from"] for got in answers] == ["second"] * 3
    assert max(fed) == windows.WINDOW


async def test_small_bodies_take_turns_too(monkeypatch):
    monkeypatch.setattr(routing_fields, "TURN_SECONDS", 0)
    fast_path, taken, reader = routing_fields._read_strict_json, [0], RoutingReader()

    def counted(body):
        taken[-1] += 1
        return fast_path(body)

    monkeypatch.setattr(routing_fields, "_read_strict_json", counted)
    counting = asyncio.create_task(count_turns(taken))
    await asyncio.gather(*(read(SMALL, reader=reader) for _ in range(20)))
    counting.cancel()
    assert sum(taken) == 20 and max(taken) <= 2  # the count may turn over between two


async def test_few_bodies_inflate_at_once_and_cost_others_no_budget(monkeypatch):
    monkeypatch.setattr(routing_fields, "TURN_SECONDS", 0)
    inflate, open_now, reader = windows._zstd, [0], RoutingReader()

    def counted(pieces):
        open_now.append(open_now[-1] + 1)
        yield from inflate(pieces)
        assert not BUDGET.buffered
        open_now.append(open_now[-1] - 1)

    monkeypatch.setattr(windows, "_zstd", counted)
    body = zstandard.compress(naming_second(text(100_000)))
    found = await asyncio.gather(*(read(body, ZSTD, reader=reader) for _ in range(20)))
    assert {got.model for got in found} == {"second"}
    assert max(open_now) == routing_fields.MAX_INFLATING


async def test_a_large_body_is_never_copied_or_written_whole(front, engine, monkeypatch):
    send, queued = relay.Relay._send_piece, []

    def watched(self):
        send(self)
        queued.append(self._upstream.transport.get_write_buffer_size())
        queued.extend(map(len, self._proxied.upload.pieces))

    monkeypatch.setattr(relay.Relay, "_send_piece", watched)
    body = random.Random(0).randbytes(20 * MB)
    assert (await front.ask(body=body)).status == 200
    assert engine.seen[0].body == body
    assert 0 < max(queued) < 2 * MB


async def test_a_flood_from_an_engine_is_read_once_in_each_turn_of_the_loop(
    front, engine, monkeypatch
):
    sent, read = relay.Relay.engine_sent, [0]

    def counted(self, data):
        read[-1] += len(data)
        sent(self, data)

    monkeypatch.setattr(relay.Relay, "engine_sent", counted)
    engine.reply = answer(bytes(30 * MB))
    counting = asyncio.create_task(count_turns(read))
    got = await front.ask(body={})
    counting.cancel()
    assert len(got.body) == 30 * MB
    assert max(read) <= 256 << 10


async def test_an_answer_before_the_bodys_end_passes_and_the_connection_is_not_reused(serve):
    heads = []

    async def refuse(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(answer(status=413 if heads[-1].startswith(b"POST") else 200))
        writers.append(writer)

    writers = []
    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
        front = await serve(models={"big": {"urls": server.sockets[0].getsockname()[1]}})
        client = await front.connect()
        for _ in range(2):
            await client.send(request(body=bytes(30 * MB)))
            assert (await client.message()).status == 413
        for writer in writers:
            writer.transport.abort()
    assert sum(head.startswith(b"POST") for head in heads) == 2
