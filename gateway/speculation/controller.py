"""The rounds of speculation for one link: events in, commands out."""

import itertools
from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from spectre.engine_patches.protocol import MAX_DRAFT_TOKENS, Closed, Commit, Draft, Opened, Verdict
from spectre.gateway.speculation import lookahead
from spectre.gateway.speculation.batched import Crowd
from spectre.gateway.speculation.calls import Calls
from spectre.gateway.speculation.lookahead import Want
from spectre.gateway.speculation.lookup import Lookup
from spectre.gateway.speculation.messages import (
    MAX_PREFILLS,
    MAX_SEQUENCES,
    CallFailed,
    Cancel,
    Command,
    Drafted,
    DraftStats,
    Dropped,
    Event,
    Owned,
    Predicted,
    Send,
    TailCapacity,
    TailsChanged,
)
from spectre.gateway.speculation.placement import SETTLE_ROUNDS, place
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.reasons import Reason, why_no_drafts
from spectre.gateway.speculation.records import PROBATION
from spectre.gateway.speculation.sequence import LOOKUP, Hint, Track

AFFINITY_TOKENS = 64
# The engine does not wait while it has a token, and verifies none at a limit of 0. So this says
# "go", and unlike an empty draft with no wait, it leaves the next step waiting for us.
_GO = Hint(0, LOOKUP, 0.0)
# Weighing every token of a sequence takes about this long each round. Where that would be more
# than a share of the step, sequences join the crowd, and they leave it at a good deal less.
CARE_SECONDS, CARE_SHARE, CALM = 2e-4, 0.12, 0.7
LEAST_CROWD = 12
MAX_WITH_HISTORY = 256  # sequences; each keeps its tenant's history as it was at its start


class Controller:
    def __init__(self, planner: Planner, vocab_size: int) -> None:
        self.tracks: dict[int, Track] = {}
        numbers = itertools.count(1)
        self.calls = Calls(planner, vocab_size, numbers)
        self.crowd = Crowd(planner, vocab_size, numbers)
        self._tended: dict[int, Track] = {}  # all that are not in the crowd
        self._unplaced = 0  # steps since the crowd was last placed
        self._planner = planner
        planner.proposer.vocab_size = vocab_size
        self._offers: dict[str, TailCapacity] = {}
        self._owner: tuple[int, Hashable] | None = None
        self._answered_at_once = False  # the target's wait for the running step was a round trip

    def handle(self, *events: Event, behind: bool = False) -> list[Command]:
        """Events that arrive together are answered together, with one call for each tail.

        `behind`: newer events are waiting, so nothing is drafted or looked up for these.
        """
        commands: list[Command] = []
        crowd, offers, unsettled = self.crowd, self._offers, False
        after_verdict = any(isinstance(event, Verdict) for event in events)
        if behind:
            self._planner.searches.suspended = True
        elif after_verdict:
            self._planner.searches.refill()
        for event in events:
            unsettled |= not isinstance(event, Verdict | Drafted | Dropped | Closed)
            match event:
                case Drafted() if event.call in crowd.pending:
                    commands += crowd.answered(event, self._offers)
                case CallFailed() if event.call in crowd.pending:
                    crowd.failed(event.call, event.rejected)
                case Dropped() if event.call in crowd.pending:
                    crowd.dropped(event.call)
                case Verdict():
                    commands += self._verdict(event, behind)
                case Drafted():
                    commands += self.calls.answered(event)
                case CallFailed():
                    self.calls.failed(event.call, event.rejected)
                case Dropped():
                    self.calls.dropped(event.call)
                case Owned():
                    self._owner = event.sequence, event.tenant
                case Opened():
                    commands += self._close(event.sequence)
                    self._open(event)
                case Predicted():
                    if (track := self.tracks.get(event.sequence)) and track.lookup:
                        commands += self._tend(track)
                        track.lookup.predict(event.tokens)
                        track.guess = []
                case Closed():
                    commands += self._close(event.sequence)
                case TailsChanged():
                    self._offers = {offer.tail: offer for offer in event.offers}
        if unsettled or not crowd.members or self._unplaced >= SETTLE_ROUNDS:
            commands += self._place()
        if behind:
            return commands
        first = crowd.round(self._offers, self._offers is not offers)
        return [*first, *self._round(after_verdict), *commands]

    def without_drafts(self) -> Counter[Reason]:
        reasons = (why_no_drafts(t, self._offers, self._planner) for t in self.tracks.values())
        return Counter(reason for reason in reasons if reason)

    def _place(self) -> Iterator[Cancel]:
        crowd, tracks = self.crowd, self.tracks.values()
        if len(self._offers) > 1:
            for track in crowd.members.values():
                track.unsettled = max(0, track.unsettled - self._unplaced)
        self._unplaced = 0
        place(tracks, self._offers, self._planner)
        most = max(LEAST_CROWD, CARE_SHARE * self._planner.usual_step / CARE_SECONDS)
        crowded = len(tracks) >= LEAST_CROWD * CALM and bool(self._planner.step_time)
        crowded = crowded and sum(1 for t in tracks if t.tail) >= most * (
            CALM if crowd.members else 1
        )
        for track in [t for t in crowd.members.values() if not (crowded and crowd.holds(t))]:
            yield from self._tend(track)
        for track in list(self._tended.values()) if crowded else ():
            if track.tail and not (track.lookup and track.lookup.predicted):
                yield from self.calls.forget(self._tended.pop(track.sequence))
                crowd.join(track, track.tail)

    def _tend(self, track: Track) -> Iterator[Cancel]:
        if track.sequence in self.crowd.members:
            yield from self.crowd.leave(track)
            self._tended[track.sequence] = track

    def _open(self, opened: Opened) -> None:
        if len(self.tracks) >= MAX_SEQUENCES:
            return
        sampling, planner = opened.sampling, self._planner
        self.tracks[opened.sequence] = self._tended[opened.sequence] = track = Track(
            opened.sequence,
            array("q", opened.output),
            sampling.max_tokens,
            sampled=sampling.temperature > 0,
            prompt_tokens=len(opened.prompt),
            affinity=hash(tuple(opened.prompt[:AFFINITY_TOKENS])),
        )
        if planner.free and planner.settings.lookup:
            if self._owner and self._owner[0] == opened.sequence:
                track.tenant = self._owner[1], opened.cache_salt
            few = len(self.tracks) <= MAX_WITH_HISTORY
            history = planner.history.of(track.tenant) if few else ""
            track.lookup = Lookup(opened.prompt, opened.output, history, planner.searches)

    def _close(self, sequence: int) -> Iterator[Command]:
        if track := self.tracks.pop(sequence, None):
            yield from self._tend(track)
            yield from self.calls.forget(self._tended.pop(sequence))
            if track.tenant and track.lookup:
                self._planner.history.add(track.tenant, track.lookup.output)

    def _verdict(self, verdict: Verdict, behind: bool) -> Iterator[Command]:
        stepped, unguessed = [], []
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        commits: list[Commit] = []
        yield from self.crowd.commit(verdict.commits, commits)
        for commit in commits:
            track = self.tracks.get(commit.sequence)
            if track and commit.position == len(track.output):
                if verdict.step and track.gave_up_after(verdict.step.waited) and track.tail:
                    self._planner.tail(track.tail).probation = PROBATION
                self._commit(track, commit, counts)
                stepped.append(track)
                if not track.guess:
                    unguessed.append(track)
                if not behind:
                    self._look_up(track)
        if verdict.step:
            self._planner.observe(verdict.step, self._answered_at_once)
            self._planner.observe_padding(verdict.step, verdict.commits)
            self._planner.replan(stepped, unguessed, self.crowd.seated)
            self._unplaced += 1
            yield from self.calls.step_ended()
            yield from self.crowd.step_ended(verdict.step)
        elif stepped:  # a prefill: the next step's batch is larger
            running = [track for track in self._tended.values() if track.output]
            self._planner.replan(running, (), self.crowd.seated)
        yield from (DraftStats(source, **count) for source, count in counts.items())

    def _commit(self, track: Track, commit: Commit, counts: dict[str, Counter[str]]) -> None:
        # A draft may have reached the engine a step sooner or later than we think.
        hints = max(track.verifying or [], track.offered[: commit.verified], key=len)
        for at in range(commit.verified):
            source = hints[min(at, len(hints) - 1)].source if hints else track.tail or LOOKUP
            counts[source]["offered"] += 1
            counts[source]["accepted"] += at < len(commit.tokens) - 1
        wrong = self._planner.proposer.commit(track, commit.tokens)
        if wrong and (wrong.firm or len(commit.tokens) <= commit.verified):
            counts[wrong.source]["rollbacks"] += 1
        if commit.verified:
            track.verified_at = len(track.output)
        track.unsettled = max(0, track.unsettled - 1)
        track.step_begins()

    def _look_up(self, track: Track) -> None:
        if track.lookup:
            most = track.room(min(2 * self._planner.longest + 1, MAX_DRAFT_TOKENS))
            track.guess = self._planner.proposer.extend(track, track.firm(), most)

    def _round(self, after_verdict: bool) -> Iterator[Command]:
        """For each sequence: hold the target for a draft, or let it go and draft for afterwards."""
        planner, drafts, released = self._planner, [], False
        urgent: list[tuple[Track, Want]] = []
        seated = Counter(track.tail for track in self._tended.values())
        for track in self._tended.values():
            if track.call and self.calls.pending[track.call].call.tail != track.tail:
                yield from self.calls.forget(track)
            if not after_verdict and track.call is None:
                self._look_up(track)
            patience, waiting = self._patience(track, seated), track.verifying is None
            held = waiting and patience and not track.stumped
            if held and (want := lookahead.while_waiting(track, planner)):
                urgent.append((track, want))
            elif draft := self._news(track, patience):
                drafts.append(draft)
                released |= waiting
        if after_verdict:
            self._answered_at_once = released and not urgent
        if drafts:
            yield Send(tuple(drafts))

        groups: defaultdict[tuple[str, bool, int], list[tuple[Track, Want]]] = defaultdict(list)
        for track, want in (*urgent, *self._later(seated, bool(urgent), after_verdict)):
            if track.tail and track.call is None:  # and no draft queues behind a prefill
                groups[track.tail, track.warm, track.group].append((track, want))
        for (tail, warm, _), group in groups.items():
            if warm or self.calls.prefills(tail) < MAX_PREFILLS:
                yield self.calls.make(tail, group, self._offers[tail].busy)

    def _later(
        self, seated: Counter[str | None], urgent: bool, after_verdict: bool
    ) -> Iterator[tuple[Track, Want]]:
        """While the target waits, a tail's time goes to those drafts alone, and to new prompts."""
        probing = self._planner.probing and after_verdict
        for track in self._tended.values():
            if not track.tail or track.call or track.stumped or track.verifying is None:
                continue
            if probing and track.room(lookahead.PROBE_TOKENS) == lookahead.PROBE_TOKENS:
                probing = False
                yield track, Want([], lookahead.PROBE_TOKENS)
            elif not (urgent and track.warm):
                offer, sequences = self._offers[track.tail], seated[track.tail]
                if want := lookahead.while_stepping(track, offer, self._planner, sequences):
                    yield track, want

    def _patience(self, track: Track, seated: Counter[str | None]) -> float:
        """How long the target may wait for this sequence's tail."""
        if not (track.tail and track.warm):
            return 0.0
        return self._planner.wait_for(self._offers[track.tail], seated[track.tail])

    def _news(self, track: Track, wait: float) -> Draft | None:
        """Whatever the engine cannot work out from the draft that it has."""
        planner, sent, waiting = self._planner, track.sent, track.verifying is None
        if not wait and track.lookup and planner.asks_first:
            wait = 0.005 + 3 * planner.round_trip
        guess = track.guess
        limits = planner.limits(guess)
        if wait:  # doubtful tokens that outlast their step would keep the target from waiting
            first = (limits[0] if limits else planner.limit) if waiting else 0
            guess = guess[: max(len(track.firm()), first)]
        elif not any(limits) and (limits or not planner.limit):
            guess = []
        limits = tuple(min(n, len(guess) - at) for at, n in enumerate(limits[: len(guess)]))
        if waiting and wait and not guess:
            guess, limits = [_GO], (0,)
        fresh = [h.token for h in guess] != [h.token for h in track.offered[: len(guess)]]
        fresh |= bool(guess and sent and not limits and sent.limit != planner.limit)
        if not fresh and bool(wait) == bool(sent and sent.wait):
            return None
        tokens, track.offered = tuple(hint.token for hint in guess), guess
        track.sent = Draft(track.sequence, len(track.output), tokens, planner.limit, wait, limits)
        if waiting:
            track.step_begins()
        return track.sent
