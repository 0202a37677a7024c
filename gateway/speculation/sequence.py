"""One sequence as the gateway sees it: what the target has committed, and the guesses beyond."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from spectre.engine_patches.protocol import Draft
from spectre.gateway.speculation.estimates import Acceptance
from spectre.gateway.speculation.lookup import Lookup, Match

LOOKUP = "lookup"  # as a source; the others are tails
LEAST_WAIT_CAP = 0.1  # seconds: an engine may cut a wait to this


@dataclass(slots=True, eq=False)
class Hint:
    """One guessed token."""

    token: int
    source: str
    chance: float  # of being right, if all before it are
    estimates: tuple[Acceptance, ...] = ()  # those that learn from how it turns out
    rivals: tuple["Hint", ...] = ()  # other tokens that might stand here
    match: Match | None = None  # the lookup's, once this token has followed
    firm: bool = True  # False: a tail's token would be the better bet

    def judge(self, truth: int) -> None:
        for hint in (self, *self.rivals):
            for estimate in hint.estimates:
                estimate.observe(hint.token == truth)


def rest_of(guess: list[Hint], truth: Sequence[int]) -> list[Hint] | None:
    """What is left of a guess once these tokens have come. None: one of them is another."""
    for hint, token in zip(guess, truth, strict=False):
        if hint.token != token:
            return None
    return guess[len(truth) :]


def judge(guess: Sequence[Hint], truth: Sequence[int]) -> Hint | None:
    """Lets the estimates learn, up to the first wrong hint, which is returned."""
    for hint, token in zip(guess, truth, strict=False):
        hint.judge(token)
        if hint.token != token:
            return hint
    return None


@dataclass(slots=True, eq=False)
class Track:
    sequence: int
    output: "array[int]"
    max_tokens: int | None = None
    sampled: bool = False
    prompt_tokens: int = 0
    affinity: int = 0  # equal for prompts that start alike
    lookup: Lookup | None = None
    tenant: Hashable | None = None  # whose history its answer joins

    guess: list[Hint] = field(default_factory=list)
    branches: list[list[Hint]] = field(default_factory=list)  # guesses for after a rollback
    ahead: tuple[int, ...] = ()  # in place of both, while it is in the crowd

    tail: str | None = None
    acceptance: dict[str, Acceptance] = field(default_factory=dict)  # by tail
    barred: dict[str, int] = field(default_factory=dict)  # by tail: until the answer is this long
    pause: int = 0  # tokens that its last bar lasted
    group: int = 0  # only sequences of one group share a call; not 0 after a call was rejected
    unsettled: int = 0  # rounds before it may move to another tail
    warm: bool = False  # the tail has the prompt in its cache
    reading: bool = False  # it has begun on it
    stumped: bool = False  # it had nothing to say at this position
    empty_reply: bool = False  # likewise in its last reply, at whichever position
    call: int | None = None  # one at a time, so a slow tail is never flooded
    spent: float = 0.0  # seconds in calls since the engine last began to step or to wait
    asked: bool = False  # a call has been made since then

    verified_at: int | None = None  # the answer's length after the last step that verified a draft
    sent: Draft | None = None
    offered: list[Hint] = field(default_factory=list)  # what the engine has of that, unused
    # The hints in the step that is running; None while the target waits for us.
    verifying: list[Hint] | None = field(default_factory=list)

    def step_begins(self) -> None:
        """Works out what the engine does next, by the rule that it applies to our last draft."""
        self.spent, self.asked = 0.0, False
        if self.sent is None:
            self.verifying = []
        elif self.offered or not self.sent.wait:
            self.verifying = self.offered[: self.sent.limit_at(len(self.output))]
        else:
            self.verifying = None

    def gave_up_after(self, waited: float) -> bool:
        """Whether the engine waited as long as it would for a draft that did not come."""
        if self.verifying is not None or self.sent is None:
            return False
        return waited >= 0.8 * min(self.sent.wait, LEAST_WAIT_CAP)

    def is_barred(self, tail: str) -> bool:
        return len(self.output) < self.barred.get(tail, 0)

    def firm(self) -> list[Hint]:
        """The guess that a tail goes on from."""
        guess = self.guess
        if not guess or guess[-1].firm:
            return guess
        return guess[: next(at for at, hint in enumerate(guess) if not hint.firm)]

    def room(self, most: int) -> int:
        """How long a guess may be. An answer's last token is always the target's own."""
        if self.max_tokens is None:
            return most
        return min(most, self.max_tokens - 1 - len(self.output))
