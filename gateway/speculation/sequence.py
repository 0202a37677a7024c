"""One sequence as the gateway sees it: what the target has committed, and the draft beyond."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from spectre.engine_patches.protocol import Draft, Sampling
from spectre.gateway.speculation.agreement import Agreement
from spectre.gateway.speculation.calibration import Calibration
from spectre.gateway.speculation.estimates import Acceptance
from spectre.gateway.speculation.lookup import Lookup
from spectre.gateway.speculation.proposal import EMPTY, Proposal

LOOKUP = "lookup"  # as a source of drafts, beside the tails
LOCAL = "local"  # likewise: the target's own drafter


class Phase(Enum):
    """How far the sequence's tail is with its prompt."""

    NEW = auto()
    PREFILLING = auto()
    DRAFTING = auto()


@dataclass(slots=True, eq=False)
class SequenceState:
    number: int
    output: "array[int]"
    calibration: Calibration  # of its tail
    max_tokens: int | None = None
    sampled: bool = False
    sampling: Sampling | None = None  # if it shares its noise
    prompt_tokens: int = 0
    affinity: int = 0  # equal for prompts that start alike
    lookup: Lookup | None = None
    tenant: Hashable | None = None  # whose history its answer joins

    # What follows `output`.
    draft: Proposal = EMPTY
    doubtful: Proposal = EMPTY  # looked-up tokens after `draft`, which a tail's would replace
    # Drafts for after a rollback, by the place in `draft` at which they take the alternative.
    branches: dict[int, Proposal] = field(default_factory=dict)
    drafted_by: str | None = None  # the tail whose tokens those have; they outlive a move

    # Its tail.
    tail: str | None = None
    placed_at: int = 0  # the step
    phase: Phase = Phase.NEW
    call: int | None = None  # in flight
    no_draft_at: int = -1  # the position at which the tail last failed, or had no token
    empty_result: bool = False  # its last result had no token
    acceptance: dict[str | None, Acceptance] = field(default_factory=dict)  # by tail
    rejected_until: dict[str, int] = field(default_factory=dict)  # by tail: the answer's length
    backoff: int = 0  # tokens for which its last rejection kept it off a tail
    group: int = 0  # only sequences of one group share a call; not 0 after a call was rejected

    # The target.
    sent: Draft | None = None
    offered: Proposal = EMPTY  # what is left of `sent`
    waiting: bool = False  # the next step waits for its draft
    verifying: bytes = b""  # the kinds of the tokens in the running step
    verified_at: int | None = None  # the answer's length after the last step that verified a draft

    # The target's own drafter, if it has one.
    local_marks: bytearray = field(default_factory=bytearray)  # for each token of `output`
    local_acceptance: Acceptance | None = None
    level: int = 0  # of that acceptance

    def commit(self, tokens: tuple[int, ...]) -> None:
        self.output.extend(tokens)
        rest = self.draft.after(tokens)
        self.offered = rest if self.offered is self.draft else self.offered.after(tokens)
        self.draft = rest
        self.doubtful = EMPTY
        if self.branches:
            if not rest.tokens:
                self._take_branch(tokens)
            self.branches = {}
        self.begin_step()

    def _take_branch(self, committed: tuple[int, ...]) -> None:
        """Goes on from the branch that has these tokens, as the engine does if it holds that."""
        for at, proposal in self.branches.items():
            if at < len(committed) and proposal.tokens[at] == committed[at]:
                self.draft = proposal.after(committed)
                if self.draft.tokens:
                    break
        sent, at = self.sent, len(committed) - 1
        if sent is None or sent.position + len(committed) != len(self.output):
            return
        for branch in sent.branches if self.draft.tokens else ():
            if branch.at == at and branch.tokens[0] == committed[at]:
                self.offered = self.draft.head(len(branch.tokens) - 1)
                self.sent = replace(sent, limit=branch.limit, limits=(), branches=())

    def begin_step(self) -> None:
        """Works out what the engine does next, by the rule that it applies to our last draft."""
        sent, kinds = self.sent, self.offered.kinds
        if sent and kinds:
            self.waiting = False
            self.verifying = kinds[: sent.limit_at(len(self.output))]
        else:
            self.waiting = sent is not None and sent.wait > 0
            self.verifying = b""

    @property
    def proposal(self) -> Proposal:
        """All that the target may be offered."""
        return self.draft + self.doubtful if self.doubtful.tokens else self.draft

    def accept_probs(self, kinds: bytes) -> bytes:
        return kinds.translate(self.calibration.table)

    @property
    def agreement(self) -> Agreement:
        return self.calibration.agreements[self.level]

    @property
    def skipped(self) -> bool:
        """Whether its tail would add too little to the local drafter's tokens to be asked."""
        return self.local_acceptance is not None and not self.agreement.helps

    def judged(self, kinds: bytes, right: int, position: int) -> None:
        """Teaches its estimates about our tokens from there on. Only the last may be wrong."""
        self.calibration.right += kinds[:right]
        self.calibration.wrong += kinds[right:]
        if self.local_acceptance:
            self.agreement.record(kinds, right, self.local_marks[position : position + right + 1])

    def is_rejected_by(self, tail: str) -> bool:
        return len(self.output) < self.rejected_until.get(tail, 0)

    def room(self, most: int) -> int:
        """How long a draft may be. An answer's last token is always the target's own."""
        if self.max_tokens is None:
            return most
        left = self.max_tokens - 1 - len(self.output)
        return most if most < left else left
