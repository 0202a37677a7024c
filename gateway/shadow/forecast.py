"""The speed-up that the simulator predicts for a profile.

It runs as a child process: in a thread it would hold the GIL, and so delay the answers passing by.
"""

import asyncio
import contextlib
import logging
import time
from functools import partial

from spectre.gateway.failures import tasks
from spectre.gateway.failures.child import ChildProcess
from spectre.gateway.speculation.profile import Profile

logger = logging.getLogger(__name__)

LEAST_TOKENS = 100  # before a first prediction
REST_SECONDS = 300.0  # between two, unless the tokens have doubled
MAX_STREAMS = 64
RUN_SECONDS = 120.0
RETRY_SECONDS = (5.0, 60.0)  # after the first and the second failed simulation


async def predict(profile: Profile, streams: int) -> float | None:
    """None, with a warning, if the simulation fails."""
    try:
        async with contextlib.aclosing(ChildProcess(RUN_SECONDS)) as child:
            return round(await child.run(partial(_simulate, profile, streams)), 2)
    except (OSError, EOFError):
        logger.warning("the simulation of %s with %s failed", profile.target, profile.tail)
        return None


class Forecast:
    """One candidate's predicted speed-up, renewed now and then."""

    def __init__(self, turns: asyncio.Lock | None) -> None:
        """`turns` lets only one simulation run at a time. Without it, none is ever due."""
        self.speed_up: float | None = None
        self.streams = 1  # that it is for
        self.task: asyncio.Task[None] | None = None
        self._turns = turns
        self._tokens = 0
        self._at = time.monotonic()

    def is_due(self, tokens: int) -> bool:
        if not self._turns or tokens < LEAST_TOKENS or (self.task and not self.task.done()):
            return False
        return tokens >= 2 * self._tokens or time.monotonic() > self._at + REST_SECONDS

    def renew(self, profile: Profile, streams: int, tokens: int) -> None:
        async def run(streams: int) -> None:
            for pause in (0.0, *RETRY_SECONDS):
                await asyncio.sleep(pause)
                async with self._turns or contextlib.nullcontext():
                    speed_up = await predict(profile, streams)
                if speed_up is not None:
                    self.speed_up, self.streams = speed_up, streams
                    return

        self._tokens, self._at = tokens, time.monotonic()
        self.task = tasks.spawn(run(min(streams, MAX_STREAMS)), "shadow forecast")


def _simulate(profile: Profile, streams: int) -> float:
    from spectre.gateway.simulation.predict import speed_up

    return float(speed_up(profile, streams))
