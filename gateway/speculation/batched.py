"""The rounds of sequences that are too many, for the target's pace, to weigh every token.

A guess is the tail's tokens as they come: no lookup, no confidences, no branches. A round makes
one call for each tail and touches only the sequences that it is about. The loops are written out,
since each microsecond in them is paid a few hundred times a step.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from spectre.engine_patches.protocol import Commit, Draft, Step
from spectre.gateway.speculation import rejections
from spectre.gateway.speculation.drafts import DraftRequest
from spectre.gateway.speculation.lookahead import PROBE_TOKENS
from spectre.gateway.speculation.messages import (
    MAX_PREFILLS,
    Call,
    Cancel,
    Command,
    Drafted,
    DraftStats,
    Send,
    TailCapacity,
)
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.records import PROBATION
from spectre.gateway.speculation.sequence import LEAST_WAIT_CAP, Track

PROBED = 4  # sequences that get a draft now and then, while drafting is off


@dataclass(slots=True)
class _Pending:
    call: Call
    tracks: list[Track]
    timed: bool
    steps: int = 0  # that have ended since it was made


@dataclass(slots=True)
class _Score:
    offered: int = 0
    accepted: int = 0
    right: int = 0
    wrong: int = 0


class Crowd:
    def __init__(self, planner: Planner, vocab_size: int, numbers: Iterator[int]) -> None:
        self.members: dict[int, Track] = {}
        self.pending: dict[int, _Pending] = {}
        self.seated = Counter[str]()
        self._planner, self._vocab_size, self._numbers = planner, vocab_size, numbers
        self._due: list[Track] = []  # for a call, or for word that none will come
        self._drafts: list[Draft] = []
        self._homes: dict[int, str] = {}
        self._probing = 0
        self._awaited = 0.0  # seconds of the longest call that the target is waiting for

    def join(self, track: Track, tail: str) -> None:
        self.members[track.sequence], self._homes[track.sequence] = track, tail
        self.seated[tail] += 1
        track.guess, track.branches, track.offered, track.ahead = [], [], [], ()
        self._due.append(track)

    def holds(self, track: Track) -> bool:
        """Whether it is a member, on the tail that it joined with."""
        return track.tail is not None and self._homes.get(track.sequence) == track.tail

    def leave(self, track: Track) -> Iterator[Cancel]:
        del self.members[track.sequence]
        self.seated -= {self._homes.pop(track.sequence): 1}
        number, track.call = track.call, None
        if number is not None and all(t.call != number for t in self.pending[number].tracks):
            del self.pending[number]
            yield Cancel(number)
        if track.lookup:
            track.lookup.skip(track.output[len(track.lookup.output) :])
        track.step_begins()

    def commit(self, commits: Iterable[Commit], others: list[Commit]) -> list[DraftStats]:
        """Those that are not about its members go to `others`."""
        members, due = self.members, self._due
        scores: defaultdict[str | None, _Score] = defaultdict(_Score)
        for commit in commits:
            track = members.get(commit.sequence)
            if track is None:
                others.append(commit)
            elif commit.position == len(track.output):
                tokens, ahead, score = commit.tokens, track.ahead, scores[track.tail]
                track.output.extend(tokens)
                track.stumped = False
                due.append(track)
                count = len(tokens)
                if commit.verified:
                    track.verified_at = commit.position + count
                    score.offered += commit.verified
                    score.accepted += count - 1
                if not ahead:
                    continue
                if ahead[:count] == tokens:
                    track.ahead = ahead[count:]
                    score.right += count
                    continue
                track.ahead = ()
                for guessed, token in zip(ahead, tokens):  # noqa: B905 (a keyword takes 0.2 µs)
                    if guessed != token:
                        score.wrong += 1
                        break
                    score.right += 1
        tallies = []
        for tail, score in scores.items():
            if tail:
                self._planner.tail(tail).acceptance.observe_many(score.right, score.wrong)
                tallies.append(
                    DraftStats(tail, score.offered, score.accepted, rollbacks=score.wrong)
                )
        return tallies

    def step_ended(self, step: Step) -> Iterator[Cancel]:
        planner = self._planner
        self._probing = PROBED * planner.probing
        if 0 < self._awaited < step.waited:  # the rest went to the link, and to this gateway
            planner.observe_round_trip(step.waited - self._awaited, weight=0.3)
        self._awaited = 0.0
        for number, pending in list(self.pending.items()):
            call, record = pending.call, planner.tail(pending.call.tail)
            pending.steps += 1
            if not call.warm:
                continue
            if step.waited >= 0.8 * min(
                planner.patience(call.tail, len(call.requests)), LEAST_WAIT_CAP
            ):
                record.probation = PROBATION
            longest = max(ask.count for ask in call.requests)
            if pending.steps > 2 + longest:  # the answers have passed all that it could bring
                self._finish(number)
                if pending.timed:
                    seconds = max(pending.steps * planner.usual_step, call.seconds)
                    record.gave_up(len(call.requests), longest, seconds)
                yield Cancel(number, late=True)

    def answered(self, drafted: Drafted, offers: Mapping[str, TailCapacity]) -> list[DraftStats]:
        pending, planner = self.pending.pop(drafted.call), self._planner
        call, replies, drafts = pending.call, drafted.results, self._drafts
        wait, limit = self._patience(call.tail, offers), planner.limit
        vocab_size, late, longest, reading = self._vocab_size, 0, 0, False
        for track, ask in zip(pending.tracks, call.requests, strict=True):
            if track.call != call.call:
                continue
            track.call, track.group, track.pause = None, 0, 0
            reply = replies.get(ask.sequence)
            tokens = reply.tokens[: ask.count] if reply else ()
            if not tokens or min(tokens) < 0 or max(tokens) >= vocab_size:
                track.reading = bool(reply and reply.prefilling)
                track.warm &= not track.reading
                track.stumped = track.empty_reply = not track.reading
                reading |= track.reading
                self._due.append(track)
                continue
            track.warm, track.reading, track.empty_reply = True, False, False
            output = track.output
            if ask.count > longest:
                longest = ask.count
            if len(output) == ask.settled:
                track.ahead = line = track.ahead + tokens
            else:
                line, since = (*ask.continuation[ask.settled :], *tokens), output[ask.settled :]
                late += min(max(0, len(output) - len(ask.continuation)), len(tokens))
                if call.warm:  # it has missed this round's call
                    self._due.append(track)
                if line[: len(since)] != tuple(since) or len(line) == len(since):
                    continue
                track.ahead = line = line[len(since) :]
            if limit:
                track.sent = sent = Draft(ask.sequence, len(output), line, limit, wait)
                drafts.append(sent)
        if pending.timed and longest and not reading:
            if not pending.steps:
                self._awaited = max(self._awaited, drafted.seconds)
            planner.tail(call.tail).answered(len(call.requests), longest, drafted.seconds)
        return [DraftStats(call.tail, late=late)] if late else []

    def failed(self, call: int, rejected: bool) -> None:
        rejections.failed(self.pending[call].call, self._finish(call), rejected)

    def dropped(self, call: int) -> None:
        self._finish(call)

    def round(self, offers: Mapping[str, TailCapacity], everyone: bool) -> list[Command]:
        """`everyone`: the offers have changed, and with them who may be waited for."""
        due, self._due = self._due, []
        drafts, self._drafts = self._drafts, []
        plan, members = self._planner.plan, self.members
        waits = {tail: self._patience(tail, offers) for tail in self.seated}
        groups: defaultdict[tuple[str, bool, int], list[tuple[Track, DraftRequest]]] = defaultdict(
            list
        )
        for track in members.values() if everyone else due:
            sequence, tail = track.sequence, track.tail
            if sequence not in members or tail is None:
                continue
            ahead, output, sent = track.ahead, track.output, track.sent
            held = waits[tail] and track.warm and not track.stumped
            if not held and sent and sent.wait and not ahead:
                track.sent = sent = Draft(sequence, len(output), ())
                drafts.append(sent)
            if track.call is not None or track.stumped:
                continue
            if not plan.length:
                count = PROBE_TOKENS if track.reading or self._probing > 0 else 0
                self._probing -= 1
            elif held and sent and sent.wait:
                count = plan.length - len(ahead)
            elif len(ahead) <= plan.length:  # for after this step, and its own token
                count = plan.length + 1
            else:
                count = 2 * plan.length + 1 - len(ahead)
            if track.max_tokens is not None:
                count = min(count, track.max_tokens - 1 - len(output) - len(ahead))
            if count > 0:
                track.call = 0  # until its call has a number
                continuation = output + array("q", ahead) if ahead else output[:]
                ask = DraftRequest(sequence, continuation, count, len(output), brief=True)
                groups[tail, track.warm, track.group].append((track, ask))
        commands: list[Command] = [Send(tuple(drafts))] if drafts else []
        for (tail, warm, _), group in sorted(groups.items(), key=lambda item: not item[0][1]):
            if warm or self._prefills(tail) < MAX_PREFILLS:
                commands.append(self._call(tail, warm, group, offers[tail].busy))
                continue
            for track, _ in group:
                track.call = None
                self._due.append(track)
        return commands

    def _prefills(self, tail: str) -> int:
        return sum(p.call.tail == tail and not p.call.warm for p in self.pending.values())

    def _call(
        self, tail: str, warm: bool, group: list[tuple[Track, DraftRequest]], busy: bool
    ) -> Call:
        number, record = next(self._numbers), self._planner.tail(tail)
        tracks, asks = zip(*group, strict=True)
        for track in tracks:
            track.call, track.reading = number, not warm
        count = max([ask.count for ask in asks])
        gain = len(asks) * count * record.usual_acceptance ** (count / 2)
        seconds, worth = record.time.predict(len(asks), count), gain * self._planner.usual_step
        call = Call(number, tail, asks, warm, seconds, worth)
        self.pending[number] = _Pending(call, list(tracks), warm and not busy)
        return call

    def _patience(self, tail: str, offers: Mapping[str, TailCapacity]) -> float:
        offer = offers.get(tail)
        return self._planner.wait_for(offer, self.seated[tail]) if offer else 0.0

    def _finish(self, number: int) -> list[Track]:
        tracks = [track for track in self.pending.pop(number).tracks if track.call == number]
        for track in tracks:
            track.call = None
        self._due += tracks
        return tracks
