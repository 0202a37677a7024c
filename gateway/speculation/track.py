"""One sequence as the gateway sees it: what the target has committed, and the guess beyond."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from spectre.engine_patches.protocol import Draft

from .estimates import Acceptance


def agreement(guess: Sequence[int], truth: Sequence[int]) -> tuple[int, int]:
    """How many tokens are right before the first wrong one, and 1 if there is a wrong one."""
    for right, (guessed, true) in enumerate(zip(guess, truth, strict=False)):
        if guessed != true:
            return right, 1
    return min(len(guess), len(truth)), 0


@dataclass(slots=True, eq=False)
class Track:
    sequence: int
    output: list[int]
    max_tokens: int | None
    sampled: bool
    guess: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)  # the drafter's, for each of those
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(memory=32))
    tail: str | None = None
    guessed_by: str | None = None  # the tail whose tokens the engine holds
    warm: bool = False  # the tail has answered once, so it has the prompt in its cache
    refused: bool = False
    call: int | None = None  # one at a time, so a slow tail is never flooded
    sent: Draft | None = None
    # Guessed tokens in the step that is running; None while the target waits for us.
    verifying: int | None = 0

    def step_begins(self) -> None:
        """Works out what the engine does next, by the rule that it applies to our last draft."""
        if self.sent is None:
            self.verifying = 0
        elif self.guess or not self.sent.wait:
            self.verifying = min(len(self.guess), self.sent.limit_at(len(self.output)))
        else:
            self.verifying = None

    def engine_has_guess(self) -> bool:
        """An equal end is not enough: the engine drops a draft that disagreed anywhere before."""
        sent = self.sent
        return sent is not None and sent.tokens == (*self.output[sent.position :], *self.guess)

    def room(self) -> int | None:
        """Tokens still worth guessing. An answer's last token is always the target's own."""
        if self.max_tokens is None:
            return None
        return self.max_tokens - 1 - len(self.output) - len(self.guess)
