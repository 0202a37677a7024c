"""A target engine's side of a link, by the rules of docs/protocol.md."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from spectre.engine_patches.protocol import Closed, Commit, Draft, Opened, Sampling, Step, Verdict

from ..speculation.policy import is_padded
from .answers import Answer

Told = list[Opened | Verdict | Closed]

WAIT_STEPS, MIN_WAIT, MAX_WAIT = 4, 0.1, 1.0  # the plugin's cap on a wait


@dataclass(slots=True)
class _Stream:
    answer: Answer
    position: int
    draft: Draft | None = None
    may_wait: bool = False

    def rest(self) -> tuple[int, ...]:
        if (draft := self.draft) is None or (passed := self.position - draft.position) < 0:
            return ()
        since = tuple(self.answer.tokens[draft.position : self.position])
        return draft.tokens[passed:] if draft.tokens[:passed] == since else ()

    @property
    def room(self) -> int:
        return len(self.answer.tokens) - self.position - 1


class Engine:
    """It keeps no time: `patience`, `begin` and `end` are one round."""

    def __init__(self, widths: Iterable[int]) -> None:
        self.streams: dict[int, _Stream] = {}
        self._widths = sorted(set(widths))
        self._numbers = itertools.count(1)
        self._verifying: dict[int, tuple[int, ...]] = {}
        self._cap = MIN_WAIT

    def open(self, answer: Answer, position: int = 0) -> tuple[int, Opened]:
        """Its prefill begins. `join` follows, with the same answer and position."""
        number, said = next(self._numbers), tuple(answer.tokens[:position])
        sampling = Sampling(0, len(answer.tokens))
        return number, Opened(
            tag="", sequence=number, prompt=answer.prompt, output=said, sampling=sampling
        )

    def join(self, number: int, answer: Answer, position: int = 0) -> Verdict:
        self.streams[number] = _Stream(answer, position + 1)
        return Verdict(commits=(Commit(number, position, (answer.tokens[position],)),))

    def offer(self, drafts: Iterable[Draft]) -> None:
        for draft in drafts:
            if stream := self.streams.get(draft.sequence):
                stream.draft, stream.may_wait = draft, draft.wait > 0

    def patience(self, waited: float) -> float:
        longest = 0.0
        for stream in self.streams.values():
            if stream.draft and stream.may_wait and stream.room > 0 and not stream.rest():
                left = min(stream.draft.wait, self._cap) - waited
                stream.may_wait, longest = left > 1e-9, max(longest, left)
        return longest if longest > 1e-9 else 0.0

    def begin(self) -> tuple[int, int]:
        """The step's width and its rows."""
        self._verifying = drafts = {
            number: stream.rest()[
                : min(stream.draft.limit_at(stream.position), stream.room, self._widths[-1] - 1)
            ]
            for number, stream in self.streams.items()
            if stream.draft
        }
        longest = max(map(len, drafts.values()), default=0)
        width = next(width for width in self._widths if width > longest)
        if is_padded(self._widths):
            return width, width * len(self.streams)
        return width, len(self.streams) + sum(map(len, drafts.values()))

    def end(self, step: Step) -> tuple[int, Told]:
        """The tokens committed, and all that the link hears."""
        self._cap = min(MAX_WAIT, max(MIN_WAIT, WAIT_STEPS * step.seconds))
        commits, others = [], Told()
        for number, stream in list(self.streams.items()):
            draft, start = self._verifying.get(number, ()), stream.position
            truth = stream.answer.tokens[start : start + len(draft) + 1]
            right = next((at for at, token in enumerate(draft) if token != truth[at]), len(draft))
            commits.append(Commit(number, start, tuple(truth[: right + 1]), len(draft)))
            stream.position += right + 1
            if stream.room < 0:
                del self.streams[number]
                others.append(Closed(sequence=number, reason="length"))
        tokens = sum(len(commit.tokens) for commit in commits)
        return tokens, [Verdict(commits=tuple(commits), step=step), *others]
