"""A draft stream's tokens, and its n-gram drafts of the next ones. Nothing of SGLang's."""

from array import array
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from ..draft_protocol import Drafted, Fork, Update
from .choices import Choice, Draw

LONGEST_MATCH = 3  # tokens at a stream's end that are looked up
SEARCHED = 8192  # tokens of its context
DISCARDED = 1024  # rolled-back tokens that it remembers


@dataclass(slots=True, eq=False)
class Stream:
    name: str
    salt: str
    tokens: "array[int]" = field(default_factory=lambda: array("q"))  # the context, then the draft
    read: int = 0  # tokens that have their KV; never the last
    req: Any = None  # SGLang's record of its request slot and its KV, while it has them
    idle_ticks: int = 0
    discarded: "array[int]" = field(default_factory=lambda: array("q"))

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.read

    def roll_back(self, position: int, context: "array[int]") -> None:
        """`context` agrees with its tokens up to `position`, and replaces them."""
        if position < len(self.tokens):
            self.discarded += self.tokens[max(0, position - LONGEST_MATCH) :]
            del self.discarded[:-DISCARDED]
        self.tokens, self.read = context, min(self.read, position, len(context) - 1)

    def ngram_draft(self, most: int) -> list[int]:
        """What followed its last tokens the last time, in the context or in a rolled-back draft.

        A pass checks these in rows that cost next to nothing, so they change only the speed.
        """
        if most < 1:
            return []
        past = self.tokens[-SEARCHED:-1] + array("q", [-1]) + self.discarded
        text, size = past.tobytes(), past.itemsize
        for length in range(min(LONGEST_MATCH, len(self.tokens)), 0, -1):
            ending, end = self.tokens[-length:].tobytes(), len(text) - size
            while (found := text.rfind(ending, 0, end)) >= 0:
                after = found // size + length
                if found % size == 0 and past[after] >= 0:
                    tokens = past[after : after + min(most, length)].tolist()
                    return tokens[: tokens.index(-1)] if -1 in tokens else tokens
                end = found + len(ending) - 1
        return []


@dataclass(slots=True, eq=False)
class Job:
    """One stream's part of a call."""

    call: int
    stream: Stream
    end: int  # the stream's length once its draft is complete
    update: Update
    draft: Drafted = field(default_factory=Drafted)
    started: bool = False  # it has room up to `end`
    forks: "list[Job] | None" = None  # None until it has its first token

    @property
    def missing(self) -> int:
        return self.end - len(self.stream.tokens)

    def unfinished(self) -> "list[Job]":
        """Itself and its forks, as far as they lack tokens."""
        return [job for job in (self, *(self.forks or ())) if job.missing]

    def fork(self, fork: Fork) -> "Job":
        """Adds a job on a stream of its own, which has read the context up to the fork."""
        (back, token), update = fork, self.update
        shared = self.end - update.count - back
        tokens = self.stream.tokens[:shared]
        tokens.append(self.draft.runners_up[0][0] if token is None else token)
        stream = Stream(self.stream.name, self.stream.salt, tokens, read=shared)
        if update.sampling:
            update = replace(update, answer_length=max(0, update.answer_length - back + 1))
        job = Job(self.call, stream, shared + update.count, update, started=True)
        self.forks = [*(self.forks or ()), job]
        self.draft.branches += (job.draft,)
        return job

    def draws(self, count: int) -> list[Draw | None]:
        """For its next tokens. None: greedy."""
        sampling = self.update.sampling
        if not (sampling and sampling.shares_noise):
            return [None] * count
        first = self.update.answer_length + len(self.draft.tokens)
        return [Draw.of(sampling, first + at) for at in range(count)]

    def take(self, ngram_draft: list[int], choices: list[Choice]) -> None:
        """`choices` are the model's, after the stream's last token and each draft token."""
        for choice, expected in zip(choices, [*ngram_draft, None], strict=True):
            self.stream.tokens.append(choice.token)
            self.draft.tokens += (choice.token,)
            self.draft.probabilities += (choice.probability,)
            self.draft.runners_up += ((choice.runner_up, choice.its_probability),)
            if choice.token != expected:
                break
        self.stream.read = len(self.stream.tokens) - 1
