"""Turns the signals that end a tool into one orderly cancellation."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any


def run_until_signalled(work: Coroutine[Any, Any, None]) -> int | None:
    """Returns the signal that cancelled the work, or None if it ran to its end."""

    async def guarded() -> int | None:
        task = asyncio.ensure_future(work)
        received: list[int] = []

        def cancel(number: int) -> None:
            if not received:  # a second Ctrl-C must not cut the clean-up short
                received.append(number)
                task.cancel()

        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, cancel, number)
        try:
            await task
        except asyncio.CancelledError:
            if not received:
                raise
            return received[0]
        return None

    return asyncio.run(guarded())
