"""Shows a drafter a shortened prompt. The target always has all of it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from spectre.compression.head_tail import head_and_tail
from spectre.gateway.drafters.compressor import Compressor
from spectre.gateway.drafters.prompt_budget import LADDER, SHORT, Pace, allowance
from spectre.gateway.engines.base import Drafter
from spectre.gateway.failures.tasks import spawn
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.lookup import SharedTokens
from spectre.gateway.vocabulary.base import Vocabulary

__all__ = ["Compressed", "Compressor", "Pace"]

NOT_YET = DraftResult((), prefilling=True)
MEMORY = 0.9  # of the mean context, for each request
SAMPLED = 8  # of a call's requests count toward it
# Tokens that all streams together are shown of their prompts. A drafter keeps copies of them, and
# one that is sent whole contexts has to encode them for every call.
SHOWN_TOKENS, SHOWN_TOKENS_KEPT_BY_TAIL = 1 << 20, 1 << 22
STREAM_SHARE = 8  # a new stream gets at most this part of what is left, so later ones get some


@dataclass(slots=True)
class _Stream:
    prompt: Sequence[int]
    shown: asyncio.Future[None] | None = None  # set while the drafter has no version yet
    length: int = 0  # of the version that it has
    budget: int = 0
    task: asyncio.Task[None] | None = None


class Compressed:
    def __init__(
        self,
        drafter: Drafter,
        compressor: Compressor,
        vocabulary: Vocabulary | None,
        window: int,
        pace: Callable[[], Pace],
        shown_tokens: int = SHOWN_TOKENS,
    ) -> None:
        self._drafter, self._compressor, self._vocabulary = drafter, compressor, vocabulary
        self._window, self._pace = window, pace
        self._streams: dict[int, _Stream] = {}
        self._left = shown_tokens
        self._for_one_prompt = shown_tokens // 2  # so that many samples leave others a share
        self._taken = Counter[int]()  # by the id of a prompt, which its samples share
        self._context = 0.0  # the mean of recent calls: the length at which the pace was measured
        self._last = 0  # the budget of the last prompt that was cut

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        self._forget(stream)
        self._streams[stream] = state = _Stream(prompt)
        settings = self._compressor.settings
        budget = allowance(
            len(prompt), settings, self._window, self._pace(), self._context, self._last
        )
        self._last = budget if budget < len(prompt) else self._last
        taken = self._taken[id(prompt)]
        room = min(self._left, self._for_one_prompt - taken) if taken else self._left
        if budget > (share := room // STREAM_SHARE):
            budget = min(budget, max((step for step in LADDER if step <= share), default=SHORT))
        state.budget = budget
        self._left -= budget
        self._taken[id(prompt)] += budget

        def show(version: Sequence[int]) -> None:
            state.length = len(version)
            _release(state)
            self._drafter.open(stream, version, cache_salt)

        async def shorten(vocabulary: Vocabulary) -> None:
            async for version in self._compressor.versions(prompt, budget, vocabulary, cache_salt):
                show(version)

        if len(prompt) <= budget:
            show(prompt)
        elif self._vocabulary is None:
            show(SharedTokens.of(head_and_tail(prompt, budget)))
        else:
            state.shown = asyncio.get_running_loop().create_future()
            state.task = spawn(shorten(self._vocabulary), "compression")

    def close(self, stream: int) -> None:
        self._forget(stream)
        self._drafter.close(stream)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        """A stream whose prompt is still being shortened holds up no other."""
        states = [self._streams.get(request.sequence) for request in requests]
        ready = {i: state for i, state in enumerate(states) if state and not state.shown}
        if not ready:
            # Waiting keeps the caller from asking again in a tight loop.
            if pending := [state.shown for state in states if state and state.shown]:
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            return [NOT_YET if state else DraftResult(()) for state in states]
        answers = await self._drafter.draft([requests[i] for i in ready])
        for (i, state), answer in zip(islice(ready.items(), SAMPLED), answers, strict=False):
            if not answer.prefilling:
                context = state.length + len(requests[i].continuation)
                self._context = MEMORY * (self._context or context) + (1 - MEMORY) * context
        if len(answers) == len(requests):
            return answers
        guesses = dict(zip(ready, answers, strict=True))
        return [
            guesses.get(i, NOT_YET if state else DraftResult(())) for i, state in enumerate(states)
        ]

    def _forget(self, stream: int) -> None:
        if state := self._streams.pop(stream, None):
            self._left += state.budget
            self._taken[key := id(state.prompt)] -= state.budget
            if not self._taken[key]:
                del self._taken[key]
            _release(state)
            if state.task:
                state.task.cancel()


def _release(state: _Stream) -> None:
    if state.shown:
        state.shown.set_result(None)
        state.shown = None
