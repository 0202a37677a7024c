"""An SGLang look-alike whose tokens are characters, and whose model counts upwards."""

import asyncio
import json
from itertools import pairwise

import jinja2
from aiohttp import web

from spectre.engine_patches.protocol import PATH
from tests.drafters.tail import refusal_of_bias

# 20 tokens follow the first. A model that counts misses three: the letters after "c" and "h".
ANSWER, TOKENS, RIGHT = "abcefghabcmnopqrstuvw", 20, 17


def ids(text, shift=0):
    return [(ord(character) + shift) % 128 for character in text]


def event(value):
    return f"data: {json.dumps(value)}\n\n".encode()


class Server:
    """Clients get `answer`. A draft call gets the characters that follow its last in ASCII."""

    def __init__(self, shift=0, template=None, **settings):
        self.answer, self.shift = ANSWER, shift
        self.drafts, self.seen, self.paths = [], [], []  # bodies; clients' headers; all paths
        self.open = asyncio.Event()  # clients' answers wait for this
        self.open.set()
        self.status = self.draft_status = 200
        self.faults = {}  # by path, the statuses of the gateway's next calls
        self.largest_batch, self.refused = 1000, 0
        self.per_step = 1  # tokens in each event of a stream but the first
        self.reply = None  # a whole body, in place of `answer`
        self.template, self.settings = template, settings

    async def start(self):
        server = web.Server(self._handle, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def stop(self):
        await self._runner.cleanup()

    def text(self, tokens):
        return "".join(chr((token - self.shift) % 128) for token in tokens if token < 128)

    async def _handle(self, request):
        if request.path == PATH:  # whose body has no end
            self.paths.append(PATH)
            return web.Response(status=404)
        body = await request.json() if request.method == "POST" else None
        if request.path == "/generate" and (refusal := refusal_of_bias(body, 128)) is not None:
            return refusal
        self.paths.append(request.path)
        if "Via" in request.headers:
            self.seen.append(request.headers)
            return await self._answer(request, body)
        if self.faults.get(request.path) and (status := self.faults[request.path].pop(0)) != 200:
            return web.Response(status=status)
        match request.path:
            case "/ready":
                reply = {}
            case "/server_info":
                reply = {"model_path": "", "max_req_input_len": 4096, "disable_radix_cache": True}
                reply |= self.settings
            case "/v1/models":
                reply = {"data": []}
            case "/tokenize" if self.template and "messages" in body:
                reply = {"tokens": ids(self._render(body), self.shift)}
            case "/tokenize":
                turns = "".join(f"{m['role']}: {m['content']}\n" for m in body.get("messages", ()))
                tools = "tools\n" * ("tools" in body)
                text = body.get("prompt", f"{tools}{turns}assistant: ")
                reply = {"tokens": ids(text, self.shift)}
            case "/detokenize":
                reply = {"text": [self.text(run) for run in body["tokens"]]}
            case "/generate" if len(body["input_ids"]) > self.largest_batch:
                self.refused += 1
                return web.Response(status=400)
            case "/generate" if self.draft_status == 200:
                self.drafts.append(body)
                asks = zip(body["input_ids"], body["sampling_params"], strict=True)
                reply = [
                    {"output_ids": [(run[-1] + 1 + n) % 128 for n in range(how["max_new_tokens"])]}
                    for run, how in asks
                ]
            case path:
                return web.Response(status=self.draft_status if path == "/generate" else 404)
        return web.json_response(reply)

    def _render(self, body):
        for message in body["messages"]:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        environment = jinja2.Environment()
        environment.filters["tojson"] = json.dumps
        return environment.from_string(self.template).render(body)

    def _piece(self, path, start, end):
        text, stop = self.answer[start:end], "stop" if end == len(self.answer) else None
        if path == "/generate":
            meta = {"completion_tokens": end, "finish_reason": stop and {"type": stop}}
            so_far = self.answer[:end]
            return {"text": so_far, "output_ids": ids(so_far), "meta_info": meta}
        name = "message" if end - start == len(self.answer) else "delta"
        said = {name: {"content": text}} if "chat" in path else {"text": text}
        return {"choices": [{"index": 0, "finish_reason": stop, **said}]}

    def body(self, path, stream):
        if self.reply:
            return [self.reply]
        size = len(self.answer)
        if not stream:
            return [json.dumps(self._piece(path, 0, size)).encode()]
        steps = pairwise([0, *range(1, size, self.per_step), size])
        return [*(event(self._piece(path, *step)) for step in steps), b"data: [DONE]\n\n"]

    async def _answer(self, request, body):
        await self.open.wait()
        kind = "text/event-stream" if body.get("stream") else "application/json"
        response = web.StreamResponse(status=self.status, headers={"Content-Type": kind})
        await response.prepare(request)
        for piece in self.body(request.path, body.get("stream")):
            await response.write(piece)
            await asyncio.sleep(0.001)
        return response
