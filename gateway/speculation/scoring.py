"""Compares drafts with the committed tokens, for the calibration and for the metrics."""

from collections import defaultdict
from dataclasses import dataclass, field

from spectre.engine_patches.protocol import Commit
from spectre.gateway.speculation.calibration import LOOKUP_KINDS, OVERRIDES
from spectre.gateway.speculation.lookup import common_length
from spectre.gateway.speculation.messages import DraftStats
from spectre.gateway.speculation.proposal import Proposal
from spectre.gateway.speculation.sequence import LOOKUP, SequenceState


def judge(sequence: SequenceState, draft: Proposal, committed: tuple[int, ...]) -> int | None:
    """Teaches the estimates. Returns the kind of the draft's first wrong token, if there is one."""
    right, calibration = common_length(draft.tokens, committed), sequence.calibration
    kinds = draft.kinds[:right]
    calibration.right += kinds
    calibration.wrong += draft.alternative_kinds[:right]
    wrong = None
    if right < len(draft.tokens) and right < len(committed):
        wrong = draft.kinds[right]
        calibration.wrong.append(wrong)
        if draft.alternatives[right] == committed[right]:
            calibration.right.append(draft.alternative_kinds[right])
        else:
            calibration.wrong.append(draft.alternative_kinds[right])
    if (own := sequence.acceptance.get(sequence.tail)) is not None:
        missed = wrong is not None and wrong < OVERRIDES
        own.observe_many(len(kinds.translate(None, LOOKUP_KINDS)), missed)
    return wrong


def _looked_up(kinds: bytes | bytearray) -> int:
    return len(kinds) - len(kinds.translate(None, LOOKUP_KINDS))


@dataclass(slots=True)
class _Counts:
    offered: int = 0
    accepted: int = 0
    rollbacks: int = 0
    # The kinds of those tokens, as far as they are known, to tell the lookup's share.
    offered_kinds: bytearray = field(default_factory=bytearray)
    accepted_kinds: bytearray = field(default_factory=bytearray)


class Scores:
    """Holds commits with their drafts until `settle`, so that no draft call waits for it."""

    def __init__(self) -> None:
        self._commits: list[tuple[SequenceState, Proposal, bytes, Commit]] = []

    def add(self, sequence: SequenceState, commit: Commit) -> None:
        """Call it before the sequence takes the commit."""
        # A draft may have reached the engine a step sooner than we think.
        kinds = sequence.verifying or sequence.offered.kinds
        self._commits.append((sequence, sequence.draft, kinds, commit))

    def settle(self) -> list[DraftStats]:
        commits, self._commits = self._commits, []
        by_source = defaultdict[str, _Counts](_Counts)
        for sequence, draft, kinds, commit in commits:
            counts, accepted = by_source[sequence.tail or LOOKUP], len(commit.tokens) - 1
            if commit.verified:
                sequence.verified_at = commit.position + len(commit.tokens)
                counts.offered += commit.verified
                counts.accepted += accepted
                counts.offered_kinds += kinds[: commit.verified]
                counts.accepted_kinds += kinds[:accepted]
            wrong = judge(sequence, draft, commit.tokens) if draft.tokens else None
            if wrong is not None and wrong < OVERRIDES:
                counts.rollbacks += 1
            elif wrong is not None or accepted < commit.verified:
                by_source[LOOKUP].rollbacks += 1
        lookup, stats = by_source.pop(LOOKUP, _Counts()), list[DraftStats]()
        for tail, counts in by_source.items():
            offered, accepted = _looked_up(counts.offered_kinds), _looked_up(counts.accepted_kinds)
            lookup.offered += offered
            lookup.accepted += accepted
            tails = counts.offered - offered, counts.accepted - accepted
            stats.append(DraftStats(tail, *tails, rollbacks=counts.rollbacks))
        stats.append(DraftStats(LOOKUP, lookup.offered, lookup.accepted, 0, lookup.rollbacks))
        return [each for each in stats if each.offered or each.rollbacks]
