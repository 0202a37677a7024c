"""What to send the target: a sequence's draft, wherever the engine's copy is no longer valid."""

from collections.abc import Sequence

from spectre.engine_patches.protocol import MAX_BRANCH_TOKENS, MAX_BRANCHES, Branch, Draft
from spectre.gateway.speculation.calibration import ABSENT
from spectre.gateway.speculation.limits import branch_limit, proposal_limits
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.proposal import EMPTY, Proposal
from spectre.gateway.speculation.sequence import Phase, SequenceState

# The engine does not wait while it has a token, and verifies none at a limit of 0. So this lets it
# go on, and unlike an empty draft with no wait, it leaves the step after that waiting for us.
_RELEASE = Proposal.of((0,), bytes([ABSENT]))


def draft_updates(sequences: Sequence[SequenceState], wait: float, planner: Planner) -> list[Draft]:
    """`wait`: how long the target may wait for their tail. It stops waiting for any of them."""
    limit, lookup_wait, drafting, updates = planner.limit, planner.lookup_wait, Phase.DRAFTING, []
    has_local = planner.local.length > 0
    for sequence, limits in zip(sequences, proposal_limits(sequences, planner), strict=True):
        if wait and sequence.phase is drafting and not (has_local and sequence.skipped):
            seconds = wait
        else:
            seconds = lookup_wait if sequence.lookup else 0.0
        sent = sequence.sent
        branches = _branches(sequence, seconds, planner) if sequence.branches else ()
        # The common case in a large batch, which `_update` would take longer to find.
        more = sequence.doubtful.tokens or branches
        has_draft = sequence.offered is sequence.draft and not more
        if has_draft and sent and not (seconds or sent.wait or limits) and sent.limit == limit:
            continue
        if update := _update(sequence, limit, limits, seconds, branches):
            updates.append(update)
        if sequence.waiting:
            sequence.begin_step()
    return updates


def _branches(sequence: SequenceState, wait: float, planner: Planner) -> tuple[Branch, ...]:
    """Those for the engine to hold."""
    drafted = sequence.draft.tokens[:MAX_BRANCHES] if planner.holds_branches else ()
    # A target that waits does better to have a short one topped up after the verdict.
    least = planner.plan.length if wait and planner.plan.wait else 1
    branches = []
    for at, branch in sequence.branches.items():
        # The lookup may have put the branch's token into the draft, and then none differs.
        leaves = at < len(drafted) and drafted[at] != branch.tokens[at]
        if leaves and len(branch.tokens) > at + least:
            limit = branch_limit(sequence, branch.kinds[at + 1 :], planner)
            branches.append(Branch(at, branch.tokens[at : at + MAX_BRANCH_TOKENS], limit))
    return tuple([branch for branch in branches if branch.limit])


def _update(
    sequence: SequenceState,
    limit: int,
    limits: tuple[int, ...],
    wait: float,
    branches: tuple[Branch, ...],
) -> Draft | None:
    draft, sent, position = sequence.proposal, sequence.sent, len(sequence.output)
    waited = sent is not None and sent.wait > 0
    if not wait:
        if not (any(limits) if limits else limit):
            draft = EMPTY
    elif sequence.doubtful.tokens:
        # Doubtful tokens that outlast their step would keep the target from waiting.
        verified = (limits[0] if limits else limit) if sequence.waiting else 0
        draft = draft.head(max(len(sequence.draft.tokens), verified))
    if wait and not draft.tokens and (sequence.waiting or not waited):
        draft, limits = _RELEASE, (0,)
    tokens = draft.tokens
    same_limit = sent is None or sent.limit == limit or bool(limits) or not tokens
    same_tokens = tokens == sequence.offered.tokens[: len(tokens)]
    if draft is _RELEASE or not tokens:
        branches = ()
    has_branches = not branches or (sent and (sent.position, sent.branches) == (position, branches))
    if same_limit and waited == (wait > 0) and same_tokens and has_branches:
        return None
    sequence.offered = draft
    overrides = b""
    if sequence.local_acceptance:
        overrides = draft.kinds.translate(sequence.agreement.overrides).rstrip(b"\0")
    limits = limits[: len(tokens)]
    sequence.sent = Draft(
        sequence.number, position, tokens, limit, wait, limits, overrides, branches
    )
    return sequence.sent
