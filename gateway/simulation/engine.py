"""A target engine's side of a link, by the rules of docs/protocol.md."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from spectre.engine_patches.protocol import Closed, Commit, Draft, Opened, Sampling, Step, Verdict
from spectre.gateway.simulation.answers import Answer
from spectre.gateway.speculation.policy import is_padded

Told = list[Opened | Verdict | Closed]

WAIT_STEPS, MIN_WAIT, MAX_WAIT = 4, 0.1, 1.0  # the plugin's cap on a wait


@dataclass(slots=True)
class _Stream:
    answer: Answer
    position: int
    draft: Draft | None = None
    rest: tuple[int, ...] = ()  # of the draft, from `position` on
    wait: float = 0.0  # for the next draft, once there is no rest

    def line_up(self, draft: Draft) -> None:
        self.draft = draft
        self.wait = draft.wait
        passed = self.position - draft.position
        since = tuple(self.answer.tokens[draft.position : self.position])
        self.rest = draft.tokens[passed:] if passed >= 0 and draft.tokens[:passed] == since else ()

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
        self._awaited: dict[int, _Stream] = {}  # those whose drafts are used up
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
                stream.line_up(draft)
                if stream.wait and not stream.rest and stream.room > 0:
                    self._awaited[draft.sequence] = stream
                else:
                    self._awaited.pop(draft.sequence, None)

    def patience(self, waited: float) -> float:
        """Seconds after which to ask again, unless a draft comes first. 0: the step may begin."""
        for stream in self._awaited.values():
            if (left := min(stream.wait, self._cap) - waited) > 1e-9:
                return left
        for stream in self._awaited.values():
            stream.wait = 0.0  # a draft that does not come costs one wait, not one a step
        self._awaited.clear()
        return 0.0

    def begin(self) -> tuple[int, int]:
        """The step's width and its rows."""
        self._verifying = drafts = {
            number: stream.rest[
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
        self._awaited.clear()
        for number, stream in list(self.streams.items()):
            draft, truth = self._verifying.get(number, ()), stream.answer.tokens
            start = last = stream.position
            for token in draft:
                if token != truth[last]:
                    break
                last += 1
            run = tuple(truth[start : last + 1])
            commits.append(Commit(number, start, run, len(draft)))
            stream.position = last + 1
            stream.rest = stream.rest[len(run) :] if stream.rest[: len(run)] == run else ()
            if (room := stream.room) < 0:
                del self.streams[number]
                others.append(Closed(sequence=number, reason="length"))
            elif room and stream.wait and not stream.rest:
                self._awaited[number] = stream
        tokens = sum(len(commit.tokens) for commit in commits)
        return tokens, [Verdict(commits=tuple(commits), step=step), *others]
