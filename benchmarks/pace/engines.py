"""A scripted target and tail at a GPU's pace, which time the gateway between them."""

import asyncio
import itertools
import random
import time
from collections import deque
from dataclasses import dataclass, field

import msgspec
from aiohttp import web

from spectre.engine_patches import draft_protocol, protocol
from spectre.gateway.simulation.answers import VOCAB_SIZE, WRONG
from spectre.gateway.simulation.engine import Engine
from tests.drafters.tail import refusal_of_bias

WIDTHS = (1, 3, 5, 8)
ACCEPTANCE = 0.76
PREFILL_SECONDS = 0.2  # from a request's arrival to its first step; it holds up no other here
EVENT_SECONDS = 0.008  # over which a step's events leave, as they come from a detokenizer
EVENT_BURSTS = 8
EVENT = b'data: {"object":"chat.completion.chunk","choices":[{"delta":{"content":"%b"}}]}\n\n'
EVENT = b"%x\r\n%b\r\n" % (len(EVENT % (b"a" * 120)), EVENT % (b"a" * 120))
IDS = range(10_000, VOCAB_SIZE - 2)  # five digits each, so a context's length shows in its JSON


class Script:
    """The prompt's first token names it. The tail misses a token wherever it stands."""

    def __init__(self, name, prompt, tokens, rand):
        self.prompt = (name, *prompt)
        self.tokens = rand.choices(IDS, k=tokens)
        self.guesses = [t if rand.random() < ACCEPTANCE else WRONG for t in self.tokens]


@dataclass
class Round:
    verdict: float  # when it was written
    size: int = 0  # of the largest call that followed
    called: float = 0.0  # when the tail had all of that
    replied: float = 0.0
    sequences: set = field(default_factory=set)
    drafted: float = 0.0  # when its drafts were at the target
    deadline: float = 0.0  # when the step that they were for began


class _Generate(msgspec.Struct):
    input_ids: list[msgspec.Raw]
    sampling_params: list[dict]


class Pair:
    def __init__(self, step, call, context, tokens, plugin):
        self.step, self.call, self.plugin = step, call, plugin
        self.rounds, self.committed, self.stepped = [], 0, 0
        self._rand, self._context, self._tokens = random.Random(0), context, tokens
        self._prompt = self._rand.choices(IDS, k=context - 1)
        self._names = itertools.cycle(IDS)
        self._scripts, self._streams = {}, {}  # by name, and by the tail's stream
        self._links = {}  # by gateway

    @property
    def links(self):
        return len(self._links)

    def application(self):
        """One server is both engines."""
        app = web.Application(client_max_size=1 << 26)
        settings = {"max_req_input_len": 1 << 15, "model_path": ""}
        fixed = {
            "/server_info": settings,
            "/tokenize": {"tokens": [1]},
            "/v1/models": {"data": [{"id": "scripted"}]},
            "/v1/loads": {"loads": [{"num_running_reqs": 0}]},
            **{path: {} for path in ("/ready", "/health", "/abort_request")},
        }
        for path, body in fixed.items():
            app.router.add_route("*", path, _always(body))
        app.router.add_post("/detokenize", _detokenize)
        app.router.add_post(protocol.PATH, self._link)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/generate", self._generate)
        if self.plugin:
            app.router.add_post(draft_protocol.PATH, self._draft)
        return app

    async def _chat(self, request):
        await request.read()
        link = self._links[request.headers[protocol.TAG_HEADER].partition(".")[0]]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        # The first answers are of any length, so that they do not all end together.
        tokens = self._tokens if link.full else self._rand.randint(20, self._tokens)
        script = Script(name := next(self._names), self._prompt, tokens, self._rand)
        self._scripts[name] = script
        try:
            await link.serve(script, request.transport)
        finally:
            del self._scripts[name]
        return response

    async def _link(self, request):
        response = web.StreamResponse(headers={"Content-Type": protocol.LINK_CONTENT_TYPE})
        await response.prepare(request)
        link, frames = _Link(self, request.transport), protocol.gateway_frames()
        stepping = asyncio.create_task(link.run())
        try:
            async for data in request.content.iter_any():
                now = time.perf_counter()
                for message in frames.feed(data):
                    if isinstance(message, protocol.Drafts):
                        link.receive(message.drafts, now)
                    else:
                        self._links[message.gateway] = link
        finally:
            stepping.cancel()
        return response

    async def _generate(self, request):
        body, now = await request.read(), time.perf_counter()
        if body.startswith(b'{"input_ids":[0],'):  # the probe of the embedding's size
            return refusal_of_bias(msgspec.json.decode(body), VOCAB_SIZE)
        call = msgspec.json.decode(body, type=_Generate)
        asks = [
            (int(bytes(memoryview(ids)[1:6])), len(ids) // 6, params["max_new_tokens"])
            for ids, params in zip(call.input_ids, call.sampling_params, strict=True)
        ]

        def reply(drafts):
            return [
                {"output_ids": tokens, "meta_info": {"prompt_tokens": ask[1], "cached_tokens": 0}}
                for tokens, ask in zip(drafts, asks, strict=True)
            ]

        return await self._answer(request, asks, now, reply)

    async def _draft(self, request):
        body, now = await request.read(), time.perf_counter()
        call, asks = msgspec.json.decode(body, type=draft_protocol.Call), []
        for name in call.close:
            self._streams.pop(name, None)
        for update in call.updates:
            name = self._streams.setdefault(update.stream, update.keep or update.tokens[0])
            asks.append((name, update.keep + len(update.tokens), update.count))

        def reply(drafts):
            return draft_protocol.Reply(1, [draft_protocol.Drafted(tokens) for tokens in drafts])

        return await self._answer(request, asks, now, reply)

    async def _answer(self, request, asks, now, reply):
        """Each ask: the script's name, the context's length, and a count."""
        drafts, script, round_ = [], None, None
        for name, length, count in asks:
            script, start = self._scripts.get(name) or script, length - self._context
            guesses = script.guesses[start : start + count] if script and start >= 0 else []
            drafts.append(guesses or [WRONG] * count)
        if (link := getattr(script, "link", None)) and link.last and len(asks) > link.last.size:
            round_ = link.last
            round_.size, round_.called, round_.replied, round_.drafted = len(asks), now, 0.0, 0.0
            round_.sequences = {s.number for ask in asks if (s := self._scripts.get(ask[0]))}
        body = msgspec.json.encode(reply(drafts))
        if asks:
            seconds = self.call[0] + self.call[1] * max(ask[2] for ask in asks)
            await asyncio.sleep(now + seconds - time.perf_counter())
        response = web.Response(body=body, content_type="application/json")
        if round_:
            round_.replied = time.perf_counter()
        return response


class _Link:
    """With its own batch: each worker of a gateway has one, as if it had its own target."""

    def __init__(self, pair, transport):
        self.full, self.last = False, None
        self._pair, self._transport = pair, transport
        self._engine, self._clients = Engine(WIDTHS), {}
        self._prefilled, self._open = [], deque(maxlen=4)
        self._news = asyncio.Event()
        hello = protocol.EngineHello(
            versions=(1,),
            fingerprint=protocol.fingerprint([1]),
            vocab_size=VOCAB_SIZE,
            widths=WIDTHS,
        )
        self._tell([hello])

    async def serve(self, script, client):
        script.link = self
        script.number, opened = self._engine.open(script)
        self._tell([opened])
        await asyncio.sleep(PREFILL_SECONDS)
        self._clients[script.number] = client, (done := asyncio.Event())
        self._prefilled.append((script.number, script))
        await done.wait()
        self.full = True

    def receive(self, drafts, now):
        self._engine.offer(drafts)
        self._news.set()
        for round_ in self._open:
            if round_.replied and not round_.drafted:
                theirs = sum(draft.sequence in round_.sequences for draft in drafts)
                round_.drafted = now if theirs and len(drafts) >= round_.size / 8 else 0.0

    async def run(self):
        engine, pair, ended = self._engine, self._pair, time.perf_counter()
        while True:
            while (patience := engine.patience(time.perf_counter() - ended)) > 0:
                self._news.clear()
                timer = asyncio.get_running_loop().call_later(patience, self._news.set)
                await self._news.wait()
                timer.cancel()
            began = time.perf_counter()
            for round_ in self._open:  # with no wait, a round's drafts are for the step after
                if not round_.deadline and (round_ is not self.last or began - ended > 0.002):
                    round_.deadline = began
            width, rows = engine.begin()
            batch = list(engine.streams)
            step = protocol.Step(pair.step, len(batch), width, rows, began - ended)
            await asyncio.sleep(began + pair.step - time.perf_counter())
            tokens, told = engine.end(step)
            told = told if batch else [protocol.Verdict()]
            told += [engine.join(*each) for each in self._prefilled]
            self._prefilled.clear()
            ended = self._tell(told)
            if batch:
                self._open.append(Round(ended))
                self.last = self._open[-1]
                pair.rounds.append(self.last)
                pair.committed, pair.stepped = pair.committed + tokens, pair.stepped + len(batch)
            for burst in range(EVENT_BURSTS):
                delay = 0.001 + burst * EVENT_SECONDS / EVENT_BURSTS
                asyncio.get_running_loop().call_later(delay, self._emit, batch[burst::EVENT_BURSTS])

    def _emit(self, numbers):
        for number in numbers:
            if number in self._clients:
                client, done = self._clients[number]
                if not client.is_closing():
                    client.write(EVENT)
                if number not in self._engine.streams:
                    del self._clients[number]
                    done.set()

    def _tell(self, messages):
        data = b"".join(map(protocol.frame, messages))
        now = time.perf_counter()
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return now


def _always(body):
    async def answer(_):
        return web.json_response(body)

    return answer


async def _detokenize(request):
    runs = (await request.json())["tokens"]
    return web.json_response({"text": ["x" * all(i < VOCAB_SIZE for i in run) for run in runs]})
