"""Compares drafts with the committed tokens, for the calibration and for the metrics."""

from collections import defaultdict
from math import ceil
from operator import lt

from spectre.engine_patches.protocol import Commit
from spectre.gateway.speculation.calibration import LOOKUP_KINDS, UNRATED
from spectre.gateway.speculation.local_drafter import LocalDrafter
from spectre.gateway.speculation.lookup import common_length
from spectre.gateway.speculation.messages import DraftStats
from spectre.gateway.speculation.proposal import Proposal
from spectre.gateway.speculation.sequence import LOCAL, LOOKUP, SequenceState

JUDGED = 32  # drafts a step: the estimates remember no more than a few steps of so many

# A sequence's draft and the kinds of the tokens that were verified, with what the step committed.
_Outcome = tuple[SequenceState, Proposal, bytes, Commit]


def judge(
    sequence: SequenceState, draft: Proposal, committed: tuple[int, ...], position: int
) -> None:
    """Teaches the estimates, up to the draft's first wrong token."""
    right, calibration = common_length(draft.tokens, committed), sequence.calibration
    missed = draft.kinds[right : right + 1] if right < len(committed) else b""
    sequence.judged(draft.kinds[:right] + missed, right, position)
    calibration.wrong += draft.alternative_kinds[:right]
    if missed:
        hit = draft.alternatives[right] == committed[right]
        (calibration.right if hit else calibration.wrong).append(draft.alternative_kinds[right])
    if own := sequence.acceptance.get(sequence.tail):
        own.observe_many(right - _looked_up(draft.kinds[:right]), len(missed) - _looked_up(missed))


def _looked_up(kinds: bytes | bytearray) -> int:
    return len(kinds) - len(kinds.translate(None, LOOKUP_KINDS))


class Scores:
    """Holds commits with their drafts until `settle`, so that no draft call waits for it."""

    def __init__(self, local: LocalDrafter) -> None:
        self._local = local
        self._commits: list[_Outcome] = []
        self._turn = 0

    def add(self, sequence: SequenceState, commit: Commit) -> None:
        """Call it before the sequence takes the commit."""
        # A draft may have reached the engine a step sooner than we think.
        kinds = sequence.verifying or sequence.offered.kinds
        self._commits.append((sequence, sequence.draft, kinds, commit))

    def settle(self) -> list[DraftStats]:
        commits, self._commits = self._commits, []
        if not commits:
            return []
        stride = ceil(len(commits) / JUDGED)
        self._turn += 1
        for sequence, draft, _, commit in commits[self._turn % stride :: stride]:
            if sequence.drafted_by in (None, sequence.tail):
                judge(sequence, draft, commit.tokens, commit.position)
        by_tail = defaultdict[str, list[_Outcome]](list)
        for outcome in commits:
            by_tail[outcome[0].drafted_by or LOOKUP].append(outcome)
        stats = [each for tail, outcomes in by_tail.items() for each in _count(tail, outcomes)]
        if self._local.length:
            stats.append(_count_local([outcome[3] for outcome in commits]))
            for sequence, *_, commit in commits:
                self._local.learn(sequence, commit)
        return [each for each in stats if each.offered or each.rollbacks]


def _count_local(commits: list[Commit]) -> DraftStats:
    offered = [commit.local_verified for commit in commits]
    accepted = [min(len(commit.tokens[1:]), commit.local_verified) for commit in commits]
    return DraftStats(LOCAL, sum(offered), sum(accepted), 0, sum(map(lt, accepted, offered)))


def _count(tail: str, outcomes: list[_Outcome]) -> tuple[DraftStats, DraftStats]:
    """The tail's counts, and the lookup's. A token that the local draft had too is not theirs."""
    offered = accepted = 0
    offered_kinds, accepted_kinds, wrong_kinds = bytearray(), bytearray(), bytearray()
    for sequence, draft, kinds, commit in outcomes:
        tokens, verified = commit.tokens, commit.verified
        right, local = len(tokens) - 1, commit.local_verified
        if verified:
            sequence.verified_at = commit.position + len(tokens)
        if verified > local:
            offered += verified - local
            offered_kinds += kinds[local:verified]
            if right > local:
                accepted += right - local
                accepted_kinds += kinds[local:right]
        if right < verified:
            wrong_kinds += kinds[right : right + 1] or bytes([UNRATED])
        elif right < len(draft.tokens) and draft.tokens[right] != tokens[right]:
            wrong_kinds.append(draft.kinds[right])  # it had drafted the step's own token
    found = _looked_up(offered_kinds), _looked_up(accepted_kinds), _looked_up(wrong_kinds)
    return (
        DraftStats(tail, offered - found[0], accepted - found[1], 0, len(wrong_kinds) - found[2]),
        DraftStats(LOOKUP, found[0], found[1], 0, found[2]),
    )
