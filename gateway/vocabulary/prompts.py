"""Converts each prompt once, however many samples of a request have it."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

LONG = 1024  # tokens

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class Prompt(Generic[T]):
    """It lives as long as a sequence holds it."""

    ids: Sequence[int]
    convert: Callable[[Sequence[int]], Awaitable[T]]
    lock: asyncio.Lock
    result: T | None = None

    async def converted(self) -> T:
        if self.result is None:
            async with self.lock:
                self.result = self.result or await self.convert(self.ids)
        return self.result


class Prompts(Generic[T]):
    def __init__(self, convert: Callable[[Sequence[int]], Awaitable[T]]) -> None:
        self._convert = convert
        self._open: WeakValueDictionary[Hashable, Prompt[T]] = WeakValueDictionary()
        # Long ones go one at a time, or each turn of the event loop would run a slice of them all.
        self._long = asyncio.Lock()

    def share(self, ids: Sequence[int], cache_salt: str | None) -> Prompt[T]:
        key = cache_salt, len(ids), *ids[:: 1 + len(ids) // 64]
        prompt = self._open.get(key)
        if prompt is None or (prompt.ids is not ids and prompt.ids != ids):
            lock = self._long if len(ids) > LONG else asyncio.Lock()
            self._open[key] = prompt = Prompt(ids, self._convert, lock)
        return prompt
