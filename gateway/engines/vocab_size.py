"""Which token ids an engine can be sent, where it has no route that states them.

A tokenizer may have ids that the model has no embedding for, as Gemma 3 1B has for its image
token. SGLang and vLLM both let such an id through to the model, and it ends the engine.
"""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from spectre.gateway.engines.base import DraftRejected
from spectre.gateway.engines.http import REFUSALS, BadRequest

MAX_VOCABULARY = 1 << 21
# Both engines check this against the model, and state the valid range when they refuse it.
IMPOSSIBLE_BIAS = {"logit_bias": {str(1 << 30): 0}}
UNKNOWN_EMBEDDING = (
    "it does not state the size of its embedding, so a draft could end it with a token that only"
    " its tokenizer has: upgrade it, or see that its tokenizer ends within the model's vocab_size"
)

HasText = Callable[[range], Awaitable[bool]]


@dataclass(frozen=True)
class ValidIds:
    count: int
    unembedded: bool  # the tokenizer has more
    hazards: tuple[str, ...] = ()


async def number_in_refusal(request: Awaitable[object], pattern: re.Pattern[bytes]) -> int | None:
    try:
        await request
    except BadRequest as refusal:
        return int(found[1]) if (found := pattern.search(refusal.start)) else None
    except REFUSALS:
        pass
    return None


async def find_valid_ids(has_text: HasText, embedding_size: int | None) -> ValidIds:
    """An id past a tokenizer's end decodes to nothing, or to an error."""

    async def exists(first: int) -> bool:
        try:  # Some ids inside a vocabulary have no text either, so this looks at a few.
            return await has_text(range(first, first + 8))
        except DraftRejected:
            return False

    low, high = 0, MAX_VOCABULARY
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if await exists(middle) else (low, middle)
    if not embedding_size:
        return ValidIds(high, False, (UNKNOWN_EMBEDDING,))
    unembedded = high > embedding_size or await exists(embedding_size)
    return ValidIds(min(high, embedding_size), unembedded)
