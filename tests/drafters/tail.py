"""A server that answers as one kind of tail does, until a test makes it misbehave."""

import asyncio
import json

import aiohttp
from aiohttp import web

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines.probe import probe

BY_ID = ("sglang", "llama.cpp", "vllm")
KINDS = (*BY_ID, "ollama", "openai")
VOCABULARY = 100
RANK_HEADER = "X-data-parallel-rank"
GENERATING = ("/generate", "/completion", "/v1/completions", "/api/generate")


def refusal_of_bias(body, embedding=VOCABULARY):
    """How SGLang and vLLM answer a bias for an id that the model lacks. None if it has none."""
    sampling = body.get("sampling_params", body)
    bias = sampling.get("logit_bias") if isinstance(sampling, dict) else None
    if not (bad := [int(token) for token in bias or () if int(token) >= embedding]):
        return None
    message = (
        f"logit_bias must has keys in [0, {embedding - 1}], got {bad[0]}."
        if "sampling_params" in body
        else f"token_id(s) {bad} in logit_bias contain out-of-vocab token ids."
        f" Vocabulary size: {embedding} (parameter=logit_bias, value={bad})"
    )
    return web.json_response({"error": {"message": message}}, status=400)


class Tail:
    def __init__(self, kind, slots=4, load=True, prefix_cache=True, **settings):
        self.kind, self.calls = kind, []  # calls: the bodies of those that generate
        self.ids, self.text, self.count = [7], "a", 3  # what it answers, and says it has read
        self.fault = None  # a coroutine function; if it gives a response, that is sent instead
        self.any_fault = None  # the same, for every route
        self.embedding = VOCABULARY  # its tokenizer always has that many
        self.ranks = []  # that each of the calls named
        self.aborted = asyncio.Queue()
        card = {"id": "org/model"}
        self.routes = {"/health": {}, "/v1/models": {"data": [card]}}
        if kind == "sglang":
            self.routes["/server_info"] = {"model_path": "m", "max_req_input_len": 64, **settings}
        elif kind == "llama.cpp":
            card |= {"owned_by": "llamacpp", "meta": {"n_vocab": VOCABULARY}}
            self.routes["/props"] = {
                "total_slots": slots,
                "model_path": "m.gguf",
                "default_generation_settings": {"n_ctx": 64},
            }
            self.routes |= {"/slots": []} if load else {}
        elif kind == "vllm":
            card |= {"owned_by": "vllm", "max_model_len": 64}
            self.routes["/metrics"] = (
                f'vllm:cache_config_info{{enable_prefix_caching="{prefix_cache}"}} 1.0\n'
                'vllm:num_requests_running{engine="0"} 2.0\n'
                'vllm:num_requests_running{engine="1"} 1.0\n'
                'vllm:num_requests_waiting{engine="0"} 4.0\n'
                'vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 4.0\n'
            )
        elif kind == "ollama":
            self.routes["/api/version"] = {"version": "0.24.0"}
            self.routes["/api/tags"] = {"models": [{"name": "small:latest", "digest": "1"}]}
            self.routes["/api/show"] = {"parameters": "num_ctx                        64"}
        if kind in BY_ID:
            self.routes["/tokenize"] = {"tokens": [1]}

    async def __aenter__(self):
        server = web.Server(self._handle, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._session = aiohttp.ClientSession()
        return self

    async def __aexit__(self, *_):
        await self._session.close()
        await self._runner.cleanup()

    async def engine(self, kind="auto", name=""):
        return await probe(self._session, Endpoint(self.url), kind, name)

    async def _handle(self, request):
        if self.any_fault and (response := await self.any_fault(request)) is not None:
            return response
        if request.path in GENERATING:
            body = json.loads(await request.content.read())
            if (refusal := refusal_of_bias(body, self.embedding)) is not None:
                return refusal
            self.calls.append(body)
            self.ranks.append(body.get("routed_dp_rank", request.headers.get(RANK_HEADER)))
            if self.fault and (response := await self.fault(request)) is not None:
                return response
            return web.json_response(self._answer(body))
        if request.path == "/abort_request":
            self.aborted.put_nowait((await request.json())["rid"])
        if request.path == "/detokenize":
            runs = (await request.json())["tokens"]
            if self.kind == "vllm":
                return web.json_response({"prompt": "a" * (runs[0] < VOCABULARY)})
            return web.json_response({"text": ["a" * (ids[0] < VOCABULARY) for ids in runs]})
        match self.routes.get(request.path, 404):
            case int(status):
                return web.Response(status=status)
            case str(text):
                return web.Response(text=text)
            case value:
                return web.json_response(value)

    def _answer(self, body):
        if self.kind == "sglang":
            reply = {"output_ids": self.ids, "text": self.text}
            return [reply | {"meta_info": {"prompt_tokens": self.count}}] * len(body["rid"])
        if self.kind == "llama.cpp":
            return {"tokens": self.ids, "content": self.text, "timings": {"cache_n": self.count}}
        if self.kind == "ollama":
            return {"response": self.text, "prompt_eval_count": self.count}
        choice = {"text": self.text, "token_ids": self.ids}
        return {"choices": [choice], "usage": {"prompt_tokens": self.count}}
