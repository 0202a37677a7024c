"""A server that answers the gateway's probes as SGLang does, with or without the plugin."""

import asyncio

from aiohttp import web

from spectre.engine_patches import protocol
from tests.drafters.tail import refusal_of_bias


class Lookalike:
    def __init__(self, plugin=False, vocabulary=1, key=None, link_key=None, **settings):
        self.plugin, self.vocabulary, self.key, self.link_key = plugin, vocabulary, key, link_key
        self.settings = {"model_path": "org/model", "version": "1.0", "max_req_input_len": 99}
        self.settings |= settings
        self.routes = {}  # path: a function that gives the JSON, in place of the usual answer
        self.paths = []
        self.port = self.links = 0  # links: all that were ever opened

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def start(self):
        server = web.Server(self._handle, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        if request.path == "/generate":
            refusal = refusal_of_bias(await request.json())
            if refusal is not None:
                return refusal
        self.paths.append(request.path)
        if request.path == "/ready":
            return web.Response()
        key = self.link_key if self.link_key and request.path == protocol.PATH else self.key
        if key and request.headers.get("Authorization") != f"Bearer {key}":
            return web.Response(status=401)
        if request.path in self.routes:
            return web.json_response(self.routes[request.path]())
        match request.path:
            case "/v1/models":
                return web.json_response({"data": [{"id": "org/model"}]})
            case "/server_info":
                return web.json_response(self.settings)
            case "/v1/loads":
                return web.json_response({"loads": [{"num_running_reqs": 0}]})
            case "/tokenize":
                return web.json_response({"tokens": [self.vocabulary]})
            case "/detokenize":
                tokens = (await request.json())["tokens"]
                return web.json_response({"text": ["a" * (ids[0] < 100) for ids in tokens]})
            case protocol.PATH if self.plugin:
                return await self._link(request)
        return web.Response(status=404)

    async def _link(self, request):
        self.links += 1
        response = web.StreamResponse(headers={"Content-Type": protocol.LINK_CONTENT_TYPE})
        await response.prepare(request)
        message = protocol.EngineHello(
            versions=protocol.VERSIONS,
            fingerprint=protocol.fingerprint([self.vocabulary]),
            vocab_size=100,
            widths=(1, 8),
        )
        while True:
            await response.write(protocol.frame(message))
            message = protocol.Verdict()
            await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
