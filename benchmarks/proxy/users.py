"""Clients that check every answer, and clients that behave badly."""

import asyncio
import contextlib
import random
import socket
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp

from benchmarks.proxy.backend import TOKEN, chat
from benchmarks.proxy.servers import CHAT, HEADERS, Server, raw_request

Habit = Callable[["User"], Awaitable[str]]  # makes one request, and says how it went

WHOLE = "whole"


class User:
    def __init__(self, gateway: Server, session: aiohttp.ClientSession, seed: int) -> None:
        self._gateway, self._session = gateway, session
        self._random = random.Random(seed)

    async def asks(self) -> str:
        return await self._checked(self._random.randint(1, 200), stream=False)

    async def streams(self) -> str:
        return await self._checked(self._random.randint(1, 60), stream=True, step=0.02)

    async def reads_slowly(self) -> str:
        """16 MB, far more than the sockets between hold, after a pause."""
        return await self._checked(500, stream=True, step=0.002, length=1 << 15, pause=3)

    async def leaves(self) -> str:
        """In mid-upload, before the answer or inside it, perhaps with megabytes unread."""
        length = self._random.choice([1, 1, 1, 1 << 16])
        body = chat(10**9, stream=True, step=self._random.choice([0.02, 60]), length=length)
        sent = raw_request(body)[: self._random.choice([50, 500, None, None])]
        loop = asyncio.get_running_loop()
        with socket.socket() as sock:
            sock.setblocking(False)
            await loop.sock_connect(sock, ("127.0.0.1", self._gateway.port))
            await loop.sock_sendall(sock, sent)
            await asyncio.sleep(self._random.choice([0, 0.01, 0.1, 1]))
        return "left"

    async def _checked(
        self, tokens: int, stream: bool, step: float = 0, length: int = 1, pause: float = 0
    ) -> str:
        body, seen, last = chat(tokens, stream, step, length), 0, b""
        try:
            async with self._session.post(self._gateway.url + CHAT, data=body) as response:
                if response.status != 200:
                    return f"status {response.status}"
                await asyncio.sleep(pause)
                async for data in response.content.iter_any():
                    seen, last = seen + data.count(TOKEN.encode()), last[-20:] + data[-20:]
        except aiohttp.ClientPayloadError:
            return "visibly cut"
        except (aiohttp.ClientError, TimeoutError) as error:
            return type(error).__name__
        ended = last.endswith(b"data: [DONE]\n\n" if stream else b"}")
        return WHOLE if seen == tokens and ended else "silently wrong"


@contextlib.asynccontextmanager
async def crowd(
    gateway: Server, habits: dict[Habit, int], rest: float = 0
) -> AsyncIterator[Counter[str]]:
    """Users who repeat their habit. On the way out, each finishes its last request."""
    outcomes: Counter[str] = Counter()
    over = asyncio.Event()

    async def repeat(habit: Habit, user: User) -> None:
        while not over.is_set():
            outcome = await habit(user)
            outcomes[outcome] += 1
            await asyncio.sleep(rest)

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=60)
    async with (
        aiohttp.ClientSession(connector=connector, headers=HEADERS, timeout=timeout) as session,
        asyncio.TaskGroup() as group,
    ):
        everyone = (habit for habit, count in habits.items() for _ in range(count))
        for seed, habit in enumerate(everyone):
            group.create_task(repeat(habit, User(gateway, session, seed)))
        yield outcomes
        over.set()
