"""A request for one sequence's draft, and its result, shared by the controller and drafters."""

from collections.abc import Sequence
from itertools import takewhile

from msgspec import Struct


class DraftRequest(Struct, frozen=True, gc=False):
    sequence: int
    continuation: Sequence[int]  # all that follows the prompt: the answer, then the draft so far
    count: int
    settled: int = 0  # so many of its first tokens are the same in every later request
    brief: bool = False  # confidences and second choices will not be read


class Usage(Struct, frozen=True, gc=False):
    """What the tail counted for one request, in its own tokens."""

    prompt: int = 0
    cached: int = 0  # of the prompt
    generated: int = 0


class DraftResult(Struct, frozen=True, gc=False):
    tokens: tuple[int, ...]
    confidences: tuple[float, ...] = ()  # the drafter's probability for each, where it gives them
    runners_up: tuple[tuple[int, float], ...] = ()  # its second choices, likewise
    prefilling: bool = False  # it has more of the prompt to prefill first: ask again
    usage: Usage = Usage()


NO_DRAFT = DraftResult(())


def valid_prefix(ids: Sequence[int], count: int, vocab_size: int) -> tuple[int, ...]:
    """Cuts a draft at `count` tokens, and at the first id outside the vocabulary."""
    tokens = tuple(ids[:count])
    if not tokens or (min(tokens) >= 0 and max(tokens) < vocab_size):
        return tokens
    return tuple(takewhile(lambda token: 0 <= token < vocab_size, tokens))
