"""The requests that gateways draft for, and the newest draft of each. No I/O, no clock.

A request is known by its slot, the engine's index for it while it runs. The table's columns are
arrays by slot, so that a step costs about the same at any batch size.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..protocol import (
    MAX_BRANCHES,
    MAX_DRAFT_TOKENS,
    MAX_ENGINE_FRAME,
    MAX_WAIT_CAP,
    MIN_WAIT_CAP,
    WAIT_STEPS,
    Closed,
    Commit,
    Message,
    Opened,
    Sampling,
    Step,
    Verdict,
)
from .branches import BranchTable
from .drafts import Checked, Ints, PackedDrafts, Plan

MAX_CONTEXT = MAX_ENGINE_FRAME // 6  # tokens that surely fit in one `Opened`
MAX_BACKLOG = 64 << 20  # bytes that a gateway may leave unread
# Tokens in the contexts of one gateway's requests. A new link is sent all of them at once, at up to
# 5 bytes a token, and half of the backlog is left for what the answers have added since.
MAX_TRACKED_TOKENS = MAX_BACKLOG // 2 // 5
# A request whose answer is this far past its last draft is taken to have no drafter. It covers the
# one-token steps after a rollback, for a drafter that needs a few steps for a call.
IDLE_TOKENS = 8
REPLICA_SHIFT = 40  # data-parallel replicas share the links, so each has its own sequence numbers


def replica_of(sequence: int) -> int:
    return sequence >> REPLICA_SHIFT


def salt_for(*keys: str | None) -> str | None:
    """Stands for all that keeps a request's prefix cache apart. Clients choose those texts."""
    return sha256(ascii(keys).encode()).hexdigest()[:32] if any(keys) else None


@dataclass(slots=True, eq=False)
class TrackedRequest:
    tag: str
    prompt: Sequence[int]
    output: list[int]  # the table adds to it
    sampling: Sampling
    cache_salt: str | None = None
    number: int = field(init=False, default=0)
    gateway: str = field(init=False, default="")
    opening_tokens: int = field(init=False, default=0)


class DraftTable:
    def __init__(
        self, slots: int, max_width: int, replica: int = 0, replicas: int = 1, local_length: int = 0
    ) -> None:
        self.links: dict[str, int] = {}  # each gateway's, by number
        self.outbox: defaultdict[str, list[Message]] = defaultdict(list)
        self.requests: dict[int, TrackedRequest] = {}  # by slot
        self._slots_by_number: defaultdict[str, dict[int, int]] = defaultdict(dict)  # by gateway
        self._next_number = replica << REPLICA_SHIFT
        self._max_tracked_tokens = MAX_TRACKED_TOKENS // replicas
        self._tracked_tokens: Counter[str] = Counter()  # by gateway
        self._sample_tokens: Counter[str] = Counter()  # by tag
        self._max_width = max_width
        self._local_length = local_length
        self._step_seconds = 0.0

        self._tracked = np.zeros(slots, bool)
        self._answer_length = np.zeros(slots, np.int64)
        self._max_length = np.zeros(slots, np.int64)
        self._committed_at = np.zeros(slots)
        self._in_flight = np.zeros(slots, np.int64)  # tokens, if all that is verified is accepted
        self._lag = 0  # the width of the step in flight

        self._position = np.zeros(slots, np.int64)
        self._length = np.zeros(slots, np.int64)
        self._agrees = np.zeros(slots, bool)  # with all that was committed since its position
        self._wait = np.zeros(slots)
        # A plan reads this many columns, from any of a draft's tokens on.
        self._steps = np.arange(2 * max_width)
        self._tokens = np.zeros((slots, MAX_DRAFT_TOKENS + len(self._steps)), np.int64)
        self._limits = np.zeros_like(self._tokens)
        self._overrides = np.zeros_like(self._tokens, np.uint8)
        self._token_windows = sliding_window_view(self._tokens, len(self._steps), axis=1)
        self._limit_windows = sliding_window_view(self._limits, len(self._steps), axis=1)
        self._branches = BranchTable(slots, max_width)

    def link_changed(self, gateway: str, link: int | None) -> None:
        self.outbox.pop(gateway, None)
        self.links.pop(gateway, None)
        if link is not None:
            self.links[gateway] = link
        for slot in self._slots_by_number.get(gateway, {}).values():
            self._drop_draft(slot)
            self._announce(self.requests[slot])

    def open(self, slot: int, request: TrackedRequest) -> bool:
        """Tracks a request in a free slot, or returns False if it gets no drafts."""
        max_tokens = request.sampling.max_tokens or 0
        gateway = request.tag.partition(".")[0]
        context = len(request.prompt) + len(request.output)
        room = self._max_tracked_tokens - self._tracked_tokens[gateway]
        if taken := self._sample_tokens[request.tag]:  # a request's samples leave others half
            room = min(room, self._max_tracked_tokens // 2 - taken)
        if max_tokens < 2 or context > min(MAX_CONTEXT, room):
            return False
        self._tracked_tokens[gateway] += context
        self._sample_tokens[request.tag] += context
        request.opening_tokens = context
        self._next_number += 1
        request.number = self._next_number
        request.gateway = gateway
        self.requests[slot] = request
        self._slots_by_number[request.gateway][request.number] = slot
        self._tracked[slot] = True
        self._answer_length[slot] = len(request.output)
        self._max_length[slot] = max_tokens
        self._announce(request)
        return True

    def close(self, slot: int, reason: str) -> None:
        if request := self.requests.pop(slot, None):
            theirs = self._slots_by_number[request.gateway]
            del theirs[request.number]
            self._tracked_tokens[request.gateway] -= request.opening_tokens
            self._sample_tokens[request.tag] -= request.opening_tokens
            if not self._sample_tokens[request.tag]:
                del self._sample_tokens[request.tag]
            if not theirs:
                del self._tracked_tokens[request.gateway]
                del self._slots_by_number[request.gateway]
            self._tracked[slot] = False
            self._drop_draft(slot)
            self._post(request.gateway, Closed(sequence=request.number, reason=reason))

    def offer(self, gateway: str, drafts: PackedDrafts) -> None:
        """Replaces the drafts of those sequences that are open and this gateway's."""
        theirs, count = self._slots_by_number.get(gateway, {}), len(drafts.sequences)
        found = [theirs.get(number, -1) for number in drafts.sequences]
        slots = np.array(found)
        rows = slots >= 0 if -1 in found else slice(None)
        slots = slots[rows]
        tokens = np.frombuffer(drafts.tokens, np.int64).reshape(count, -1)[rows]
        limits = np.frombuffer(drafts.limits, np.int64).reshape(count, -1)[rows]
        positions = np.frombuffer(drafts.positions, np.int64)[rows]
        self._tokens[slots, : tokens.shape[1]] = tokens
        self._limits[slots, : tokens.shape[1]] = limits
        if drafts.overrides:
            overrides = np.frombuffer(drafts.overrides, np.uint8).reshape(count, -1)[rows]
            self._overrides[slots, : tokens.shape[1]] = overrides
        elif self._local_length:
            self._overrides[slots] = 0
        self._position[slots] = positions
        self._length[slots] = np.frombuffer(drafts.lengths, np.int64)[rows]
        self._wait[slots] = np.frombuffer(drafts.waits)[rows]
        self._agrees[slots] = True
        self._branches.clear(slots)
        if drafts.branches and not self._local_length:
            self._branches.add(np.array(found), drafts.branches)
        late = (positions < self._answer_length[slots]).nonzero()[0]
        if len(late):
            self._agrees[slots[late]] = self._start_alike(slots[late], tokens[late])
            self._take_branches(slots[late])

    def running(self, slots: Ints, width: int) -> None:
        """Notes the step in flight. Call it before the drafts that this step has are replaced."""
        self._lag = width
        self._in_flight[:] = 0
        self._in_flight[slots] = 1
        if width > 1:
            usable = self._usable(slots, self._passed(slots), 1)[:, 0]
            self._in_flight[slots] += np.minimum(usable, width - 1)

    def commit(
        self,
        slots: Ints,
        tokens: Ints,
        counts: Ints,
        checked: Checked,
        step: Step | None,
        now: float,
    ) -> None:
        """Adds the first `counts` of each row of `tokens` to the answers, and posts verdicts."""
        self._lag = 0
        if step:
            self._step_seconds = step.seconds
        if np.count_nonzero(tracked := self._tracked[slots]) < len(slots):
            slots, tokens = slots[tracked], tokens[tracked]
            counts, checked = counts[tracked], checked.of(tracked)
        positions, steps = self._answer_length[slots], self._steps[: tokens.shape[1]]
        committed = steps < counts[:, None]
        if np.count_nonzero(self._agrees):
            offsets = (positions - self._position[slots])[:, None] + steps
            drafted = self._tokens.take(
                slots[:, None] * self._tokens.shape[1] + offsets, mode="clip"
            )
            differs = (drafted != tokens) & committed & (offsets >= 0)
            self._agrees[slots[differs.nonzero()[0]]] = False
        self._answer_length[slots] = positions + counts
        self._committed_at[slots] = now

        flat, start = tuple(tokens[committed].tolist()), 0
        by_gateway = defaultdict(list)
        details = zip(*(each.tolist() for each in checked if each is not None), strict=True)
        columns = slots.tolist(), positions.tolist(), counts.cumsum().tolist(), details
        for slot, position, end, detail in zip(*columns, strict=True):
            request, run = self.requests[slot], flat[start:end]
            request.output += run
            by_gateway[request.gateway].append(Commit(request.number, position, run, *detail))
            start = end
        for gateway, theirs in by_gateway.items():
            self._post(gateway, Verdict(commits=tuple(theirs), step=step))
        self._take_branches(slots)

    def asked_to_wait(self) -> bool:
        """Whether the next step may have to wait, depending on what the step in flight commits."""
        return bool(np.count_nonzero(self._wait))

    def expects_drafts(self) -> bool:
        """Whether a gateway has drafted lately, so that more is likely to come."""
        lately = self._answer_length <= self._position + self._length + IDLE_TOKENS
        return bool(np.count_nonzero(self._length[lately]))

    def wait_timeout(self, now: float) -> float:
        """Seconds that the next step should still wait for drafts, with no step in flight."""
        slots = self._wait.nonzero()[0]
        slots = slots[self._passed(slots) >= self._length[slots]]  # their drafts are used up
        if not len(slots):
            return 0.0
        slots = slots[(self._room(slots) > 0) & (self._answer_length[slots] > 0)]
        cap = min(MAX_WAIT_CAP, max(MIN_WAIT_CAP, WAIT_STEPS * self._step_seconds))
        left = self._committed_at[slots] + np.minimum(self._wait[slots], cap) - now
        self._wait[slots[left <= 0]] = 0  # a frozen drafter costs one wait, not one a step
        return float(left.max(initial=0))

    def plan(self) -> Plan | None:
        """None if the next step would verify nothing."""
        slots, lag = self._agrees.nonzero()[0], self._lag
        if not len(slots):
            return None
        passed = self._passed(slots)
        limits = self._usable(slots, passed, lag + 1)
        expected = limits[np.arange(len(slots)), self._in_flight[slots] if lag else 0]
        if not np.count_nonzero(expected):
            return None
        tokens = self._token_windows[slots, passed, : lag + self._max_width - 1]
        rows = np.concatenate((self._answer_length[slots, None], limits, tokens), axis=1)
        overrides = None
        if self._local_length:
            columns = passed[:, None] + self._steps[: lag + self._local_length]
            overrides = self._overrides[slots[:, None], columns]
        branches = None
        if lag and np.count_nonzero(self._branches.held):
            branches = self._plan_branches(slots, passed)
        return Plan(lag, slots, expected, rows, overrides, branches)

    def _plan_branches(self, slots: Ints, passed: Ints) -> Ints:
        steps = self._steps[: self._lag]
        found = self._branches.at(slots[:, None], passed[:, None] + steps)
        left = np.minimum(found.lengths, self._room(slots)[:, None] - steps) - 1
        counts = np.minimum(left, found.limits).clip(min=0)
        return np.concatenate((counts[..., None], found.tokens[..., : self._max_width]), axis=2)

    def _take_branches(self, slots: Ints) -> None:
        """A draft that the answer has left becomes its branch at the first token that differs."""
        if not np.count_nonzero(self._branches.held):
            return
        slots = slots[self._branches.held[slots] & ~self._agrees[slots]]
        answers = np.full((len(slots), MAX_BRANCHES), -1)
        columns = answers, slots.tolist(), self._position[slots].tolist()
        for row, slot, position in zip(*columns, strict=True):
            since = self.requests[slot].output[position : position + MAX_BRANCHES]
            row[: len(since)] = since
        places = (answers != self._tokens[slots, :MAX_BRANCHES]).argmax(axis=1)
        lengths, limits, tokens = self._branches.at(slots, places)
        self._branches.clear(slots)
        taken = lengths > 0
        slots, tokens = slots[taken], tokens[taken]
        self._position[slots] += places[taken]
        self._length[slots] = lengths[taken]
        self._tokens[slots, : tokens.shape[1]] = tokens
        self._limits[slots, : tokens.shape[1]] = limits[taken, None]
        self._agrees[slots] = self._start_alike(slots, tokens)

    def _start_alike(self, slots: Ints, drafts: Ints) -> list[bool]:
        """Whether each draft starts with what was committed since its position."""
        columns = slots.tolist(), self._position[slots].tolist(), drafts.tolist()
        return [
            (since := self.requests[slot].output[position : position + len(draft)])
            == draft[: len(since)]
            for slot, position, draft in zip(*columns, strict=True)
        ]

    def _passed(self, slots: Ints) -> Ints:
        """How many tokens of each draft are committed: the most possible, if it does not apply."""
        passed = self._answer_length[slots] - self._position[slots]
        applies = self._agrees[slots] & (passed >= 0)
        return np.where(applies, np.minimum(passed, MAX_DRAFT_TOKENS), MAX_DRAFT_TOKENS)

    def _room(self, slots: Ints) -> Ints:
        """How many draft tokens each answer can still take, beside the step's own token."""
        room: Ints = self._max_length[slots] - self._answer_length[slots] - 1
        return room

    def _usable(self, slots: Ints, passed: Ints, starts: int) -> Ints:
        """[slots, starts]: the tokens to verify once 0, 1, ... more of each draft are committed."""
        left = np.minimum(self._length[slots] - passed, self._room(slots))
        limits = self._limit_windows[slots, passed, :starts]
        wanted = np.minimum(limits, left[:, None] - self._steps[:starts])
        usable: Ints = np.minimum(np.maximum(wanted, 0), self._max_width - 1)
        return usable

    def _drop_draft(self, slot: int) -> None:
        self._agrees[slot] = False
        self._length[slot] = self._wait[slot] = 0
        self._branches.clear(slot)

    def _announce(self, request: TrackedRequest) -> None:
        opened = Opened(
            tag=request.tag,
            sequence=request.number,
            prompt=tuple(request.prompt),
            output=tuple(request.output),
            sampling=request.sampling,
            cache_salt=request.cache_salt,
        )
        self._post(request.gateway, opened)

    def _post(self, gateway: str, message: Message) -> None:
        if gateway in self.links:
            self.outbox[gateway].append(message)
