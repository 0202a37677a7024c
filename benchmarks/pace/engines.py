"""A scripted target and tail in real time, on one server."""

import asyncio
import itertools
import random
import time
from collections import Counter

import msgspec
from aiohttp import web

from benchmarks.pace.loads import ACCEPTANCE, SECOND_CHOICE, WIDTHS
from spectre.engine_patches import draft_protocol, protocol
from spectre.gateway.simulation.answers import VOCAB_SIZE, WRONG
from spectre.gateway.simulation.engine import Engine
from spectre.gateway.simulation.tail import MAX_ROWS
from spectre.gateway.speculation.lookup import common_length
from tests.drafters.tail import refusal_of_bias

PREFILL_SECONDS = 0.2  # from a request's arrival to its first token; it holds up no other here
EVENT_SECONDS = 0.008  # over which a step's events leave, as they come from a detokenizer
EVENT_BURSTS = 8
EVENT = b'data: {"object":"chat.completion.chunk","choices":[{"delta":{"content":"%b"}}]}\n\n'
EVENT = b"%x\r\n%b\r\n" % (len(EVENT % (b"a" * 120)), EVENT % (b"a" * 120))
IDS = range(10_000, VOCAB_SIZE - 2)  # five digits each, so a context's length shows in its JSON
STRATUM = 125  # tokens in which the tail is right exactly as often as it should be
ANSWERS = 256  # made beforehand, so that no call waits for the making of one
HELLO = protocol.EngineHello(
    versions=(1,),
    widths=WIDTHS,
    fingerprint=protocol.fingerprint([1]),
    vocab_size=VOCAB_SIZE,
    capabilities=(protocol.BRANCHES,),
)


def _answer(length, rand):
    """Its tokens, and the tail's first and second choices."""
    tokens = rand.sample(IDS, length)
    misses = round(STRATUM * (1 - ACCEPTANCE))
    seconds = round(misses * SECOND_CHOICE)
    stratum = [0] * (STRATUM - misses) + [1] * seconds + [2] * (misses - seconds)
    ranks = [rank for _ in range(0, length, STRATUM) for rank in rand.sample(stratum, STRATUM)]
    pairs = list(zip(tokens, ranks, strict=False))
    return tokens, *([t if rank == n else WRONG - n for t, rank in pairs] for n in (0, 1))


class Script:
    """The prompt's first token names it."""

    def __init__(self, name, prompt, answer, length):
        self.prompt = (name, *prompt)
        self.tokens, *self.choices = (each[:length] for each in answer)

    def draft(self, start, count, loose=()):
        """Its first and second choices. `loose`: the last tokens before `start`, where known."""
        if start < 0 or list(loose) != self.tokens[start - len(loose) : start]:
            return [WRONG] * count, [WRONG - 1] * count
        return [each[start : start + count] for each in self.choices]


class _Generate(msgspec.Struct):
    input_ids: list[msgspec.Raw]
    sampling_params: list[dict]


class Engines:
    def __init__(self, load, context, tokens, plugin, branches):
        self.load, self.plugin = load, plugin
        self._max_rows = MAX_ROWS if branches else 0
        self.spent = Counter()  # sums over the target's steps
        self.links = {}  # by gateway
        self._rand, self._context, self._tokens = random.Random(), context, tokens
        self._prompt = self._rand.choices(IDS, k=context - 1)
        self._answers = itertools.cycle([_answer(tokens, self._rand) for _ in range(ANSWERS)])
        self._names = itertools.cycle(IDS)
        self._scripts, self._streams = {}, {}  # by name, and by the tail's stream
        self._held = {}  # by stream: where its last update began, and its tokens from there on
        self._tail_free_at = 0.0

    def application(self):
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
        link = self.links[request.headers[protocol.TAG_HEADER].partition(".")[0]]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        # The first answers are of any length, so that they do not all end together.
        length = self._tokens if link.full else self._rand.randint(20, self._tokens)
        name = next(self._names)
        self._scripts[name] = Script(name, self._prompt, next(self._answers), length)
        try:
            await link.serve(self._scripts[name], request.transport)
        finally:
            del self._scripts[name]
        return response

    async def _link(self, request):
        response = web.StreamResponse(headers={"Content-Type": protocol.LINK_CONTENT_TYPE})
        await response.prepare(request)
        link, frames = _Link(self.load, self.spent, request.transport), protocol.gateway_frames()
        stepping = asyncio.create_task(link.run())
        try:
            async for data in request.content.iter_any():
                now = time.perf_counter()
                for message in frames.feed(data):
                    if isinstance(message, protocol.Drafts):
                        link.receive(message.drafts, now)
                    else:
                        self.links[message.gateway] = link
        finally:
            stepping.cancel()
        return response

    async def _generate(self, request):
        body, now = await request.read(), time.perf_counter()
        if body.startswith(b'{"input_ids":[0],'):  # the probe of the embedding's size
            return refusal_of_bias(msgspec.json.decode(body), VOCAB_SIZE)
        call, replies = msgspec.json.decode(body, type=_Generate), []
        counts = [params["max_new_tokens"] for params in call.sampling_params]
        for ids, count in zip(call.input_ids, counts, strict=True):
            name, length = int(bytes(memoryview(ids)[1:6])), len(ids) // 6
            usage = {"prompt_tokens": length, "cached_tokens": 0}
            replies.append(
                {"output_ids": self._choices(name, length, count)[0], "meta_info": usage}
            )
        return await self._reply(replies, max(counts), now)

    async def _draft(self, request):
        body, now = await request.read(), time.perf_counter()
        call, drafts, rows = msgspec.json.decode(body, type=draft_protocol.Call), [], 0
        for name in call.close:
            self._streams.pop(name, None)
            self._held.pop(name, None)
        for update in call.updates:
            name = self._streams.setdefault(update.stream, update.keep or update.tokens[0])
            length, loose = update.keep + len(update.tokens), update.tokens if update.keep else ()
            firsts, seconds = self._choices(name, length, update.count, loose)
            drafts.append(drafted := _drafted(firsts, seconds, call.brief))
            rows += self._further_rows(update, firsts)
            for back, token in update.forks if firsts else ():
                last = (*loose[: max(0, len(loose) - back)], seconds[0] if token is None else token)
                choices = self._choices(name, length - back + 1, update.count - 1, last)
                drafted.branches += (_drafted(*choices, call.brief),)
        longest = max((update.count for update in call.updates), default=0)
        forks = sum(len(update.forks) for update in call.updates)
        if forks and forks + len(call.updates) > self._max_rows:
            raise web.HTTPBadRequest(text="more forks than a pass has rows")
        reply = draft_protocol.Reply(1, drafts, self._max_rows)
        return await self._reply(reply, longest, now, rows, forks)

    def _further_rows(self, update, drafted):
        """Beyond one in each pass: its forks', and those for new tokens, as of a branch taken."""
        start, held = self._held.get(update.stream, (0, []))
        self._held[update.stream] = update.keep, update.tokens + drafted
        unread = len(update.tokens) - common_length(held[update.keep - start :], update.tokens)
        return len(update.forks) * (update.count - 1) + (max(0, unread - 1) if update.keep else 0)

    def _choices(self, name, length, count, loose=()):
        if script := self._scripts.get(name):
            return script.draft(length - self._context, count, loose)
        return [WRONG] * count, [WRONG - 1] * count

    async def _reply(self, reply, tokens, arrived, rows=0, forks=0):
        response = web.Response(body=msgspec.json.encode(reply), content_type="application/json")
        if tokens:
            start = max(arrived, self._tail_free_at) if self.load.serial else arrived
            self._tail_free_at = start + self.load.call(tokens, rows, forks)
            await _sleep_until(self._tail_free_at)
        return response


class _Link:
    """With its own batch. Its own work counts as part of a step's assumed time."""

    def __init__(self, load, spent, transport):
        self.full = False
        self._load, self._spent, self._transport = load, spent, transport
        self._engine = Engine(WIDTHS, padded=True, slots=2 * load.streams)
        self._clients, self._prefilled = {}, []  # the first by script
        self._news, self._drafted_at = asyncio.Event(), 0.0
        transport.write(link_chunk([HELLO]))

    async def serve(self, script, client):
        slot = self._engine.open(script)
        self._transport.write(link_chunk(self._engine.messages()))
        await asyncio.sleep(PREFILL_SECONDS)
        done = asyncio.Event()
        self._clients[script] = client, done
        self._prefilled.append(slot)
        await done.wait()
        self.full = True

    def receive(self, drafts, now):
        self._engine.offer(drafts)
        self._drafted_at = now
        self._news.set()

    async def run(self):
        engine, load, ended = self._engine, self._load, time.perf_counter()
        while True:
            began = await self._wait_for_drafts(ended)
            batch, (width, rows) = list(engine.running.values()), engine.begin()
            step = protocol.Step(load.step(rows), len(batch), width, rows, began - ended)
            ends = began + step.seconds
            await asyncio.sleep(ends - 0.25 * step.seconds - time.perf_counter())
            tokens = engine.end(step, ends) if batch else 0
            if self._prefilled:
                engine.prefilled(self._prefilled, ends)
                self._prefilled.clear()
            chunk = link_chunk(engine.messages() or [protocol.Verdict()])
            await _sleep_until(ends)
            self._transport.write(chunk)
            self._count(step, tokens, time.perf_counter() - ended)
            ended = time.perf_counter()
            running = set(engine.running.values())
            for burst in range(EVENT_BURSTS):
                delay = 0.001 + burst * EVENT_SECONDS / EVENT_BURSTS
                scripts = batch[burst::EVENT_BURSTS]
                asyncio.get_running_loop().call_later(delay, self._emit, scripts, running)

    async def _wait_for_drafts(self, ended):
        """Returns when the step begins: at once, at the last draft's arrival, or at a timeout."""
        began = ended
        while (timeout := self._engine.table.wait_timeout(time.perf_counter())) > 0:
            self._news.clear()
            try:
                await asyncio.wait_for(self._news.wait(), timeout)
                began = self._drafted_at
            except TimeoutError:
                began = time.perf_counter()
        return began

    def _count(self, step, tokens, seconds):
        if step.batch:
            plain_tokens = step.batch * seconds / self._load.step(step.batch)
            self._spent.update(rounds=1, sequences=step.batch, tokens=tokens, wait=step.waited)
            self._spent.update(plain_tokens=plain_tokens)

    def _emit(self, scripts, running):
        for script in scripts:
            client, done = self._clients[script]
            if self._load.events and not client.is_closing():
                client.write(EVENT)
            if script not in running:
                del self._clients[script]
                done.set()


def _drafted(firsts, seconds, brief):
    """Its confidences say nothing."""
    if brief:
        return draft_protocol.Drafted(firsts)
    runners_up = [(each, (1 - ACCEPTANCE) * SECOND_CHOICE) for each in seconds]
    return draft_protocol.Drafted(firsts, [ACCEPTANCE] * len(firsts), runners_up)


def link_chunk(messages):
    data = b"".join(map(protocol.frame, messages))
    return b"%x\r\n%b\r\n" % (len(data), data)


async def _sleep_until(deadline):
    """The event loop's timers are only good to a millisecond, so the last part is polled."""
    await asyncio.sleep(deadline - time.perf_counter() - 0.0015)
    while time.perf_counter() < deadline:
        await asyncio.sleep(0)


def _always(body):
    async def answer(_):
        return web.json_response(body)

    return answer


async def _detokenize(request):
    runs = (await request.json())["tokens"]
    return web.json_response({"text": ["x" * all(i < VOCAB_SIZE for i in run) for run in runs]})
