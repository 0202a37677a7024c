"""The speed-up that the simulator predicts for a profile.

It runs as a child process: in a thread it would hold the GIL, and so delay the answers passing by.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from functools import partial

from spectre.gateway.failures import tasks
from spectre.gateway.failures.child import ChildProcess
from spectre.gateway.shadow.groups import Group
from spectre.gateway.speculation.profile import Profile

logger = logging.getLogger(__name__)

LEAST_TOKENS = 100  # before a first prediction
REST_SECONDS = 300.0  # between two, unless the tokens have doubled
MAX_STREAMS = 64
RUN_SECONDS = 120.0
RETRY_SECONDS = (5.0, 60.0)  # after the first and the second failed simulation

Profiles = Mapping[Group | None, Profile]  # None: of all answers


async def predict(profiles: Profiles, streams: int) -> dict[Group | None, float]:
    """Each one's speed-up. Empty, with a warning, if a simulation fails."""
    found: dict[Group | None, float] = {}
    async with contextlib.aclosing(ChildProcess(RUN_SECONDS)) as child:
        for group, profile in profiles.items():
            if group and profile == profiles.get(None) and None in found:  # it has every answer
                found[group] = found[None]
                continue
            try:
                found[group] = round(await child.run(partial(_simulate, profile, streams)), 2)
            except (OSError, EOFError):
                logger.warning("the simulation of %s with %s failed", profile.target, profile.tail)
                return {}
    return found


class Forecast:
    """One candidate's predicted speed-ups, renewed now and then."""

    def __init__(self, turns: asyncio.Lock | None) -> None:
        """`turns` lets only one simulation run at a time. Without it, none is ever due."""
        self.speed_ups: dict[Group | None, float] = {}
        self.streams = 1  # that they are for
        self.task: asyncio.Task[None] | None = None
        self._turns = turns
        self._tokens = 0
        self._at = time.monotonic()

    def is_due(self, tokens: int) -> bool:
        if not self._turns or tokens < LEAST_TOKENS or (self.task and not self.task.done()):
            return False
        return tokens >= 2 * self._tokens or time.monotonic() > self._at + REST_SECONDS

    def renew(self, profiles: Profiles, streams: int, tokens: int) -> None:
        async def run(streams: int) -> None:
            for pause in (0.0, *RETRY_SECONDS):
                await asyncio.sleep(pause)
                async with self._turns or contextlib.nullcontext():
                    speed_ups = await predict(profiles, streams)
                if speed_ups:
                    self.speed_ups, self.streams = speed_ups, streams
                    return

        self._tokens, self._at = tokens, time.monotonic()
        self.task = tasks.spawn(run(min(streams, MAX_STREAMS)), "shadow forecast")


def _simulate(profile: Profile, streams: int) -> float:
    from spectre.gateway.simulation.predict import speed_up

    return float(speed_up(profile, streams))
