"""Rank 0's books: which gateway follows which request, and its newest draft. No I/O, no clock."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from ..protocol import (
    MAX_ENGINE_FRAME,
    Closed,
    Commit,
    Draft,
    Message,
    Opened,
    Sampling,
    Step,
    Verdict,
)
from .sequence import Sequence, sequence_of, stop_tokens, temperature_of

# One link may hold up everyone's next step for this many steps' time, within these bounds (s).
WAIT_STEPS, MIN_WAIT_CAP, MAX_WAIT_CAP = 4, 0.1, 1.0
MAX_CONTEXT = MAX_ENGINE_FRAME // 6  # tokens that surely fit in one `Opened`


@dataclass(slots=True, eq=False)
class Followed:
    number: int
    gateway: str
    req: Any
    sequence: Sequence
    stops: set[int]
    draft: Draft | None = None
    committed_at: float = 0.0
    may_wait: bool = False

    @property
    def room(self) -> int:
        """How many draft tokens the answer can still take, beside the step's own token."""
        output = self.sequence.output
        if not output or output[-1] in self.stops:
            return 0
        room: int = self.req.sampling_params.max_new_tokens - len(output) - 1
        return room

    def rest(self) -> tuple[int, ...]:
        """The rest of the newest draft, if it agrees with all that was committed since."""
        draft, output = self.draft, self.sequence.output
        if draft is None or draft.position > len(output):
            return ()
        passed = len(output) - draft.position
        if passed >= len(draft.tokens) or draft.tokens[:passed] != tuple(output[draft.position :]):
            return ()
        return draft.tokens[passed:]

    def usable(self) -> tuple[int, ...]:
        limit = self.draft.limit_at(len(self.sequence.output)) if self.draft else 0
        return self.rest()[: max(0, min(limit, self.room))]


class Desk:
    def __init__(self, replica: int, max_width: int) -> None:
        self._next_number = replica << 40  # data-parallel replicas share the links
        self._max_width = max_width
        self.links: dict[str, int] = {}  # each gateway's, by number
        self._by_sequence: dict[Sequence, Followed] = {}
        self._by_number: dict[int, Followed] = {}
        self._step_seconds = 0.0
        self.outbox: defaultdict[str, list[Message]] = defaultdict(list)

    @property
    def following(self) -> int:
        return len(self._by_number)

    def link_changed(self, gateway: str, link: int | None) -> None:
        self.outbox.pop(gateway, None)
        self.links.pop(gateway, None)
        if link is not None:
            self.links[gateway] = link
        for followed in self._by_number.values():
            if followed.gateway == gateway:
                followed.draft, followed.may_wait = None, False
                self._announce(followed)

    def open(self, req: Any) -> None:
        sequence, params = sequence_of(req), req.sampling_params
        if known := self._by_sequence.get(sequence):
            if len(known.sequence.output) == 0:
                return  # a further chunk of its prefill
            self._close(known, "retracted")
        if (
            not sequence.tag
            or params.max_new_tokens < 2
            or req.custom_logit_processor  # it may read the answer so far, which a draft is not in
            or len(req.origin_input_ids) + len(sequence.output) > MAX_CONTEXT
        ):
            return
        self._next_number += 1
        stops = set() if params.ignore_eos else stop_tokens(req)
        gateway = sequence.tag.partition(".")[0]
        followed = Followed(self._next_number, gateway, req, sequence, stops)
        self._by_sequence[sequence] = self._by_number[followed.number] = followed
        self._announce(followed)

    def offer(self, gateway: str, drafts: Iterable[Draft]) -> None:
        for draft in drafts:
            followed = self._by_number.get(draft.sequence)
            if followed and followed.gateway == gateway:
                followed.draft, followed.may_wait = draft, draft.wait > 0

    def commit(
        self, runs: Iterable[tuple[Sequence, list[int], int]], step: Step | None, now: float
    ) -> None:
        """Each run: a sequence, the tokens just added to it, and the draft tokens checked."""
        commits = defaultdict(list)
        for sequence, tokens, verified in runs:
            if followed := self._by_sequence.get(sequence):
                followed.committed_at = now
                position = len(sequence.output) - len(tokens)
                commit = Commit(followed.number, position, tuple(tokens), verified)
                commits[followed.gateway].append(commit)
        for gateway, theirs in commits.items():
            self._post(gateway, Verdict(commits=tuple(theirs), step=step))
        if step:
            self._step_seconds = step.seconds

    def sweep(self) -> None:
        """Closes what has left the batch. A request that comes back is opened afresh."""
        for followed in list(self._by_number.values()):
            req = followed.req
            if req.finished():
                self._close(followed, req.finished_reason.to_json()["type"])
            elif req.is_retracted or not req.kv.holds_kv:
                self._close(followed, "retracted")

    def patience(self, now: float) -> float:
        """Seconds that the next step should still wait for drafts."""
        cap = min(MAX_WAIT_CAP, max(MIN_WAIT_CAP, WAIT_STEPS * self._step_seconds))
        longest = 0.0
        for followed in self._by_number.values():
            if followed.draft and followed.may_wait and followed.room > 0 and not followed.rest():
                left = followed.committed_at + min(followed.draft.wait, cap) - now
                followed.may_wait = left > 0  # a frozen drafter costs one wait, not one a step
                longest = max(longest, left)
        return longest

    def plan(self) -> Iterator[tuple[str, tuple[int, tuple[int, ...]]]]:
        for followed in self._by_number.values():
            if tokens := followed.usable()[: self._max_width - 1]:
                yield followed.req.rid, (len(followed.sequence.output), tokens)

    def _announce(self, followed: Followed) -> None:
        req, params = followed.req, followed.req.sampling_params
        temperature = temperature_of(params)
        opened = Opened(
            tag=followed.sequence.tag,
            sequence=followed.number,
            prompt=tuple(req.origin_input_ids_unpadded),
            output=tuple(followed.sequence.output),
            sampling=Sampling(temperature, params.max_new_tokens, req.grammar is not None),
            cache_salt=_salt(req),
        )
        self._post(followed.gateway, opened)

    def _close(self, followed: Followed, reason: str) -> None:
        del self._by_sequence[followed.sequence], self._by_number[followed.number]
        self._post(followed.gateway, Closed(sequence=followed.number, reason=reason))

    def _post(self, gateway: str, message: Message) -> None:
        if gateway in self.links:
            self.outbox[gateway].append(message)


def _salt(req: Any) -> str | None:
    """Stands for all that keeps this request's prefix cache apart. Clients choose those texts."""
    keys = req.cache_salt, req.extra_key
    return sha256(ascii(keys).encode()).hexdigest()[:32] if any(keys) else None
