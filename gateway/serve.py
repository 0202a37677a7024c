"""`spectre serve`."""

import argparse
import asyncio
import json
import logging
import signal
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
import yaml
from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest

from spectre.engine_patches.protocol import PATH, TAG_HEADER
from spectre.gateway.endpoint import Endpoint

DROPPED = {"host", "connection", "transfer-encoding", "content-length", TAG_HEADER}


async def run(config: dict[str, Any]) -> None:
    from spectre.gateway.accelerator import Accelerator, Tail, Target

    models = config["models"]
    registry = CollectorRegistry()
    accelerator = Accelerator(registry)
    accelerator.configure(
        Target(
            name,
            Endpoint(url),
            tuple(Tail(d, Endpoint(u)) for d in model["drafters"] for u in models[d]["urls"]),
            model.get("mode", "auto"),
        )
        for name, model in models.items()
        if model.get("drafters")
        for url in model["urls"]
    )
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
    )

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        if request.path in ("/spectre/live", "/spectre/ready"):
            return web.json_response({"status": "ok"})
        if request.path == "/spectre/metrics":
            return web.Response(body=generate_latest(registry), content_type="text/plain")
        if request.path == "/spectre/status":
            replicas = {
                n: [{"url": u, "speculation": accelerator.status(n, u)} for u in m["urls"]]
                for n, m in models.items()
            }
            return web.json_response({"models": {n: {"replicas": r} for n, r in replicas.items()}})
        if request.path == PATH:
            raise web.HTTPForbidden
        body = await request.content.read()
        try:
            name = json.loads(body)["model"]
        except (ValueError, KeyError, TypeError):
            name = None
        name = name if name in models else next(iter(models))
        url = models[name]["urls"][0]
        headers = {k: v for k, v in request.headers.items() if k.lower() not in DROPPED}
        if request.headers.get("x-spectre") != "off" and (tag := accelerator.tag(name, url)):
            headers[TAG_HEADER] = tag
        async with session.request(
            request.method, url + request.raw_path, data=body, headers=headers
        ) as answer:
            response = web.StreamResponse(
                status=answer.status,
                headers={k: v for k, v in answer.headers.items() if k.lower() not in DROPPED},
            )
            await response.prepare(request)
            async for piece in answer.content.iter_any():
                await response.write(piece)
            return response

    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True, access_log=None))
    await runner.setup()
    host, _, port = str(config.get("listen", "127.0.0.1:8000")).rpartition(":")
    await web.TCPSite(runner, host or "127.0.0.1", int(port)).start()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await stop.wait()
    await runner.cleanup()
    await accelerator.close()
    await session.close()


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="spectre serve")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--config", type=Path)
    source.add_argument("--target")
    parser.add_argument("--drafter", action="extend", nargs="+", default=[])
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args(argv)
    logging.basicConfig(level=logging.INFO)
    if args.config:
        config = yaml.safe_load(args.config.read_bytes())
    else:
        config = {"listen": args.port, "models": {"target": {"urls": [args.target]}}}
        if args.drafter:
            config["models"]["target"]["drafters"] = ["drafter"]
            config["models"]["drafter"] = {"urls": args.drafter}
    uvloop.run(run(config))
    return 0
