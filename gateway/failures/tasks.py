"""Background tasks whose failures are logged and counted, and tasks that fail together."""

import asyncio
import contextvars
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

    An `eager` one runs up to its first wait before this returns.
    """
    loop = asyncio.get_running_loop()
    task = _eager_task(loop, coroutine, name) if eager else loop.create_task(coroutine, name=name)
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


def _eager_task(
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T], name: str
) -> asyncio.Task[T]:
    if sys.version_info >= (3, 12):
        return asyncio.Task(coroutine, loop=loop, name=name, eager_start=True)
    # A new task gives its first step to `call_soon`. Python 3.11 has no other way to get at it.
    steps, context = [], contextvars.copy_context()
    vars(loop)["call_soon"] = lambda *step, context=None: steps.append(step)
    try:
        task = asyncio.Task(coroutine, loop=loop, name=name, context=context)
    finally:
        del vars(loop)["call_soon"]
    if caller := asyncio.current_task():
        asyncio._leave_task(loop, caller)
    try:
        for step in steps:
            context.run(*step)
    finally:
        if caller:
            asyncio._enter_task(loop, caller)
    return task


def _ended(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        report(task.get_name(), error)
