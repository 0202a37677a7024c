"""A scripted tail: the routes of an SGLang server with the drafter plugin, and no model."""

import asyncio
import random
import time

import msgspec
from aiohttp import web
from tokenizers import Tokenizer

from spectre.engine_patches import draft_protocol as wire

WRONG = 1  # a byte, which no answer has


class Tail:
    def __init__(self, tokenizer: Tokenizer, call_ms: tuple[float, float] = (0, 0)) -> None:
        """`call_ms` is what a call takes at least: for itself, and for each token of a draft."""
        self._tokenizer, self._call_ms = tokenizer, call_ms
        self._chance = 0.0
        self._scripts: dict[int, tuple[int, list[int]]] = {}  # by the prompt's first token
        self._streams: dict[str, int] = {}

    def script(
        self, prompts: list[list[int]], answers: list[list[int]], share: float, seed: int
    ) -> list[list[int]]:
        """Returns the guesses: `share` of each answer, with misses at random positions."""
        rand, self._chance = random.Random(seed), share
        for prompt, answer in zip(prompts, answers, strict=True):
            missed = set(rand.sample(range(len(answer)), round((1 - share) * len(answer))))
            guesses = [WRONG if at in missed else token for at, token in enumerate(answer)]
            self._scripts[prompt[0]] = len(prompt), guesses
        return [self._scripts[prompt[0]][1] for prompt in prompts]

    def application(self) -> web.Application:
        app = web.Application(client_max_size=wire.MAX_BODY)
        app.router.add_post(wire.PATH, self._draft)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        for path in ("/server_info", "/v1/models", "/v1/loads", "/ready", "/health"):
            app.router.add_get(path, self._describe)
        return app

    async def _draft(self, request: web.Request) -> web.Response:
        began = time.perf_counter()
        call = msgspec.json.decode(await request.read(), type=wire.Call)
        for stream in call.close:
            self._streams.pop(stream, None)
        drafts = [self._guess(update, call.brief) for update in call.updates]
        body = msgspec.json.encode(wire.Reply(wire.VERSION, drafts))
        if call.updates:
            longest = max(update.count for update in call.updates)
            due = began + (self._call_ms[0] + self._call_ms[1] * longest) / 1000
            while time.perf_counter() < due:  # a timer would be off by up to a millisecond
                await asyncio.sleep(0)
        return web.Response(body=body, content_type="application/json")

    def _guess(self, update: wire.Update, brief: bool) -> wire.Drafted:
        if not update.keep:
            self._streams[update.stream] = update.tokens[0]
        if update.stream not in self._streams:
            return wire.Drafted(lost=True)
        prompt_length, guesses = self._scripts[self._streams[update.stream]]
        start = update.keep + len(update.tokens) - prompt_length
        tokens = guesses[start : start + update.count] if start >= 0 else []
        tokens += [WRONG] * (update.count - len(tokens))
        # The same for every token: nothing tells the gateway which guesses are the wrong ones.
        probabilities = [] if brief else [self._chance] * len(tokens)
        return wire.Drafted(tokens, probabilities, cached=update.keep)

    async def _tokenize(self, request: web.Request) -> web.Response:
        if (text := (await request.json()).get("prompt")) is None:
            raise web.HTTPBadRequest(text="there is no chat template")
        return web.json_response({"tokens": self._tokenizer.encode(text).ids})

    async def _detokenize(self, request: web.Request) -> web.Response:
        runs = (await request.json())["tokens"]
        return web.json_response({"text": [self._tokenizer.decode(run, False) for run in runs]})

    async def _describe(self, _: web.Request) -> web.Response:
        """One body has the fields that the gateway reads from each of these routes."""
        return web.json_response(
            {
                "max_req_input_len": 1 << 15,
                "data": [{"id": "tail"}],
                "loads": [{"num_running_reqs": 0}],
            }
        )
