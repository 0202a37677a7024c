"""Shows a drafter a shortened prompt. The target always has all of it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spectre.compression.head_tail import head_and_tail
from spectre.gateway.drafters.compressor import Compressor
from spectre.gateway.drafters.prompt_budget import LADDER, SHORT, Throughputs, prompt_budget
from spectre.gateway.engines.base import STILL_PREFILLING, Drafter
from spectre.gateway.failures.tasks import spawn
from spectre.gateway.speculation.drafts import NO_DRAFT, DraftRequest, DraftResult
from spectre.gateway.speculation.lookup import SharedTokens
from spectre.gateway.vocabulary.base import Vocabulary

DECAY = 0.9  # of the mean context, for each request
SAMPLED = 8  # of a call's requests count toward it
# Tokens that all sequences together are shown of their prompts. A drafter keeps copies of them, and
# one that is sent whole contexts has to encode them for every call.
SHOWN_TOKENS, SHOWN_TOKENS_KEPT_BY_TAIL = 1 << 20, 1 << 22
SEQUENCE_SHARE = 8  # a new sequence gets at most this part of what is left, so later ones get some


@dataclass(slots=True)
class _State:
    prompt: Sequence[int]
    pending: asyncio.Future[None] | None = None  # set while the drafter has no version yet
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
        throughputs: Callable[[], Throughputs],
        shown_tokens: int = SHOWN_TOKENS,
    ) -> None:
        self._drafter, self._compressor, self._vocabulary = drafter, compressor, vocabulary
        self._window, self._throughputs = window, throughputs
        self._sequences: dict[int, _State] = {}
        self._tokens_left = shown_tokens
        self._for_one_prompt = shown_tokens // 2  # so that many samples leave others a share
        self._taken = Counter[int]()  # by the id of a prompt, which its samples share
        self._context = 0.0  # the mean of recent calls: the length at which throughput was measured
        self._last_budget = 0  # the budget of the last prompt that was cut

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        self._forget(sequence)
        self._sequences[sequence] = state = _State(prompt)
        settings = self._compressor.settings
        throughputs = self._throughputs()
        budget = prompt_budget(
            len(prompt), settings, self._window, throughputs, self._context, self._last_budget
        )
        self._last_budget = budget if budget < len(prompt) else self._last_budget
        taken = self._taken[id(prompt)]
        room = min(self._tokens_left, self._for_one_prompt - taken) if taken else self._tokens_left
        if budget > (share := room // SEQUENCE_SHARE):
            budget = min(budget, max((step for step in LADDER if step <= share), default=SHORT))
        state.budget = budget
        self._tokens_left -= budget
        self._taken[id(prompt)] += budget

        def show(version: Sequence[int]) -> None:
            state.length = len(version)
            _release(state)
            self._drafter.open(sequence, version, cache_salt)

        async def shorten(vocabulary: Vocabulary) -> None:
            async for version in self._compressor.versions(prompt, budget, vocabulary, cache_salt):
                show(version)

        if len(prompt) <= budget:
            show(prompt)
        elif self._vocabulary is None:
            show(SharedTokens.of(head_and_tail(prompt, budget)))
        else:
            state.pending = asyncio.get_running_loop().create_future()
            state.task = spawn(shorten(self._vocabulary), "compression")

    def close(self, sequence: int) -> None:
        self._forget(sequence)
        self._drafter.close(sequence)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        """A sequence whose prompt is still being shortened holds up no other."""
        states = self._sequences
        ready = [r for r in requests if (state := states.get(r.sequence)) and not state.pending]
        contexts = [states[each.sequence].length + each.length for each in ready[:SAMPLED]]
        results = await self._drafter.draft(ready) if ready else []
        for context, result in zip(contexts, results, strict=False):
            if not result.prefilling:
                self._context = DECAY * (self._context or context) + (1 - DECAY) * context
        if len(ready) == len(requests):
            return results
        opened = {r.sequence: state for r in requests if (state := states.get(r.sequence))}
        if not ready and (futures := [each.pending for each in opened.values() if each.pending]):
            # Waiting keeps the caller from asking again in a tight loop.
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        found = dict.fromkeys(opened, STILL_PREFILLING)
        found.update(zip([each.sequence for each in ready], results, strict=True))
        return [found.get(request.sequence, NO_DRAFT) for request in requests]

    def _forget(self, sequence: int) -> None:
        if state := self._sequences.pop(sequence, None):
            self._tokens_left += state.budget
            self._taken[key := id(state.prompt)] -= state.budget
            if not self._taken[key]:
                del self._taken[key]
            _release(state)
            if state.task:
                state.task.cancel()


def _release(state: _State) -> None:
    if state.pending:
        state.pending.set_result(None)
        state.pending = None
