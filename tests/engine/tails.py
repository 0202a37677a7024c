"""A tail with the drafter plugin, as its tests see it."""

import secrets
from dataclasses import replace
from pathlib import Path

from benchmarks.harness.servers import until_async
from spectre.engine_patches import draft_protocol as wire
from spectre.engine_patches.protocol import LINK_KEY_VARIABLE
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines import sglang
from spectre.gateway.engines.http import Api
from tests.engine import tail_probe
from tests.engine.miniature import families
from tests.engine.miniature.models import VOCAB_SIZE, save_llama
from tests.engine.servers import Engine

API_KEY = "key-of-the-engine"
POOL, SLOTS, CONTEXT, CHUNK = 2048, 16, 1536, 64
FLAGS = (
    *("--max-total-tokens", POOL, "--max-running-requests", SLOTS, "--context-length", CONTEXT),
    *("--chunked-prefill-size", CHUNK, "--api-key", API_KEY, "--enable-metrics"),
)


def starter(tmp_path_factory, new_log, **sizes):
    """Returns a function that starts such a tail, on a tiny random model in float32."""
    llama = save_llama(tmp_path_factory.mktemp("llama"), **sizes) / "model"

    def start(*flags, env=None, family=None):
        model = families.save(family, tmp_path_factory.mktemp(family)) if family else llama
        env = {wire.VARIABLE: "1", **(env or {})}
        env |= tail_probe.environment(tmp_path_factory.mktemp("probe"))
        server = Engine(model, *FLAGS, *flags, log=new_log("tail"), env=env)
        server.trace, server.model = Path(env[tail_probe.TRACE]), model
        server.route_key = env.get(LINK_KEY_VARIABLE, API_KEY)
        return server

    return start


class Tail:
    def __init__(self, server, session, facts):
        facts = replace(facts, vocab_size=VOCAB_SIZE)  # or drafts would end at a padding id
        self.server, self.session, self.facts = server, session, facts
        self.endpoint = Endpoint(server.url, API_KEY)
        stock = replace(facts, plugin=False)
        self.stock = sglang.SglangEngine(Api(session, self.endpoint), stock).drafter()
        self.plugin = self.drafter()

    def drafter(self, draft_steps=None):
        facts = replace(self.facts, plugin=True)
        return sglang.SglangEngine(Api(self.session, self.endpoint), facts).drafter(draft_steps)

    async def ask(self, path, body=None, *, key=API_KEY, method=None, **options):
        method = method or ("GET" if body is None and not options else "POST")
        headers = {"Authorization": f"Bearer {key}"}
        url = self.server.url + path
        async with self.session.request(method, url, json=body, headers=headers, **options) as r:
            return r.status, await (r.json() if "json" in r.content_type else r.text())

    async def call(self, *updates, **fields):
        body = {"version": wire.VERSION, "updates": updates, **fields}
        return await self.ask(wire.PATH, body, key=self.server.route_key)

    async def generate(self, ids, count):
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        status, reply = await self.ask("/generate", {"input_ids": ids, "sampling_params": sampling})
        assert status == 200, reply
        return reply

    async def load(self):
        return (await self.ask("/v1/loads?include=core"))[1]["loads"][0]

    async def until(self, condition):
        async def matching():
            load = await self.load()
            return load if condition(load) else None

        return await until_async(matching)

    async def flush(self):
        assert (await self.ask("/flush_cache?timeout=30", method="POST"))[0] == 200

    def trace(self):
        """The passes since the last look."""
        passes = self.server.trace.read_text()
        self.server.trace.write_text("")
        return passes


def update(tokens, count=2, **fields):
    return {"stream": secrets.token_hex(8), "tokens": tokens, "count": count, **fields}


def ids(rng, length):
    return [rng.randrange(256) for _ in range(length)]
