"""Shows a drafter only the head and tail of a long context. The target always has all of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from spectre.compression.head_tail import head_and_tail

from .base import Drafter, Guess, Request

# The paper keeps a tenth. Up to this length a tail's prefill hides behind the target's, so
# shortening it would only cost acceptance.
KEPT_SHARE, ALWAYS_KEPT = 0.1, 2048
# How much of the drafter's window a context fills after a cut. The rest is for the answer: each
# further cut costs the drafter a prefill.
FILL = 0.75


@dataclass(slots=True)
class _Stream:
    prompt: list[int]
    cache_salt: str | None
    folded: int = 0  # tokens of the continuation that have become part of `prompt`


class Compressed:
    def __init__(self, drafter: Drafter, window: int) -> None:
        self._drafter, self._window = drafter, window
        self._streams: dict[int, _Stream] = {}

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        budget = max(ALWAYS_KEPT, int(len(prompt) * KEPT_SHARE))
        if min(budget, len(prompt)) >= self._window:
            budget = int(self._window * FILL)
        self._streams[stream] = state = _Stream(head_and_tail(prompt, budget), cache_salt)
        self._drafter.open(stream, state.prompt, cache_salt)

    def close(self, stream: int) -> None:
        self._streams.pop(stream, None)
        self._drafter.close(stream)

    async def draft(self, requests: Sequence[Request]) -> list[Guess]:
        return await self._drafter.draft([self._fit(request) for request in requests])

    def _fit(self, request: Request) -> Request:
        state, whole = self._streams[request.stream], request.continuation
        count = min(request.count, max(1, self._window // 16))
        if len(state.prompt) + len(whole) - state.folded + count >= self._window:
            # The newest tokens may be guesses that a rollback takes back, so they stay outside.
            loose = min(len(whole) - state.folded, self._window // 8)
            settled = whole[state.folded : len(whole) - loose]
            state.prompt = head_and_tail([*state.prompt, *settled], int(self._window * FILL))
            state.folded += len(settled)
            self._drafter.open(request.stream, state.prompt, state.cache_salt)
        return Request(request.stream, whole[state.folded :], count)
