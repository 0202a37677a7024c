"""Makes sequences' drafts from a tail's results and from prompt lookup."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from operator import mul

from msgspec.structs import replace

from spectre.gateway.speculation import calibration
from spectre.gateway.speculation.calibration import ABSENT, AGREES, DIFFERS, ONE, OVERRIDES, UNRATED
from spectre.gateway.speculation.drafts import DraftResult, valid_prefix
from spectre.gateway.speculation.estimates import LONG_MEMORY, Acceptance
from spectre.gateway.speculation.lookup import MAX_SOUGHT, Lookup, Match
from spectre.gateway.speculation.proposal import EMPTY, Proposal
from spectre.gateway.speculation.search_budget import SearchBudget
from spectre.gateway.speculation.sequence import SequenceState

CONFIDENT = 0.8  # a looked-up token this sure beats a usual tail's, so the tail is not asked
LEAST_PROB = 0.15  # of a run of looked-up tokens: below it, hardly any row is cheap enough
_UNRATED, _ABSENT = bytes([UNRATED]), bytes([ABSENT])


class Proposer:
    """One for each target."""

    def __init__(self) -> None:
        self.vocab_size = 1 << 63  # the target's; a prompt's ids can be larger, as an image's are
        self.longest = 1  # of a draft with looked-up tokens
        self.searches = SearchBudget()
        self.copied = Acceptance(LONG_MEMORY)  # tokens that the lookup had right
        self._unsearched: dict[SequenceState, Lookup] = {}

    def look_up(self, sequences: Iterable[SequenceState]) -> None:
        """For sequences that have new tokens: follows their matches, or searches in their turn."""
        step, period = self.searches.step, self.searches.period
        for sequence in sequences:
            if lookup := sequence.lookup:
                now = period == 1 or not sequence.tail
                in_turn = (sequence.number + step) % period == 0
                if now or lookup.match or lookup.copying or sequence.draft.match:
                    self._catch_up(sequence, lookup, now or in_turn)
                    self.extend(sequence)
                elif in_turn:
                    self._unsearched[sequence] = lookup

    def search_in_turn(self) -> None:
        """Makes the searches that `look_up` has put off, since a batch should not wait for them."""
        while self._unsearched:
            self._catch_up(*self._unsearched.popitem(), search=True)

    def extend(self, sequence: SequenceState) -> None:
        """Adds the looked-up tokens that are likely to follow the draft."""
        draft, lookup = sequence.draft, sequence.lookup
        sequence.doubtful = EMPTY
        if not lookup or not (match := draft.match if draft.tokens else lookup.match):
            return
        count = max(0, sequence.room(self.longest) - len(draft.tokens))
        kinds = calibration.match_kinds(match, count)
        likely, confident = _likely_lengths(sequence.accept_probs(kinds))
        tokens = valid_prefix(
            lookup.continuation(match, draft.tokens, likely), likely, self.vocab_size
        )
        if sure := tokens[:confident]:
            after = lookup.advanced(match, len(sure))
            sequence.draft = draft + Proposal.of(sure, kinds[: len(sure)], after)
        if rest := tokens[confident:]:
            sequence.doubtful = Proposal.of(rest, kinds[confident : len(tokens)])

    def read(self, result: DraftResult, most: int) -> Proposal:
        """The result's first tokens that the target knows. A tail may have more ids."""
        tokens = valid_prefix(result.tokens, most, self.vocab_size)
        count = len(tokens)
        if len(result.confidences) < count:
            return Proposal(tokens, _UNRATED * count, tokens, _ABSENT * count)
        kinds = bytes(map(calibration.first_choice_kind, result.confidences[:count]))
        if not (tokens and result.runners_up):
            return Proposal.of(tokens, kinds)
        others, probs = zip(*result.runners_up[:count], strict=True)
        others = valid_prefix(others, count, self.vocab_size)
        other_kinds = bytes(map(calibration.second_choice_kind, probs[: len(others)]))
        return Proposal(
            tokens, kinds, others + tokens[len(others) :], other_kinds.ljust(count, b"\0")
        )

    def merge(self, sequence: SequenceState, prefix: Proposal, drafted: Proposal) -> Proposal:
        """The prefix and the tail's tokens after it, compared with the lookup's."""
        merged = prefix + drafted if prefix.tokens else drafted
        if not (lookup := sequence.lookup):
            return merged
        every_token = self.searches.period == 1
        if not (lookup.match or prefix.match or lookup.copying or every_token):
            return merged
        self._catch_up(sequence, lookup, every_token)
        match = prefix.match if prefix.tokens else lookup.match
        runs, match = lookup.follow(match, merged.tokens, len(prefix.tokens), every_token)
        for start, found, agreed, other in runs:
            merged = self._compare(sequence, merged, start, found, agreed, other)
            if merged.kinds[-1] >= OVERRIDES:  # the tail went on from its own token
                match = lookup.advanced(found, agreed + 1)
                break
        if not match and (every_token or lookup.copying):
            match = lookup.search(merged.tokens)
        return replace(merged, match=match)

    def branch(self, sequence: SequenceState, draft: Proposal, at: int) -> Proposal:
        """The draft up to that place, then the alternative there."""
        lookup, match = sequence.lookup, None
        tokens = (*draft.tokens[:at], draft.alternatives[at])
        if lookup and self.searches.period == 1:
            match = lookup.search(tokens)
        return Proposal.of(tokens, draft.kinds[:at] + draft.alternative_kinds[at : at + 1], match)

    def _catch_up(self, sequence: SequenceState, lookup: Lookup, search: bool) -> None:
        """Gives the lookup the tokens committed since it last had any, and judges its matches."""
        if lookup.length == len(sequence.output):
            return
        position = lookup.length
        tokens = sequence.output[position:]
        every_token = self.searches.period == 1 and len(tokens) <= MAX_SOUGHT  # more are a backlog
        runs = lookup.commit(tokens, search, every_token)
        for start, match, agreed, other in runs:
            kinds = calibration.match_kinds(match, agreed + (other is not None))
            sequence.judged(kinds, agreed, position + start)
        if every_token:
            copied = sum([run.agreed for run in runs])
            self.copied.observe_many(copied, len(tokens) - copied)

    def _compare(
        self,
        sequence: SequenceState,
        draft: Proposal,
        start: int,
        match: Match,
        agreed: int,
        other: int | None,
    ) -> Proposal:
        """Rates the tail's tokens along one match. Where the two differ, the likelier one stays."""
        at, table = start + agreed, sequence.calibration.table
        tail_probs = sequence.accept_probs(draft.kinds[start : at + 1])
        lookup_probs = sequence.accept_probs(calibration.match_kinds(match, agreed + 1))
        pairs = list(map(calibration.comparison, tail_probs, lookup_probs))
        kinds = bytearray(draft.kinds)
        kinds[start:at] = [AGREES + pair for pair in pairs[:agreed]]
        if other is None or other >= self.vocab_size:
            return replace(draft, kinds=bytes(kinds))
        differs, overrides = DIFFERS + pairs[agreed], OVERRIDES + pairs[agreed]
        kinds[at] = differs
        draft = replace(draft, kinds=bytes(kinds))
        if table[overrides] > table[differs]:
            tails = draft.tokens[at : at + 1]
            return draft.head(at) + Proposal((other,), bytes([overrides]), tails, bytes([differs]))
        if table[overrides] < table[draft.alternative_kinds[at]]:
            return draft
        others, other_kinds = list(draft.alternatives), bytearray(draft.alternative_kinds)
        others[at] = other
        other_kinds[at] = overrides
        return replace(draft, alternatives=tuple(others), alternative_kinds=bytes(other_kinds))


@lru_cache(maxsize=64)  # the sequences of a step have few different ones
def _likely_lengths(probs: bytes) -> tuple[int, int]:
    """How many of a match's tokens are worth offering, and how many of those are confident."""
    reached = accumulate((prob / ONE for prob in probs), mul)
    likely = sum(prob >= LEAST_PROB for prob in reached)
    doubts = (at for at in range(likely) if probs[at] < CONFIDENT * ONE)
    return likely, next(doubts, likely)
