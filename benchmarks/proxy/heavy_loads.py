"""The loads of `stalls`, each with the scripted engines that it needs."""

import asyncio
import gzip
import io
import json
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import aiohttp
import zstandard
from aiohttp import web
from msgspec.structs import replace

from benchmarks.pace.engines import HELLO, IDS, Engines, link_chunk
from benchmarks.pace.loads import LOADS as PACES
from benchmarks.pace.loads import WIDTHS
from benchmarks.proxy.servers import CHAT
from spectre.engine_patches import protocol
from spectre.gateway.simulation.engine import Engine

MB = 1 << 20
PROMPT_TOKENS = 128 << 10
STEP_SECONDS = 0.025
STEPS = 160

Listen = Callable[[web.Application], Awaitable[str]]


class Load:
    files: int | None = None  # the gateway's limit on descriptors
    max_megabytes = float("inf")

    async def models(self, listen: Listen) -> dict[str, Any]:
        raise NotImplementedError

    async def prepare(self) -> None:
        pass

    async def run(self, session: aiohttp.ClientSession, port: int) -> tuple[str, bool]:
        """What came of it, and whether that is right."""
        raise NotImplementedError


def _sink(answer: bytes, seconds: float = 0.0) -> web.Application:
    async def handle(request: web.Request) -> web.Response:
        if request.method != "POST":
            return web.json_response({})
        while await request.content.readany():
            pass
        await asyncio.sleep(seconds)
        return web.Response(body=answer)

    application = web.Application(handler_args={"auto_decompress": False})
    application.router.add_route("*", "/{path:.*}", handle)
    return application


class Bodies(Load):
    """Each names the second of two models."""

    def __init__(
        self, body: Callable[[], bytes], count: int = 1, refused: bool = False, **headers: str
    ) -> None:
        self._body, self._count = body(), count
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {name.replace("_", "-"): value for name, value in headers.items()}
        self._right = "400 unreadable_body" if refused else "the named model"

    async def models(self, listen: Listen) -> dict[str, Any]:
        answers = {"first": b"the wrong model", "second": b"the named model"}
        return {name: {"urls": await listen(_sink(answer))} for name, answer in answers.items()}

    async def run(self, session: aiohttp.ClientSession, port: int) -> tuple[str, bool]:
        async def send() -> str:
            data = io.BytesIO(self._body)
            async with session.post(CHAT, data=data, headers=self._headers) as response:
                if response.status == 200:
                    return await response.text()
                return f"{response.status} {(await response.json())['error']['code']}"

        outcomes = set(await asyncio.gather(*(send() for _ in range(self._count))))
        return ", ".join(sorted(outcomes)), outcomes == {self._right}


class TinyChunks(Bodies):
    async def run(self, session: aiohttp.ClientSession, port: int) -> tuple[str, bool]:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
        writer.write(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode())
        writer.write(b"".join(b"1\r\n%c\r\n" % byte for byte in self._body) + b"0\r\n\r\n")
        outcome = (await reader.read()).partition(b"\r\n\r\n")[2].decode()
        writer.close()
        return outcome, outcome == self._right


class LargeAnswer(Load):
    """Events that come as fast as a socket takes them."""

    EVENT = b'data: {"choices":[{"delta":{"content":"word"}}]}\n\n'
    EVENTS = 20_000
    WRITES = 50

    async def models(self, listen: Listen) -> dict[str, Any]:
        burst = b"%x\r\n%b\r\n" % (len(self.EVENT), self.EVENT) * self.EVENTS

        async def flood(request: web.Request) -> web.StreamResponse:
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            assert request.transport
            request.transport.writelines([burst] * self.WRITES)
            return response

        application = web.Application()
        application.router.add_post(CHAT, flood)
        return {"first": {"urls": await listen(application)}}

    async def run(self, session: aiohttp.ClientSession, port: int) -> tuple[str, bool]:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=8 * MB)
        writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n".encode())
        events = (await reader.read()).count(self.EVENT)
        writer.close()
        return f"{events:,} events", events == self.EVENTS * self.WRITES


class LongPrompts(Load):
    """A target with a real link, which announces all sequences at once and then keeps stepping."""

    def __init__(
        self, requests: int, samples: int = 1, tail: bool = False, max_megabytes: float = 1e9
    ) -> None:
        self.max_megabytes = max_megabytes
        self._requests, self._samples, self._tail = requests, samples, tail
        self._engine = Engine(WIDTHS, padded=True, slots=requests * samples)
        self._link: asyncio.Transport | None = None
        self._tags: list[str] = []
        self._drafted: set[int] = set()
        self._finished = asyncio.Event()
        self._random = random.Random(0)

    async def models(self, listen: Listen) -> dict[str, Any]:
        application = web.Application(client_max_size=64 * MB)
        application.router.add_post(protocol.PATH, self._serve_link)
        application.router.add_post(CHAT, self._chat)
        target = {"urls": await listen(application), "lookup": "on"}
        if not self._tail:
            return {"target": target}
        tail = Engines(PACES["128"], PROMPT_TOKENS, STEPS, plugin=False)
        return {
            "target": target | {"drafters": "tail"},
            "tail": {"urls": await listen(tail.application())},
        }

    async def prepare(self) -> None:
        # By Zipf's law, as in text: frequent tokens are what a lookup has to search through.
        weights = [1 / rank for rank in range(1, len(IDS) + 1)]
        text = self._random.choices(IDS, weights, k=PROMPT_TOKENS + self._requests)
        self._answers = []
        for number in range(self._requests):
            prompt = tuple(text[number : number + PROMPT_TOKENS])
            self._answers += [self._answer(prompt) for _ in range(self._samples)]
        async with asyncio.timeout(60):
            while not self._link:
                await asyncio.sleep(0.05)
        for _ in range(20):  # for the tail's probe
            self._tell([protocol.Verdict()])
            await asyncio.sleep(0.1)

    def _answer(self, prompt: tuple[int, ...]) -> Any:
        """Passages of the prompt, with other tokens between them."""
        tokens: list[int] = []
        while len(tokens) < STEPS * WIDTHS[-1] + 2:
            start = self._random.randrange(len(prompt))
            tokens += [*prompt[start : start + 16], *self._random.choices(prompt, k=16)]
        return SimpleNamespace(prompt=prompt, tokens=tokens)

    async def run(self, session: aiohttp.ClientSession, port: int) -> tuple[str, bool]:
        message = {"role": "user", "content": "word" * PROMPT_TOKENS}
        body = json.dumps({"model": "target", "n": self._samples, "messages": [message]}).encode()

        async def ask() -> int:
            async with session.post(CHAT, data=body) as response:
                return response.status

        asking = asyncio.gather(*(ask() for _ in range(self._requests)))
        async with asyncio.timeout(60):
            while len(self._tags) < self._requests:
                self._tell([protocol.Verdict()])
                await asyncio.sleep(0.05)
        await self._generate()
        self._finished.set()
        right = set(await asking) == {200} and bool(self._drafted)
        return f"drafts for {len(self._drafted)} of {len(self._answers)} sequences", right

    async def _generate(self) -> None:
        # The table is not shown the prompts, so that its bound does not spare the gateway's.
        engine, answers = self._engine, self._answers
        slots = [engine.open(SimpleNamespace(prompt=(), tokens=each.tokens)) for each in answers]
        opened = [
            replace(message, tag=self._tags[index // self._samples], prompt=answers[index].prompt)
            for index, message in enumerate(engine.messages())
        ]
        engine.prefilled(slots, 0.0)
        self._tell([*opened, *engine.messages()])
        steps = 0
        while steps < STEPS and engine.running:
            width, rows = engine.begin()
            await asyncio.sleep(STEP_SECONDS)
            engine.end(protocol.Step(STEP_SECONDS, len(engine.running), width, rows), 0.0)
            self._tell(engine.messages())
            # Only those count that the gateway is there to hear.
            steps += not (self._link and self._link.get_write_buffer_size())
        self._tell([protocol.Closed(sequence=each, reason="stop") for each in engine.scripts])

    async def _chat(self, request: web.Request) -> web.Response:
        await request.read()
        self._tags.append(request.headers[protocol.TAG_HEADER])
        await self._finished.wait()
        return web.json_response({})

    async def _serve_link(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": protocol.LINK_CONTENT_TYPE})
        await response.prepare(request)
        self._link = request.transport
        self._tell([HELLO])
        frames = protocol.gateway_frames()
        async for data in request.content.iter_any():
            for message in frames.feed(data):
                if isinstance(message, protocol.Drafts):
                    self._engine.offer(message.drafts)
                    self._drafted.update(each.sequence for each in message.drafts if each.tokens)
        return response

    def _tell(self, messages: list[Any]) -> None:
        if self._link and not self._link.is_closing():
            self._link.write(link_chunk(messages))


class FewDescriptors(Load):
    """Keep-alive clients that ask again at once, whatever the answer."""

    files = 128
    CLIENTS = 150
    SECONDS = 8.0
    ANSWER_SECONDS = 1.0
    IN_USE = 20  # by the idle gateway and the innocent stream

    async def models(self, listen: Listen) -> dict[str, Any]:
        return {"first": {"urls": await listen(_sink(b"{}", self.ANSWER_SECONDS))}}

    async def run(self, session: aiohttp.ClientSession, port: int) -> tuple[str, bool]:
        counts: Counter[int] = Counter()
        end = time.monotonic() + self.SECONDS

        async def client() -> None:
            while time.monotonic() < end:
                try:
                    async with session.post(CHAT, data=b"{}") as response:
                        await response.read()
                        counts[response.status] += 1
                except aiohttp.ClientError:
                    counts[0] += 1

        await asyncio.gather(*(client() for _ in range(self.CLIENTS)))
        fit = round((self.files - self.IN_USE) // 2 * self.SECONDS / self.ANSWER_SECONDS)
        others = f"{counts[503]:,} got a 503 and {counts[0]:,} no answer"
        return f"{counts[200]:,} served, where {fit:,} fit; {others}", 2 * counts[200] >= fit


def _json(value: bytes) -> bytes:
    return b'{"t":%b,"model":"second"}' % value


def _text(size: int, end: bytes = b"") -> bytes:
    return b'"%b%b"' % (b'Why is the \\"sky\\" blue?\\n' * (size // 26), end)


def _arrays(size: int) -> bytes:
    return _json(b'NaN,"messages":[%b[]]' % (b"[]," * (size // 3)))


def _form(*parts: tuple[bytes, bytes]) -> bytes:
    part = b"--X\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"
    return b"".join(part % each for each in parts) + b"--X--\r\n"


_FILE = b'"file"; filename="a.wav"', random.Random(0).randbytes(100 << 10)
_MODEL = b'"model"', b"second"
_gzipped = partial(Bodies, Content_Encoding="gzip")
_forms = partial(Bodies, Content_Type="multipart/form-data; boundary=X")

LOADS: dict[str, Callable[[], Load]] = {
    "body: 4 KB of gzip, 4 MB of empty arrays": lambda: _gzipped(
        lambda: gzip.compress(_arrays(4_000_000))
    ),
    "body: 16 of those at once": lambda: _gzipped(lambda: gzip.compress(_arrays(4_000_000)), 16),
    "body: 60 MB of text": lambda: Bodies(lambda: _json(_text(60 * MB))),
    "body: 5 MB with a lone surrogate": lambda: Bodies(lambda: _json(_text(5 * MB, rb"\ud83d"))),
    "body: 5 MB with -Infinity": lambda: Bodies(lambda: _json(b"[-Infinity,%b]" % _text(5 * MB))),
    "body: gzip of 20 MB": lambda: _gzipped(lambda: gzip.compress(_json(_text(20 * MB)))),
    "body: zstd of 60 MB": lambda: Bodies(
        lambda: zstandard.compress(_json(_text(60 * MB))), x_body_compressed="zstd"
    ),
    "body: 500,000 fields": lambda: Bodies(lambda: _json(b'0,"":' * 500_000 + b"0")),
    "body: nested 2,000 deep": lambda: Bodies(
        lambda: _json(b"[" * 2000 + b"]" * 2000), refused=True
    ),
    "body: 500 KB in chunks of a byte": lambda: TinyChunks(lambda: _json(_text(500_000))),
    "body: 64 of 8 MB at once": lambda: Bodies(lambda: _json(_text(7_900_000)), 64),
    "body: 64 predictions of 40,000 parts": lambda: Bodies(
        lambda: _json(b'0,"prediction":{"content":[%b{}]}' % (b"{}," * 40_000)), 64
    ),
    "form: the model between two files": lambda: _forms(lambda: _form(_FILE, _MODEL, _FILE)),
    "form: 50,000 parts": lambda: _forms(lambda: _form(*[(b"a", b"")] * 50_000, _MODEL)),
    "answer: a million events at once": LargeAnswer,
    "lookup: 1 prompt of 128k tokens": lambda: LongPrompts(1),
    "lookup: 64 prompts of 128k tokens": lambda: LongPrompts(64),
    "samples: n=128 on 128k tokens, lookup": lambda: LongPrompts(1, 128, max_megabytes=30),
    "samples: n=128 on 128k tokens, a tail": lambda: LongPrompts(1, 128, True, max_megabytes=30),
    "descriptors: 128, for 150 clients": FewDescriptors,
}
