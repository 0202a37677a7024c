"""The size of a vocabulary, on an engine that has no route that states it."""

from collections.abc import Awaitable, Callable

from .base import DraftRejected

MAX_VOCABULARY = 1 << 21


async def find_vocab_size(has_text: Callable[[range], Awaitable[bool]]) -> int:
    """An id past the end decodes to nothing, or to an error."""

    async def exists(first: int) -> bool:
        try:  # Some ids inside a vocabulary have no text either, so this looks at a few.
            return await has_text(range(first, first + 8))
        except DraftRejected:
            return False

    low, high = 0, MAX_VOCABULARY
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if await exists(middle) else (low, middle)
    return high
