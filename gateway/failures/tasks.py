"""Background tasks whose failures are logged and counted, and tasks that fail together."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from prometheus_client import Counter

logger = logging.getLogger(__name__)

FIRST_PAUSE, LAST_PAUSE = 0.5, 30.0  # seconds before a restart, doubling with each failure
FAILURES = Counter(
    "spectre_task_failures", "Unexpected exceptions in background tasks", ["task"], registry=None
)

T = TypeVar("T")

_running: set[asyncio.Task[Any]] = set()  # the event loop holds tasks only weakly


def spawn(coroutine: Coroutine[Any, Any, T], name: str, eager: bool = False) -> asyncio.Task[T]:
    """Starts a task that nobody has to await. `name` is a metric's label, so it is a constant.

    From Python 3.12 on, an `eager` one runs up to its first wait before any other callback.
    """
    options: dict[str, Any] = {"eager_start": True} if eager and sys.version_info >= (3, 12) else {}
    task = asyncio.Task(coroutine, loop=asyncio.get_running_loop(), name=name, **options)
    _running.add(task)
    task.add_done_callback(_ended)
    return task


def keep_running(make: Callable[[], Coroutine[Any, Any, None]], name: str) -> asyncio.Task[None]:
    """Like `spawn`, but starts over after an exception. It ends by returning or when cancelled."""

    async def restart() -> None:
        loop, pause = asyncio.get_running_loop(), FIRST_PAUSE
        while True:
            started = loop.time()
            try:
                return await make()
            except Exception as error:
                report(name, error)
            if loop.time() - started > LAST_PAUSE:
                pause = FIRST_PAUSE
            await asyncio.sleep(pause)
            pause = min(2 * pause, LAST_PAUSE)

    return spawn(restart(), name)


async def gather_or_cancel(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the others."""
    calls = list(calls)
    if len(calls) == 1:  # the usual case, which needs no task
        return [await calls[0]]
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def report(name: str, error: BaseException) -> None:
    """Logs and counts an exception that a task did not expect."""
    FAILURES.labels(name).inc()
    logger.error("the background task %r failed", name, exc_info=error)


def _ended(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        report(task.get_name(), error)
