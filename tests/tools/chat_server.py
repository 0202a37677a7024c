"""A streaming chat server that records its requests and fails on a word in the prompt."""

import asyncio
import json

from aiohttp import web


def event(text=None, tokens=None, finish=None):
    chunk = {"choices": [{"delta": {"content": text}, "finish_reason": finish}]}
    if tokens is not None:
        chunk["usage"] = {"prompt_tokens": 7, "completion_tokens": tokens}
    return json.dumps(chunk).encode()


class ChatServer:
    """Sends `per_step` tokens a chunk, or with drafts off one and `local` from its own drafter."""

    def __init__(self, name, log, per_step=1, gateway=False, key=None, local=0):
        self.local = local
        self.name, self.log, self.per_step, self.key = name, log, per_step, key
        self.steps = self.tokens = 0
        self.hanging = asyncio.Event()
        self.together = None  # a barrier that the prompts named "together" wait at
        self.app = web.Application()
        self.app.router.add_post("/v1/chat/completions", self.chat)
        if gateway:
            self.app.router.add_get("/spectre/metrics", self.metrics)

    async def chat(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        body = await request.json()
        off = request.headers.get("x-spectre") == "off"
        prompt = body["messages"][-1]["content"]
        self.log.append({"server": self.name, "off": off, "prompt": prompt} | body)
        if prompt == "refuse":
            return web.json_response({"error": {"message": "too long\x1b[2J"}}, status=400)
        if prompt == "hang":
            self.hanging.set()
            await asyncio.Event().wait()
        if prompt.startswith("together"):
            await self.together.wait()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        tokens = 0
        while tokens < body["max_tokens"]:
            step = 1 + self.local if off else self.per_step
            count = min(step if tokens else 1, body["max_tokens"] - tokens)
            if tokens and not off:
                self.steps, self.tokens = self.steps + 1, self.tokens + count
            tokens += count
            word = "b" if prompt == "differ" and not off else "a"
            padding = " " * (300_000 if prompt == "huge" and tokens == 1 else 0)
            await response.write(b"data: " + event(word * count + padding, tokens) + b"\n\n")
            if prompt == "cut" and not off:
                request.transport.close()
                return response
        await response.write(b"data: " + event(finish="length") + b"\n\ndata: [DONE]\n\n")
        return response

    async def metrics(self, request):
        local = self.local * self.steps
        values = {
            'target_steps_total{model="m"}': 1000 + self.steps,
            'target_tokens_total{model="m"}': 1000 + self.tokens,
            'target_step_seconds_total{model="m"}': 0.25 * self.steps,
            'target_wait_seconds_total{model="m"}': 0.125 * self.steps,
            'draft_calls_total{outcome="ok",source="d"}': 2 * self.steps,
            'draft_call_seconds_total{source="d"}': self.steps,
            'draft_tokens_offered_total{model="m",source="d"}': 4 * self.steps,
            'draft_tokens_accepted_total{model="m",source="d"}': self.tokens - self.steps - local,
            'draft_tokens_offered_total{model="m",source="local"}': 2 * local,
            'draft_tokens_accepted_total{model="m",source="local"}': local,
        }
        return web.Response(text="".join(f"spectre_{k} {v}\n" for k, v in values.items()))
