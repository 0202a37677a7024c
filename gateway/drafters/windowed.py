"""Keeps any context inside a tail's window, as the answer grows."""

from collections.abc import Sequence
from dataclasses import dataclass

from spectre.compression.head_tail import head_and_tail

from .base import Drafter, Guess, Request

# How much of the window a context fills after a cut. The rest is for the answer: each further
# cut costs the tail a prefill.
FILL = 0.75


@dataclass(slots=True)
class _Stream:
    prompt: Sequence[int]
    cache_salt: str | None
    folded: int = 0  # tokens of the continuation that have become part of `prompt`


class Windowed:
    def __init__(self, drafter: Drafter, window: int) -> None:
        self._drafter, self._window = drafter, window
        self._streams: dict[int, _Stream] = {}

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        if len(prompt) >= self._window:
            prompt = head_and_tail(prompt, int(self._window * FILL))
        self._streams[stream] = _Stream(prompt, cache_salt)
        self._drafter.open(stream, prompt, cache_salt)

    def close(self, stream: int) -> None:
        self._streams.pop(stream, None)
        self._drafter.close(stream)

    async def draft(self, requests: Sequence[Request]) -> list[Guess]:
        return await self._drafter.draft([self._fit(request) for request in requests])

    def _fit(self, request: Request) -> Request:
        state, whole = self._streams.get(request.stream), request.continuation
        if state is None:
            return request
        if not state.folded and len(state.prompt) + len(whole) + 16 * request.count < self._window:
            return request
        count = min(request.count, max(1, self._window // 16))
        if len(state.prompt) + len(whole) - state.folded + count >= self._window:
            # The newest tokens may be guesses that a rollback takes back, so they stay outside.
            loose = min(len(whole) - state.folded, self._window // 8)
            settled = whole[state.folded : len(whole) - loose]
            state.prompt = head_and_tail([*state.prompt, *settled], int(self._window * FILL))
            state.folded += len(settled)
            self._drafter.open(request.stream, state.prompt, state.cache_salt)
        fixed = max(0, request.settled - state.folded)
        return Request(request.stream, whole[state.folded :], count, fixed, request.brief)
