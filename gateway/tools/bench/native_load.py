"""A tail's own user: one request at a time, with random pauses between them."""

import asyncio
import contextlib
import math
import random
import secrets
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

import aiohttp

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools.stream import Answer, AnswerError, ask
from spectre.gateway.tools.terminal import ToolError

# Always the same, so that the time to first token varies only with what the tail is doing.
QUESTION = "Tell me a long story about a lighthouse keeper."
TOKENS = 24
CALIBRATIONS = 3
RETRY_SECONDS = 0.5


@dataclass
class LoadWindow:
    """What the user got while the target answered one wave."""

    load: float
    seconds: float = 0
    answers: list[Answer] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


@dataclass
class NativeUser:
    model: str
    server: Endpoint
    answer_seconds: float = 0  # on the idle tail

    async def calibrate(self, session: aiohttp.ClientSession) -> None:
        try:
            answers = [await self._ask(session, self.server) for _ in range(1 + CALIBRATIONS)]
        except AnswerError as error:
            raise ToolError(f"the native user's first request failed: {error}") from None
        self.answer_seconds = statistics.median(answer.seconds for answer in answers[1:])

    @contextlib.asynccontextmanager
    async def at_work(
        self, session: aiohttp.ClientSession, server: Endpoint, load: float, seed: str
    ) -> AsyncIterator[LoadWindow]:
        """At the end the last answer is awaited: dropping it would hide a starved user."""
        window, over = LoadWindow(load), asyncio.Event()

        async def work() -> None:
            for pause in pauses(load, self.answer_seconds, seed):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await over.wait()
                if over.is_set():
                    return
                try:
                    window.answers.append(await self._ask(session, server))
                except AnswerError as error:
                    window.errors.append(str(error))
                    await asyncio.sleep(RETRY_SECONDS)

        began, task = time.perf_counter(), asyncio.create_task(work())
        try:
            yield window
            over.set()
            await task
            window.seconds = time.perf_counter() - began
        finally:
            task.cancel()

    async def _ask(self, session: aiohttp.ClientSession, server: Endpoint) -> Answer:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": QUESTION}],
            "max_tokens": TOKENS,
            "temperature": 0,
            "cache_salt": secrets.token_hex(16),
        }
        return await ask(session, server, body)


def pauses(load: float, answer_seconds: float, seed: str) -> Iterator[float]:
    """Exponential, with the mean that keeps an undisturbed tail busy for `load` of the time."""
    generator, strata = random.Random(seed), 4
    while load:
        mean = answer_seconds * (1 - load) / load
        # One from each quarter of the distribution in turn, so that a short run is near the mean.
        for stratum in generator.sample(range(strata), strata):
            yield -mean * math.log(1 - (stratum + generator.random()) / strata)
