"""A request for one sequence's draft, and its result, shared by the controller and drafters."""

from array import array
from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from spectre.engine_patches.protocol import Sampling

# Where a branch starts: the tokens to take off the draft's end, and the one to put there. None
# stands for the tail's second choice.
Fork = tuple[int, int | None]


class DraftRequest(Struct, frozen=True, gc=False):
    """For `count` tokens after the prompt, the answer's `settled` first tokens, and `draft`."""

    sequence: int
    answer: Sequence[int]  # not a copy, so it may have grown since
    settled: int  # these are the same in every later request
    draft: Sequence[int]
    count: int
    brief: bool = False  # confidences and second choices will not be read
    sampling: Sampling | None = None  # the target's, where a tail with its ids can share its noise
    position: int = 0  # in the target's answer, of the first token wanted
    forks: tuple[Fork, ...] = ()  # only for a tail that has the target's ids and `max_rows`

    @classmethod
    def of(
        cls, sequence: int, tokens: Sequence[int], count: int, settled: int = 0, brief: bool = False
    ) -> Self:
        """From all the tokens that follow the prompt."""
        return cls(sequence, tokens, settled, tokens[settled:], count, brief)

    @property
    def continuation(self) -> "array[int]":
        """A copy of all the tokens that follow the prompt."""
        return array("Q", self.answer[: self.settled]) + array("Q", self.draft)

    @property
    def length(self) -> int:
        return self.settled + len(self.draft)


class Usage(Struct, frozen=True, gc=False):
    """What the tail counted for one request, in its own tokens."""

    prompt: int = 0
    cached: int = 0  # of the prompt
    generated: int = 0

    @classmethod
    def total(cls, usages: Sequence[Self]) -> Self:
        prompt = sum([each.prompt for each in usages])
        cached = sum([each.cached for each in usages])
        return cls(prompt, cached, sum([each.generated for each in usages]))


class DraftResult(Struct, frozen=True, gc=False):
    tokens: tuple[int, ...]
    confidences: tuple[float, ...] = ()  # the drafter's probability for each, where it gives them
    runners_up: tuple[tuple[int, float], ...] = ()  # its second choices, likewise
    prefilling: bool = False  # it has more of the prompt to prefill first: ask again
    usage: Usage = Usage()  # without its branches
    branches: "tuple[DraftResult, ...]" = ()  # after each of the request's first forks


NO_DRAFT = DraftResult(())


def valid_prefix(ids: Sequence[int], count: int, vocab_size: int) -> tuple[int, ...]:
    """Cuts a draft at `count` tokens, and at the first id outside the vocabulary."""
    tokens = tuple(ids[:count])
    for token in tokens:
        if not 0 <= token < vocab_size:
            return tokens[: tokens.index(token)]
    return tokens
