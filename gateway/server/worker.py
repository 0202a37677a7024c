"""Runs one gateway under the operating system's signals, and keeps its config current."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
from typing import Any

from spectre.gateway.config import reload
from spectre.gateway.config.reload import ConfigSource
from spectre.gateway.config.schema import Config
from spectre.gateway.failures.causes import describe
from spectre.gateway.failures.shortage import shortage
from spectre.gateway.server.app import Gateway
from spectre.gateway.server.listeners import Listeners
from spectre.gateway.server.peers import Peers
from spectre.gateway.server.signals import SIGNALS

logger = logging.getLogger("spectre.gateway")

# More than a round of speculation holds at once, or each round would set off several collections.
YOUNG_OBJECTS = 10_000


async def serve(
    config: Config,
    source: ConfigSource | None,
    listeners: Listeners,
    peers: Peers | None = None,
    supervisor: int | None = None,
) -> None:
    events = {number: asyncio.Event() for number in SIGNALS}
    for number, event in events.items():
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    asyncio.get_running_loop().set_exception_handler(_log_loop_error)
    gateway = Gateway(config, peers)
    await gateway.start(listeners)
    gc.freeze()  # later collections, which pause every stream, skip the imported modules
    gc.set_threshold(YOUNG_OBJECTS)
    scheme = "https" if config.tls else "http"
    logger.info("listening on %s://%s", scheme, config.listen, extra={"models": [*config.models]})

    async def terminate() -> None:
        await events[signal.SIGTERM].wait()
        logger.info("draining", extra={"in_flight": gateway.proxy.budget.requests})
        await gateway.drain()
        events[signal.SIGINT].set()

    async def follow_supervisor() -> None:
        while os.getppid() == supervisor:
            await asyncio.sleep(reload.POLL_SECONDS)
        events[signal.SIGTERM].set()

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(terminate())]
        if source:
            tasks.append(group.create_task(keep_current(gateway, source, events[signal.SIGHUP])))
        if supervisor:
            tasks.append(group.create_task(follow_supervisor()))
        await events[signal.SIGINT].wait()
        for task in tasks:
            task.cancel()
    await gateway.close()
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    logger.info("stopped")


def _log_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if lack := shortage(context.get("exception")):
        logger.warning("a connection failed: %s", lack)
    else:
        loop.default_exception_handler(context)


async def keep_current(gateway: Gateway, source: ConfigSource, hangup: asyncio.Event) -> None:
    gateway.report(source.error)
    due = False
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(reload.POLL_SECONDS):
                await hangup.wait()
        due = due or hangup.is_set()
        hangup.clear()
        try:
            # In a thread: a network file system that hangs must not stop the streams.
            due = due or await asyncio.to_thread(source.changed)
            if not due:
                continue
            if await asyncio.to_thread(source.reload):
                await gateway.apply(source.config)
            error = source.error
        except Exception as failure:  # whatever a file holds, the old config serves on
            if shortage(failure):
                continue  # a reload that is due stays so
            logger.exception("the reload failed")
            error = f"the reload failed: {describe(failure)}"
        due = False
        gateway.report(error)
        gateway.metrics.reloads.labels("refused" if error else "applied").inc()
        if error:
            logger.error("config refused, the previous one stays: %s", error)
        else:
            logger.info("config reloaded", extra={"generation": gateway.applied.generation})
