"""The draft calls that are on their way, and what their replies do to the guesses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from spectre.gateway.speculation import rejections
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.lookahead import Want
from spectre.gateway.speculation.messages import Call, Cancel, Drafted, DraftStats
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.sequence import Track, rest_of


@dataclass(slots=True)
class _Part:
    track: Track
    want: Want
    position: int  # of its stem's first token

    def is_useless(self) -> bool:
        since = self.track.output[self.position :]
        passed = len(since) >= len(self.want.stem) + self.want.length
        return passed or rest_of(self.want.stem, since) is None


@dataclass(slots=True)
class _Pending:
    call: Call
    parts: list[_Part]
    timed: bool  # its time says what the next one will take
    steps: int = 0  # that have ended since it was made


class Calls:
    def __init__(self, planner: Planner, vocab_size: int, numbers: Iterator[int]) -> None:
        self.pending: dict[int, _Pending] = {}
        self._planner, self._vocab_size, self._numbers = planner, vocab_size, numbers

    def make(self, tail: str, wants: Sequence[tuple[Track, Want]], busy: bool) -> Call:
        number = next(self._numbers)
        record, warm = self._planner.tail(tail), wants[0][0].warm
        asks, gain = [], 0.0
        for track, want in wants:
            track.call, track.reading, track.asked = number, not warm, warm
            continuation = (*track.output, *(hint.token for hint in want.stem))
            asks.append(DraftRequest(track.sequence, continuation, want.length, len(track.output)))
            gain += want.chance * want.length * record.acceptance_for(track) ** (want.length / 2)
        seconds = record.time.predict(len(asks), max(ask.count for ask in asks))
        worth = gain * self._planner.usual_step
        call = Call(number, tail, tuple(asks), warm, seconds, worth)
        parts = [_Part(track, want, len(track.output)) for track, want in wants]
        self.pending[call.call] = _Pending(call, parts, warm and not busy)
        return call

    def prefills(self, tail: str) -> int:
        return sum(p.call.tail == tail and not p.call.warm for p in self.pending.values())

    def answered(self, drafted: Drafted) -> Iterator[DraftStats]:
        if (pending := self.pending.get(drafted.call)) is None:
            return
        tail, asks = pending.call.tail, pending.call.requests
        replies = drafted.results.values()
        if (
            pending.timed
            and any(r.tokens for r in replies)
            and not any(r.prefilling for r in replies)
        ):
            longest = max(ask.count for ask in asks)
            self._planner.tail(tail).answered(len(asks), longest, drafted.seconds)
        for part in self._finish(drafted.call):
            track, reply = part.track, drafted.results.get(part.track.sequence, DraftResult(()))
            track.group, track.pause, track.empty_reply = 0, 0, False
            if track.tail == tail:
                track.warm = not reply.prefilling and (track.warm or bool(reply.tokens))
                track.reading = reply.prefilling
            if not reply.prefilling:
                track.spent += drafted.seconds if pending.call.warm else 0.0
                if late := self._take(part, tail, reply):
                    yield DraftStats(tail, late=late)

    def failed(self, call: int, rejected: bool) -> None:
        if pending := self.pending.get(call):
            rejections.failed(pending.call, [part.track for part in self._finish(call)], rejected)

    def dropped(self, call: int) -> None:
        self._finish(call)

    def step_ended(self) -> Iterator[Cancel]:
        """A call that has taken over a step is given up once nothing can come of it."""
        for number, pending in list(self.pending.items()):
            pending.steps += 1
            if pending.call.warm and pending.steps > 2 and self._is_useless(number):
                self._finish(number)
                if pending.timed:  # it would have taken longer still
                    asks, seconds = pending.call.requests, 3 * self._planner.usual_step
                    longest = max(ask.count for ask in asks)
                    record = self._planner.tail(pending.call.tail)
                    record.gave_up(len(asks), longest, max(seconds, pending.call.seconds))
                yield Cancel(number, late=True)

    def forget(self, track: Track) -> Iterator[Cancel]:
        """For a sequence that has ended or moved."""
        number, track.call = track.call, None
        if number is not None and all(p.track.call != number for p in self.pending[number].parts):
            del self.pending[number]
            yield Cancel(number)

    def _is_useless(self, number: int) -> bool:
        return all(p.track.call != number or p.is_useless() for p in self.pending[number].parts)

    def _finish(self, number: int) -> list[_Part]:
        pending = self.pending.pop(number, None)
        parts = [part for part in pending.parts if part.track.call == number] if pending else []
        for part in parts:
            part.track.call = None
        return parts

    def _take(self, part: _Part, tail: str, reply: DraftResult) -> int:
        """Returns how many of its tokens came after their step."""
        track, want, record = part.track, part.want, self._planner.tail(tail)
        since = track.output[part.position :]
        if (stem := rest_of(want.stem, since)) is None:
            return 0  # it goes on from a guess that has been rolled back
        # The tail's vocabulary may be padded further than the target's.
        tokens = tuple(takewhile(self._is_token, reply.tokens[: want.length]))
        if not tokens:
            track.stumped = track.empty_reply = True
            if not want.stem:
                record.acceptance.observe(False)
            return 0
        seconds = tuple(takewhile(lambda pair: self._is_token(pair[0]), reply.runners_up))
        reply, passed = replace(reply, tokens=tokens, runners_up=seconds), since[len(want.stem) :]
        line = self._planner.proposer.weave(track, record, stem, reply, passed)
        if want.branch and stem:
            track.branches = [*(b for b in track.branches if b is not want.stem), line]
        elif line:
            track.guess = line
        return min(len(passed), len(tokens))

    def _is_token(self, token: int) -> bool:
        return 0 <= token < self._vocab_size
