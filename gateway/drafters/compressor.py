"""Runs one target's compression in threads. It loads numpy with the first prompt that is cut."""

import asyncio
import hashlib
import logging
import threading
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from spectre.compression.head_tail import head_and_tail
from spectre.gateway.config import schema
from spectre.gateway.speculation.lookup import SharedTokens
from spectre.gateway.vocabulary.base import Vocabulary

if TYPE_CHECKING:
    from spectre.compression.lingua import Lingua
    from spectre.compression.shorten import Lexicon, Method

log = logging.getLogger(__name__)

MAX_WAITING = 8  # prompts for LLMLingua; further ones stay on head and tail
CACHED_RESULTS, CACHED_TOKENS = 64, 1 << 20

Key = tuple[bytes, int, str | None]  # the prompt's hash, the budget and the cache salt


class Compressor:
    """Shortens prompts for one target model."""

    def __init__(self, settings: schema.Compression) -> None:
        self.settings = settings
        self._fast = ThreadPoolExecutor(1, "compression")
        self._slow = ThreadPoolExecutor(1, "llmlingua")
        self._lingua_lock = asyncio.Lock()
        self._waiting = 0
        self._lexicon: Lexicon | None = None
        self._lingua: Lingua | None = None
        self._results: dict[Key, Sequence[int]] = {}  # LLMLingua's, the least recent first
        self._lock = threading.Lock()  # for `_results`
        self._latest: tuple[Key, Sequence[int]] | None = None  # for a request's further samples
        self._failing: set[str] = set()
        self._closed = False
        if settings.method == "llmlingua":
            self._slow.submit(self._warm_up)

    async def close(self) -> None:
        self._closed = True
        if self._lingua:
            await asyncio.to_thread(self._lingua.close)
        for threads in (self._fast, self._slow):
            threads.shutdown(wait=False)

    async def versions(
        self, prompt: Sequence[int], budget: int, vocabulary: Vocabulary, cache_salt: str | None
    ) -> AsyncIterator[Sequence[int]]:
        """A shorter prompt within milliseconds, and perhaps a better one later. Never raises."""
        if self._closed:
            yield head_and_tail(prompt, budget)
            return
        run = asyncio.get_running_loop().run_in_executor
        first, key = await run(self._fast, self._first_cut, prompt, budget, vocabulary, cache_salt)
        yield first
        if key is None or self._waiting >= MAX_WAITING:
            return
        # Prompts wait here, where one that is cancelled leaves nothing behind.
        self._waiting += 1
        try:
            await self._lingua_lock.acquire()
        finally:
            self._waiting -= 1
        if self._closed:
            self._lingua_lock.release()
            return
        job = run(self._slow, self._lingua_cut, prompt, key, vocabulary)
        job.add_done_callback(lambda _: self._lingua_lock.release())
        if (better := await asyncio.shield(job)) is not None:
            yield better

    def _first_cut(
        self, prompt: Sequence[int], budget: int, vocabulary: Vocabulary, cache_salt: str | None
    ) -> tuple[Sequence[int], Key | None]:
        """With the key of LLMLingua's result, where that has yet to be made."""
        key = hashlib.sha256(SharedTokens.of(prompt)).digest(), budget, cache_salt
        improves = self.settings.method == "llmlingua"
        if improves and (short := self._cached(key)) is not None:
            return short, None
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self._fast_cut(prompt, budget, vocabulary)
        return self._latest[1], key if improves else None

    def _fast_cut(
        self, prompt: Sequence[int], budget: int, vocabulary: Vocabulary
    ) -> Sequence[int]:
        method = self.settings.method
        short = None
        if method == "auto" or method == "query":
            short = self._attempt(prompt, budget, vocabulary, method)
        if short is None:
            short = self._attempt(prompt, budget, vocabulary, "head_tail")
        return SharedTokens.of(head_and_tail(prompt, budget)) if short is None else short

    def _lingua_cut(
        self, prompt: Sequence[int], key: Key, vocabulary: Vocabulary
    ) -> Sequence[int] | None:
        short = self._cached(key)  # the same prompt may have stood before it in the queue
        if short is None and self._lingua and not self._closed:
            short = self._attempt(prompt, key[1], vocabulary, self._lingua)
        if short is not None:
            with self._lock:
                results = self._results
                results[key] = short
                while (
                    len(results) > CACHED_RESULTS or sum(map(len, results.values())) > CACHED_TOKENS
                ):
                    del results[next(iter(results))]
        return short

    def _cached(self, key: Key) -> Sequence[int] | None:
        with self._lock:
            if key in self._results:
                self._results[key] = self._results.pop(key)
            return self._results.get(key)

    def _attempt(
        self, prompt: Sequence[int], budget: int, vocabulary: Vocabulary, method: "Method"
    ) -> Sequence[int] | None:
        name = method if isinstance(method, str) else "llmlingua"
        try:
            from spectre.compression.shorten import Lexicon, shorten

            lexicon = self._lexicon
            if lexicon is None or lexicon.pieces is not vocabulary.pieces:
                self._lexicon = lexicon = Lexicon(vocabulary.pieces, vocabulary.special)
            short = SharedTokens.of(shorten(prompt, budget, lexicon, method))
        except Exception as error:
            self._warn(name, error)
            return None
        self._failing.discard(name)
        return short

    def _warm_up(self) -> None:
        try:
            from spectre.compression.lingua import DEFAULT_MODEL, Lingua

            self._lingua = Lingua(self.settings.model or DEFAULT_MODEL)
            if not self._closed:
                self._lingua.start()
        except Exception as error:
            self._warn("llmlingua", error)

    def _warn(self, method: str, error: Exception) -> None:
        """Once, until the method has worked again."""
        if method not in self._failing and not self._closed:
            self._failing.add(method)
            # Only these are known to quote no prompt.
            safe = type(error).__name__ == "LinguaError" or isinstance(error, ImportError)
            cause = error if safe else type(error).__name__
            log.warning("compression by %s failed, so head and tail is used: %s", method, cause)
