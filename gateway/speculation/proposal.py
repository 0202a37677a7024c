"""A run of draft tokens, in columns, so that a batch needs no work for each token."""

from collections.abc import Sequence

from msgspec import Struct

from spectre.gateway.speculation.lookup import Match


class Proposal(Struct, frozen=True, gc=False):
    tokens: tuple[int, ...] = ()
    kinds: bytes = b""  # of each token: its class in `calibration`
    alternatives: tuple[int, ...] = ()  # the next best token at each position
    alternative_kinds: bytes = b""
    match: Match | None = None  # the lookup's, once all tokens have followed

    @classmethod
    def of(cls, tokens: tuple[int, ...], kinds: bytes, match: Match | None = None) -> "Proposal":
        """With no alternatives."""
        return cls(tokens, kinds, tokens, bytes(len(tokens)), match)

    def __add__(self, more: "Proposal") -> "Proposal":
        return Proposal(
            self.tokens + more.tokens,
            self.kinds + more.kinds,
            self.alternatives + more.alternatives,
            self.alternative_kinds + more.alternative_kinds,
            more.match,
        )

    def head(self, count: int) -> "Proposal":
        if count >= len(self.tokens):
            return self
        return Proposal(
            self.tokens[:count],
            self.kinds[:count],
            self.alternatives[:count],
            self.alternative_kinds[:count],
        )

    def after(self, committed: tuple[int, ...]) -> "Proposal":
        """What is left once these tokens are committed: nothing, if one of them differs."""
        count = len(committed)
        if len(self.tokens) <= count or self.tokens[:count] != committed:
            return EMPTY
        return Proposal(
            self.tokens[count:],
            self.kinds[count:],
            self.alternatives[count:],
            self.alternative_kinds[count:],
            self.match,
        )

    def agrees_with(self, committed: Sequence[int]) -> bool:
        return self.tokens[: len(committed)] == tuple(committed[: len(self.tokens)])


EMPTY = Proposal()
