"""The rounds of speculation for one link: events in, commands out."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from spectre.engine_patches.protocol import MAX_DRAFT_TOKENS, Closed, Commit, Draft, Opened, Verdict

from .messages import (
    Ask,
    Call,
    CallFailed,
    Cancel,
    Command,
    Drafted,
    Event,
    Send,
    TailsChanged,
    Tally,
)
from .planner import Planner
from .track import Track, agreement

MAX_SEQUENCES = 8192  # further ones are decoded without drafts


@dataclass(frozen=True, slots=True)
class Pending:
    call: Call
    positions: tuple[int, ...]  # how much of each ask's continuation was committed
    warm: bool


class Core:
    def __init__(self, planner: Planner, vocab_size: int) -> None:
        self.tracks: dict[int, Track] = {}
        self._planner, self._vocab_size = planner, vocab_size
        self._tails: tuple[str, ...] = ()
        self._pending: dict[int, Pending] = {}
        self._calls = 0

    def handle(self, *events: Event) -> list[Command]:
        """Events that arrive together are answered together, with one call for each tail."""
        commands: list[Command] = []
        for event in events:
            match event:
                case Opened():
                    commands += self._close(event.sequence)
                    if len(self.tracks) < MAX_SEQUENCES:
                        most, sampled = event.sampling.max_tokens, event.sampling.temperature > 0
                        track = Track(event.sequence, list(event.output), most, sampled)
                        self.tracks[event.sequence] = track
                case Verdict():
                    commands += self._verdict(event)
                case Closed():
                    commands += self._close(event.sequence)
                case Drafted():
                    commands += self._drafted(event)
                case CallFailed():
                    for track, _, _ in self._finish(event.call):
                        track.refused = event.rejected
                        track.tail = None
                case TailsChanged():
                    self._tails = event.tails
        self._assign_tails()
        return [*self._send(), *self._call(), *commands]

    def _verdict(self, verdict: Verdict) -> Iterator[Command]:
        stepped = []
        for commit in verdict.commits:
            track = self.tracks.get(commit.sequence)
            if track and commit.position == len(track.output):
                yield from self._commit(track, commit)
                stepped += [track] if track.tail else []
        if verdict.step:
            self._planner.observe(verdict.step)
            self._planner.replan(stepped)

    def _commit(self, track: Track, commit: Commit) -> Iterator[Command]:
        right, wrong = agreement(track.guess, commit.tokens)
        self._planner.learn(track, track.confidences, right, wrong)
        track.output += commit.tokens
        track.confidences = [] if wrong else track.confidences[right:]
        track.guess = [] if wrong else track.guess[right:]
        track.step_begins()
        if track.guessed_by and (commit.verified or wrong):
            accepted = max(0, len(commit.tokens) - 1)
            yield Tally(track.guessed_by, commit.verified, accepted, rollbacks=wrong)

    def _drafted(self, reply: Drafted) -> Iterator[Command]:
        if (pending := self._pending.get(reply.call)) is None:
            return
        tail, asks = pending.call.tail, pending.call.asks
        if pending.warm:
            longest = max(ask.count for ask in asks)
            self._planner.draft_times[tail].observe(len(asks), longest, reply.seconds)
        for track, ask, position in self._finish(reply.call):
            given = reply.tokens.get(ask.sequence, ())[: ask.count]
            # The tail's vocabulary may be padded further than the target's.
            tokens = list(takewhile(lambda token: 0 <= token < self._vocab_size, given))
            track.warm, track.refused = True, not tokens
            if agreement(ask.continuation[position:], track.output[position:])[1]:
                continue  # it goes on from a guess that has been rolled back
            passed = track.output[len(ask.continuation) :]
            right, wrong = agreement(tokens, passed)
            confidences = self._confidences(reply, ask.sequence, len(tokens))
            self._planner.learn(track, confidences, right, wrong)
            if passed:
                yield Tally(tail, late=min(len(passed), len(tokens)))
            if not wrong:
                track.guess += tokens[right:]
                track.confidences += confidences[right:]
                track.guessed_by = tail

    def _confidences(self, reply: Drafted, sequence: int, count: int) -> Sequence[float]:
        given = reply.confidences.get(sequence, ())[:count]
        if len(given) == count and all(0 <= confidence <= 1 for confidence in given):
            return given
        return [self._planner.usual_acceptance] * count

    def _finish(self, call: int) -> Iterator[tuple[Track, Ask, int]]:
        if pending := self._pending.pop(call, None):
            for ask, position in zip(pending.call.asks, pending.positions, strict=True):
                track = self.tracks.get(ask.sequence)
                if track and track.call == call:
                    track.call = None
                    yield track, ask, position

    def _close(self, sequence: int) -> Iterator[Command]:
        track = self.tracks.pop(sequence, None)
        if track and track.call is not None:
            others = (self.tracks.get(ask.sequence) for ask in self._pending[track.call].call.asks)
            if not any(other and other.call == track.call for other in others):
                del self._pending[track.call]
                yield Cancel(track.call)

    def _assign_tails(self) -> None:
        """A sequence stays on the tail that holds its prefix. A new one takes the least used."""
        load = Counter(track.tail for track in self.tracks.values())
        for track in self.tracks.values():
            if track.refused or not self._tails:
                track.tail = None
            elif track.tail not in self._tails:
                track.tail, track.warm = min(self._tails, key=load.__getitem__), False
                load[track.tail] += 1

    def _send(self) -> Iterator[Command]:
        """Tells the engine whatever it cannot work out from the draft that it has."""
        plan, drafts = self._planner.plan, []
        for track in self.tracks.values():
            sent = track.sent
            waits = plan.wait and track.tail is not None and track.warm
            # When drafting is off, what has been drafted may as well be used.
            limit = plan.length or (sent.limit if sent else 1)
            if sent is None:
                news = bool(track.guess) or waits
            else:
                news = bool(track.guess) and (not track.engine_has_guess() or limit != sent.limit)
                news |= waits != (sent.wait > 0)
            if news:
                wait = self._planner.patience(track.tail or "", len(self.tracks)) if waits else 0.0
                guess, limits = tuple(track.guess), self._planner.limits(track)
                track.sent = Draft(track.sequence, len(track.output), guess, limit, wait, limits)
                drafts.append(track.sent)
                if track.verifying is None:
                    track.step_begins()
        if drafts:
            yield Send(tuple(drafts))

    def _call(self) -> Iterator[Command]:
        # While the target waits, a tail's time goes to those drafts alone.
        urgent = any(
            t.verifying is None and t.tail and self._wanted(t) for t in self.tracks.values()
        )
        groups: defaultdict[tuple[str, bool], list[Track]] = defaultdict(list)
        for track in self.tracks.values():
            deferred = urgent and track.warm and track.verifying is not None
            if track.tail and track.call is None and not deferred and self._wanted(track):
                groups[track.tail, track.warm].append(track)  # no draft queues behind a prefill
        for (tail, warm), tracks in groups.items():
            self._calls += 1
            asks = tuple(Ask(t.sequence, (*t.output, *t.guess), self._wanted(t)) for t in tracks)
            call = Call(self._calls, tail, asks)
            self._pending[call.call] = Pending(call, tuple(len(t.output) for t in tracks), warm)
            for track in tracks:
                track.call = call.call
            yield call

    def _wanted(self, track: Track) -> int:
        plan = self._planner.plan
        if not plan.length:
            return 0
        if track.verifying is None:
            goal = plan.length
        elif plan.ahead or not (track.guess or track.verifying):
            # This step's draft, its own token, and the next draft.
            goal = track.verifying + 1 + max(plan.length, plan.depth)
        else:
            return 0
        room = track.room()
        wanted = min(goal, MAX_DRAFT_TOKENS) - len(track.guess)
        if track.verifying is not None:  # more would not be back before the step ends
            wanted = min(wanted, 1 + max(plan.length, plan.depth))
        return max(0, wanted if room is None else min(wanted, room))
