"""Sends the same prompts to every side, in turns, so that drift in speed hits all alike."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools.bench import counters
from spectre.gateway.tools.bench.native_load import LoadWindow, NativeUser
from spectre.gateway.tools.bench.prompts import Messages, Prompt
from spectre.gateway.tools.stream import Answer, AnswerError, ask
from spectre.gateway.tools.terminal import ToolError

WARM_TOKENS = 4  # more than one, so that the drafter reads the prompt too


@dataclass(frozen=True)
class Trial:
    prompt: Prompt
    repeat: int
    answer: Answer
    wall_seconds: float  # its share of its wave's time
    native_load: float | None = None
    wave: str | None = None  # the place of its wave's first prompt; None: it ran alone


@dataclass(frozen=True)
class Failure:
    prompt: Prompt
    repeat: int
    error: str


@dataclass
class Side:
    name: str
    server: Endpoint
    drafts: bool = True
    is_gateway: bool = False
    trials: list[Trial] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    growth: counters.Counters = field(default_factory=dict)  # during its timed waves
    native_server: Endpoint | None = None  # None: itself if a gateway, else the user's own
    windows: list[LoadWindow] = field(default_factory=list)  # the native user's, one for each wave


@dataclass(frozen=True)
class Workload:
    prompts: list[Prompt]
    body: dict[str, Any]  # all but the messages and the salt
    concurrency: int = 1
    repeats: int = 1
    warm: bool = False
    salt: str | None = None  # one for all requests, so that a later run finds the prompts cached
    native: NativeUser | None = None
    native_loads: tuple[float, ...] = ()  # shares of the time

    def waves(self) -> list[list[Prompt]]:
        starts = range(0, len(self.prompts), self.concurrency)
        return [self.prompts[start : start + self.concurrency] for start in starts]


class Run:
    """Fills in the sides as it goes, so a cancelled run keeps what it has measured."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        work: Workload,
        done: Callable[[int], object] = lambda _: None,
    ) -> None:
        self._session = session
        self._work = work
        self._done = done

    async def measure(self, sides: list[Side]) -> None:
        for side in sides:
            await self.greet(side)
        if self._work.native:
            await self._work.native.calibrate(self._session)
        for index, load in enumerate(self._work.native_loads or (None,)):
            await self._alternate(sides, load, index * self._work.repeats)

    async def _alternate(self, sides: list[Side], load: float | None, first_repeat: int) -> None:
        # Each group rotates by itself: one count for all would give a group the same order
        # every time, whenever the number of sides divides the number of groups.
        turns: dict[str, int] = {}
        for wave in self._work.waves():
            shared_salts = [self._work.salt or _salt() for _ in wave]
            turn = turns.get(wave[0].group, len(turns))
            turns[wave[0].group] = turn + self._work.repeats
            if self._work.warm:
                for side in sides:
                    await self._send(side, wave, shared_salts, max_tokens=WARM_TOKENS)
            for repeat in range(first_repeat, first_repeat + self._work.repeats):
                first = (turn + repeat) % len(sides)
                for side in sides[first:] + sides[:first]:
                    shared = self._work.warm or self._work.salt
                    salts = shared_salts if shared else [_salt() for _ in wave]
                    await self.time(side, wave, salts, repeat, load)

    async def greet(self, side: Side) -> None:
        """An engine's first request is slow, and a wrong URL or key should not cost a run."""
        hello = [{"role": "user", "content": "Count from one to ten."}]
        reply = await self._ask(side, hello, _salt(), max_tokens=WARM_TOKENS)
        if isinstance(reply, AnswerError):
            raise ToolError(f"{side.name} ({side.server.url}) failed a first request: {reply}")
        side.is_gateway = await counters.read(self._session, side.server) is not None

    async def time(
        self, side: Side, wave: list[Prompt], salts: list[str], repeat: int, load: float | None
    ) -> None:
        before = await self._counters(side)
        if load is None or not (user := self._work.native):
            replies = await self._send(side, wave, salts)
        else:
            server = side.native_server or (side.server if side.is_gateway else user.server)
            seed = f"{wave[0].place}/{repeat}"  # the same for every side
            async with user.at_work(self._session, server, load, seed) as window:
                replies = await self._send(side, wave, salts)
            side.windows.append(window)
        durations = [reply.seconds for reply in replies if isinstance(reply, Answer)]
        for prompt, reply in zip(wave, replies, strict=True):
            if isinstance(reply, Answer):
                share = max(durations) * reply.seconds / sum(durations)
                side.trials.append(Trial(prompt, repeat, reply, share, load, wave[0].place))
            else:
                side.failures.append(Failure(prompt, repeat, str(reply)))
        self._done(len(wave))
        if len(durations) == len(wave):
            counters.add_growth(side.growth, before, await self._counters(side))

    async def _counters(self, side: Side) -> counters.Counters | None:
        return await counters.read(self._session, side.server) if side.is_gateway else None

    async def _send(
        self, side: Side, wave: list[Prompt], salts: list[str], **changes: Any
    ) -> list[Answer | AnswerError]:
        pairs = zip(wave, salts, strict=True)
        return await asyncio.gather(*(self._ask(side, p.messages, s, **changes) for p, s in pairs))

    async def _ask(
        self, side: Side, messages: Messages, salt: str, **changes: Any
    ) -> Answer | AnswerError:
        body = dict(self._work.body, messages=messages, cache_salt=salt, **changes)
        if "min_tokens" in body:
            body["min_tokens"] = min(body["min_tokens"], body["max_tokens"])
        try:
            return await ask(self._session, side.server, body, drafts=side.drafts)
        except AnswerError as error:
            return error


def _salt() -> str:
    """Engines share cached prefixes only between requests with the same salt."""
    return secrets.token_hex(16)
