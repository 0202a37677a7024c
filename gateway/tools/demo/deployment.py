"""Brings the demo's servers up, watches them, and takes them down."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
from tqdm import tqdm

from spectre.gateway.tools.demo.launch import Launch
from spectre.gateway.tools.demo.servers import Server, stop_all
from spectre.gateway.tools.terminal import log

POLL_SECONDS = 0.5
START_SECONDS = 1800  # a GPU's first start compiles kernels
LINK_SECONDS = 60
PROBLEM_SECONDS = 10  # the gateway's first probes may fail and then recover


class Deployment:
    def __init__(self, launch: Launch, session: aiohttp.ClientSession, logs: Path) -> None:
        self._launch = launch
        self._session = session
        self._logs = logs
        self._servers: list[Server] = []

    async def start(self) -> None:
        """The gateway comes last: once it is ready, everything is."""
        for roles in self._launch.engine_order():
            for role in roles:
                self._servers.append(self._launch.start_engine(role, self._logs))
            await self._await_ready(self._servers[-len(roles) :])
        self._servers.append(self._launch.start_gateway(self._logs))
        await self._await_ready(self._servers[-1:])

    async def await_drafting(self) -> str | None:
        """Returns why there will be no drafts, or None once there are."""
        problem, since = None, 0.0
        async for seconds in self._ticks():
            status = await self._get(self._launch.url("gateway") + "/spectre/status")
            state = (status and status["models"]["target"]["replicas"][0].get("speculation")) or {}
            if state.get("drafting"):
                return None
            if state.get("problem") != problem:
                problem, since = state.get("problem"), seconds
            if seconds > LINK_SECONDS or (problem and seconds - since > PROBLEM_SECONDS):
                break
        return problem or f"the gateway is not drafting after {LINK_SECONDS} s"

    async def hold(self) -> None:
        """Until cancelled, or until the target or the gateway dies."""
        drafter = next(server for server in self._servers if server.name == "drafter")
        async for _ in self._ticks(spared=drafter):
            if drafter.exited():
                break
        log(f"warning: {drafter.failure()}\nThe target goes on without it.")
        async for _ in self._ticks(spared=drafter):
            pass

    async def blame(self) -> None:
        """After a failed request: raises if a server's death was the cause."""
        async for seconds in self._ticks():
            if seconds > 6:  # SGLang lingers for 5 s after a crash
                return

    def stop(self) -> None:
        stop_all(self._servers)

    async def _await_ready(self, servers: list[Server]) -> None:
        waiting = list(servers)
        with tqdm(bar_format="{desc} {elapsed}", leave=False, disable=None) as clock:
            logged = 0.0
            async for seconds in self._ticks():
                for server in list(waiting):
                    url = self._launch.url(server.name)
                    if await self._get(self._launch.ready_url(server.name), json=False):
                        waiting.remove(server)
                        log(f"The {server.name} is up at {url} after {seconds:.0f} s")
                if not waiting:
                    return
                if seconds > START_SECONDS:
                    raise waiting[0].failure(f"is not ready after {START_SECONDS} s")
                text = "Waiting for the " + " and the ".join(server.name for server in waiting)
                clock.set_description_str(text)
                if not sys.stderr.isatty() and seconds - logged > 15:
                    log(f"{text} ({(logged := seconds):.0f} s)")

    async def _ticks(self, spared: Server | None = None) -> AsyncIterator[float]:
        """Seconds since the first tick. Raises once a server has died."""
        began = time.monotonic()
        while True:
            for server in self._servers:
                if server is not spared and server.exited():
                    raise server.failure()
            yield time.monotonic() - began
            await asyncio.sleep(POLL_SECONDS)

    async def _get(self, url: str, *, json: bool = True) -> Any:
        """None unless the answer is a success."""
        try:
            async with self._session.get(url, timeout=aiohttp.ClientTimeout(5)) as response:
                response.raise_for_status()
                return await response.json() if json else True
        except (aiohttp.ClientError, OSError):
            return None
