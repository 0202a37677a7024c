"""Scripted drafts on a link of their own, so that no gateway's choices come into the result."""

import asyncio
import contextlib
import itertools
import random
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal

import msgspec

from benchmarks.gpu.client import Answer, Client
from benchmarks.gpu.tail import WRONG
from spectre.engine_patches.protocol import Closed, Commit, Draft, Verdict
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.runtime.link import Announced, Link, connect

Kind = Literal["silent", "right", "wrong", "erratic"]

AHEAD = 96  # tokens of a right draft, which is renewed when half of them are committed
ERRATIC_RIGHT = 0.85
CLOSE_SECONDS = 30


class Drafter:
    """Drafts from known answers, and keeps the target's verdicts."""

    def __init__(self, client: Client, url: str, kind: Kind, wait: float) -> None:
        self.id = secrets.token_hex(8)
        self.commits: list[Commit] = []
        self.widths: set[int] = set()
        self._client, self._url, self._kind, self._wait = client, url, kind, wait
        self._answers: dict[int, list[int]] = {}  # by the prompt's first token
        self._open: dict[int, list[int]] = {}  # the same, by sequence
        self._renew_at: dict[int, int] = {}
        self._closed: asyncio.Queue[Closed] = asyncio.Queue()
        self._random, self._requests = random.Random(0), itertools.count()

    async def generate(self, prompt: list[int], known: list[int], **sampling: Any) -> Answer:
        """Once all calls have returned, `commits` is complete: the link may lag the answers."""
        self._answers[prompt[0]] = known
        tag = f"{self.id}.{next(self._requests)}"
        answer = await self._client.generate(self._url, prompt, len(known), tag=tag, **sampling)
        await asyncio.wait_for(self._closed.get(), CLOSE_SECONDS)
        return answer

    async def follow(self, link: Link) -> None:
        while True:
            places = [place for message in await link.receive() for place in self._read(message)]
            newest = [place for place in dict(places).items() if place[0] in self._open]
            link.send(tuple(filter(None, itertools.starmap(self._draft, newest))))

    def _read(self, message: Announced | Verdict | Closed) -> list[tuple[int, int]]:
        """The sequences that have moved on, each with the length of its answer."""
        if isinstance(message, Announced):
            self._open[message.sequence] = self._answers[msgspec.msgpack.decode(message.prompt)[0]]
            return [(message.sequence, len(message.output))]
        if isinstance(message, Closed):
            del self._open[message.sequence]
            if message.reason != "retracted":
                self._closed.put_nowait(message)
            return []
        if message.step:
            self.commits += message.commits
            self.widths.add(message.step.width)
        return [(each.sequence, each.position + len(each.tokens)) for each in message.commits]

    def _draft(self, sequence: int, position: int) -> Draft | None:
        right, rand = self._open[sequence][position : position + AHEAD], self._random
        if self._kind == "silent" or not right or position < self._renew_at.get(sequence, 0):
            return None
        if self._kind == "erratic":
            tokens = [token if rand.random() < ERRATIC_RIGHT else WRONG for token in right]
            limit = rand.choice([0, 2, 7, 15])
            overrides = bytes(rand.getrandbits(1) for _ in tokens)
            return Draft(sequence, position, tuple(tokens), limit, self._wait, overrides=overrides)
        if self._kind == "right":
            self._renew_at[sequence] = position + AHEAD // 2
        tokens = right if self._kind == "right" else [WRONG] * len(right)
        return Draft(sequence, position, tuple(tokens), wait=self._wait, overrides=b"\1" * AHEAD)


@contextlib.asynccontextmanager
async def linked(client: Client, url: str, kind: Kind, wait: float = 0.0) -> AsyncIterator[Drafter]:
    """`wait`: the seconds that a draft asks the target to wait for the next."""
    drafter = Drafter(client, url, kind, wait)
    async with (
        connect(client.session, Endpoint(url), drafter.id) as link,
        asyncio.TaskGroup() as tasks,
    ):
        following = tasks.create_task(drafter.follow(link))
        yield drafter
        following.cancel()


def accepted(commits: Sequence[Commit]) -> tuple[int, int]:
    """Of the link's draft tokens: how many were accepted, and how many verified."""
    kept = sum(min(len(each.tokens) - 1, each.verified) for each in commits)
    return kept, sum(each.verified for each in commits)


def accepted_local(commits: Sequence[Commit]) -> tuple[int, int]:
    """The same of the head's."""
    kept = sum(min(len(each.tokens) - 1, each.local_verified) for each in commits)
    return kept, sum(each.local_verified for each in commits)
