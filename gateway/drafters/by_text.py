"""Drafts in the target's tokens from a tail that takes and gives only text."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from spectre.gateway.engines.base import (
    STILL_PREFILLING,
    Completion,
    DraftRejected,
    Engine,
)
from spectre.gateway.failures.tasks import gather_or_cancel
from spectre.gateway.speculation.drafts import NO_DRAFT, DraftRequest, DraftResult
from spectre.gateway.vocabulary.base import Vocabulary, as_drafter_error
from spectre.gateway.vocabulary.bridge import Bridge, to_text, to_vocabulary, turn_end
from spectre.gateway.vocabulary.excerpt import Excerpt
from spectre.gateway.vocabulary.healing import (
    MergeRules,
    encode_draft,
    hold_back,
    learn_merge_rules,
    tokens_to_rewrite,
)
from spectre.gateway.vocabulary.incremental import IncrementalText
from spectre.gateway.vocabulary.probes import learn_template
from spectre.gateway.vocabulary.prompts import Prompt, Prompts
from spectre.gateway.vocabulary.template import BOS

MAX_REFUSALS = 4  # in a row; after these, the length is not what the tail minds
LONGEST_TOKEN = 128  # characters
LONG = 1 << 14  # bytes; a turn of the event loop prepares one call with a longer text


@dataclass(frozen=True, slots=True)
class _TextFormat:
    """How text goes to this tail."""

    bridge: Bridge
    rules: MergeRules
    implicit_bos: tuple[bytes, ...]  # names of BOS, where the server adds that itself


@dataclass(slots=True)
class _State:
    prompt: Prompt[tuple[bytes, bool]]
    cache_salt: str | None
    excerpt: Excerpt
    decoded: IncrementalText | None = None
    refusals: int = 0


class ByText:
    """`tail` is the tail's vocabulary, where the config names one: it may bring a template."""

    def __init__(self, engine: Engine, target: Vocabulary, tail: Vocabulary | None = None) -> None:
        self._engine, self._target, self._tail = engine, target, tail
        self._window = engine.facts.window
        self._sequences: dict[int, _State] = {}
        self._prompts = Prompts(self._convert)
        self._format: _TextFormat | None = None
        self._longest = 0  # of the texts that the tail has taken, in bytes
        self._learning = asyncio.Lock()
        self._turn = asyncio.Lock()

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        shared = self._prompts.share(prompt, cache_salt)
        self._sequences[sequence] = _State(shared, cache_salt, Excerpt(self._window))

    def close(self, sequence: int) -> None:
        self._sequences.pop(sequence, None)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        states = [self._sequences.get(request.sequence) for request in requests]
        with as_drafter_error():
            if self._format is None and any(states):
                async with self._learning:
                    if self._format is None:
                        self._format = await _learn(self._engine, self._target, self._tail)
            return await gather_or_cancel(map(self._draft, states, requests))

    async def _draft(self, state: _State | None, request: DraftRequest) -> DraftResult:
        if state is None or (text_format := self._format) is None:
            return NO_DRAFT
        prefix, undecided = await state.prompt.converted()
        if len(prefix) > LONG:  # each call carries the whole text
            async with self._turn:
                await asyncio.sleep(0)
        if state.decoded is None:
            state.decoded = IncrementalText(text_format.bridge, state.prompt.ids, b"", undecided)
        state.decoded.follow(request.continuation)
        context = state.decoded.context()
        count = min(request.count, max(1, self._window // 16))
        excerpt = state.excerpt.of(prefix + state.decoded.text)
        text, held = hold_back(excerpt, text_format.rules, as_text=True)
        if not text:
            return NO_DRAFT
        count += tokens_to_rewrite(held)
        try:
            completion = await self._engine.complete(text, count, state.cache_salt)
        except DraftRejected:
            state.refusals += 1
            # A length that it has taken before is blamed only once the refusals go on.
            grace = MAX_REFUSALS if len(excerpt) <= self._longest else 0
            if not 0 < state.refusals - grace <= MAX_REFUSALS:
                raise
            state.excerpt.shrink(prefix + state.decoded.text)
            return STILL_PREFILLING
        state.refusals = 0
        self._longest = max(self._longest, len(excerpt))
        pieces, confidences = _pieces(completion, count, text_format.bridge)
        ids, confidences = await encode_draft(self._target, context, held, pieces, confidences)
        return DraftResult(
            ids[: request.count], confidences[: request.count], usage=completion.usage
        )

    async def _convert(self, prompt: Sequence[int]) -> tuple[bytes, bool]:
        assert self._format
        text, undecided = await self._format.bridge.text(prompt)
        for bos in self._format.implicit_bos:
            text = text.removeprefix(bos)
        return text, undecided


async def _learn(engine: Engine, target: Vocabulary, tail: Vocabulary | None) -> _TextFormat | None:
    """None where the tail had no room for a probe."""
    replies: dict[str, Completion] = {}

    async def count(text: str) -> int:
        if text not in replies:
            replies[text] = await engine.complete(text, 1, None)
        return replies[text].usage.prompt

    async def count_here(text: str) -> int:
        return len(await tail.encode(text)) if tail else await count(text)

    rules = await learn_merge_rules(target, count_here)
    if tail:
        bridge = await to_vocabulary(target, tail)
    else:
        end = turn_end(target).decode(errors="replace")
        knows_end = bool(end) and 0 < await count(f"a{end}") <= await count("a") + 1
        bridge = await to_text(target, await learn_template(engine.render), knows_end)
    # Most servers add BOS to a text, so one that does not count its tokens is taken to.
    starts = [b"".join(each.spell(each.start)) for each in (target, tail) if each]
    implicit_bos = () if await count("a") == 1 else (*starts, *BOS)
    counted = [bool(reply.usage.prompt) for reply in replies.values()]
    answered = all(counted) if any(counted) else any(reply.text for reply in replies.values())
    return _TextFormat(bridge, rules, implicit_bos) if answered else None


def _pieces(
    completion: Completion, count: int, bridge: Bridge
) -> tuple[list[bytes], tuple[float, ...]]:
    text = completion.text[: count * LONGEST_TOKEN]
    given = completion.pieces[:count]
    # Pieces that split a character, or that are in a tokenizer's own alphabet, are of no use.
    if given and "".join(piece[:LONGEST_TOKEN] for piece, _ in given).startswith(text):
        texts, confidences = [piece[:LONGEST_TOKEN] for piece, _ in given], [p for _, p in given]
    else:
        texts, confidences = [text], []
    pieces = bridge.back([piece.encode(errors="replace") for piece in texts])
    # A server stops early at the end of the turn, and leaves that token out.
    if 0 < completion.usage.generated < count and bridge.turn_end not in pieces:
        pieces.append(bridge.turn_end)
        confidences += [min(confidences)] if confidences else []
    return pieces, tuple(confidences)
