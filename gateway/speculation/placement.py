"""Which tail drafts for which sequence.

A sequence stays where its prefix is, since a move costs a prefill. It moves when its tail is gone,
busy or overfull, or when another promises clearly more.
"""

from collections.abc import Callable, Iterable
from zlib import crc32

from spectre.gateway.speculation.batch import Batch
from spectre.gateway.speculation.estimates import Acceptance
from spectre.gateway.speculation.messages import TailCapacity
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.sequence import Phase, SequenceState

REBALANCE_STEPS = 16  # between two looks for a better tail: each visits every sequence
CLEARLY = 1.15  # how much more a move has to promise, to pay for its prefill
ALIKE = 0.93  # tails this close to the best differ by noise, and share the load
BUSY_SHARE = 0.25  # of a tail's yield, while its own users have it
LOCAL_GAP = 0.25  # in local acceptance, for which one sequence takes the place of another
SEQUENCE_MEMORY = 32  # tokens: an answer's acceptance changes from one paragraph to the next


class Placement:
    def __init__(self, planner: Planner, left: Callable[[SequenceState], None]) -> None:
        """`left` is told of each sequence that leaves a tail."""
        self.batches: dict[str | None, Batch] = {None: Batch(None)}  # by tail
        self.capacities: dict[str, TailCapacity] = {}
        self._planner, self._left = planner, left
        self._rebalance_at = 0  # the step
        self._tried_at = -1  # the step, unless a sequence or a tail has come or gone since
        # Most sequences of a large batch share their expected rate.
        self._rates: dict[tuple[str, int, float], float] = {}

    def set_capacities(self, capacities: Iterable[TailCapacity]) -> None:
        before, self.capacities = self.capacities, {each.tail: each for each in capacities}
        if self.capacities == before:
            return
        for tail, batch in list(self.batches.items()):
            if tail is not None and tail not in self.capacities:
                for sequence in list(batch.sequences.values()):
                    self.move(sequence, None)
                del self.batches[tail]
        for tail, capacity in self.capacities.items():
            batch = self.batches.setdefault(tail, Batch(capacity))
            if batch.capacity != capacity:
                batch.capacity = capacity
                batch.changed = batch.sequences.copy()
        self._rebalance_at = 0
        self._tried_at = -1

    def add(self, sequence: SequenceState) -> None:
        batch, number = self.batches[sequence.tail], sequence.number
        batch.sequences[number] = batch.changed[number] = sequence
        if batch.capacity:
            batch.unprefilled[number] = sequence
            batch.tokens += _size(sequence, batch.capacity)
        else:
            self._tried_at = -1

    def remove(self, sequence: SequenceState) -> None:
        batch, number = self.batches[sequence.tail], sequence.number
        del batch.sequences[number]
        batch.changed.pop(number, None)
        if batch.capacity:
            batch.unprefilled.pop(number, None)
            batch.tokens = max(0, batch.tokens - _size(sequence, batch.capacity))
            self._tried_at = -1
            self._left(sequence)

    def move(self, sequence: SequenceState, tail: str | None) -> None:
        self.remove(sequence)
        sequence.tail = tail
        sequence.phase = Phase.NEW
        sequence.placed_at = self._planner.steps
        sequence.calibration = self._planner.calibration(tail, sequence.sampled)
        if tail:
            sequence.acceptance.setdefault(tail, Acceptance(SEQUENCE_MEMORY))
        self.add(sequence)

    def update(self) -> None:
        """Finds a tail for those that have none, oldest first, and now and then a better one."""
        self._rates.clear()
        if self._planner.steps >= self._rebalance_at:
            self._rebalance_at = self._planner.steps + REBALANCE_STEPS
            self._rebalance()
        unplaced = self.batches[None].sequences
        if self._tried_at == self._planner.steps:
            return
        self._tried_at = self._planner.steps
        if unplaced and any(map(self._takes_more, self.capacities.values())):
            for number in sorted(unplaced):
                self._choose(unplaced[number])

    def _rebalance(self) -> None:
        for tail, capacity in self.capacities.items():
            batch, kept, tokens = self.batches[tail], 0, 0
            if self._planner.local.length:
                self._make_room(batch, capacity)
            for number in sorted(batch.sequences):  # the oldest keep their places
                size = _size(batch.sequences[number], capacity)
                if kept < capacity.max_sequences and (not kept or tokens + size <= capacity.tokens):
                    kept += 1
                    tokens += size
                else:
                    self.move(batch.sequences[number], None)
            batch.tokens = tokens
        if len(self.capacities) > 1:
            for tail in self.capacities:
                for sequence in list(self.batches[tail].sequences.values()):
                    if sequence.placed_at + REBALANCE_STEPS <= self._planner.steps:
                        self._choose(sequence)

    def _make_room(self, batch: Batch, capacity: TailCapacity) -> None:
        """On a full tail, those that the local drafter serves best give way to its worst."""
        acceptance = self._planner.local.acceptance_for
        placed = sorted(batch.sequences.values(), key=acceptance)
        for sequence in sorted(self.batches[None].sequences.values(), key=acceptance):
            agreements = self._planner.calibration(capacity.tail, sequence.sampled).agreements
            closed = capacity.draining or sequence.is_rejected_by(capacity.tail)
            if closed or not agreements[sequence.level].helps or self._fits(sequence, capacity):
                continue
            leaving = [placed.pop()] if placed else []
            excess = batch.tokens + _size(sequence, capacity) - capacity.tokens
            while placed and sum(_size(each, capacity) for each in leaving) < excess:
                leaving.append(placed.pop())
            enough = sum(_size(each, capacity) for each in leaving) >= excess
            gap = acceptance(leaving[-1]) - acceptance(sequence) if leaving else 0.0
            if not enough or gap < LOCAL_GAP:
                return
            for each in leaving:
                self.move(each, None)
            self._choose(sequence)

    def _choose(self, sequence: SequenceState) -> None:
        free = [each for each in self.capacities.values() if self._fits(sequence, each)]
        if not free:
            return
        if len(self.capacities) > 1:
            rates = {each: self._rate(sequence, each) for each in free}
            best = max(rates.values())
            home = self.batches[sequence.tail].capacity
            if home and best <= CLEARLY * self._rate(sequence, home):
                return
            free = [each for each in free if rates[each] >= ALIKE * best]
        chosen = min(free, key=lambda each: (self._count(each), _draw(sequence, each)))
        self.move(sequence, chosen.tail)

    def _count(self, capacity: TailCapacity) -> int:
        return len(self.batches[capacity.tail].sequences)

    def _takes_more(self, capacity: TailCapacity) -> bool:
        return not capacity.draining and self._count(capacity) < capacity.max_sequences

    def _fits(self, sequence: SequenceState, capacity: TailCapacity) -> bool:
        tail, batch = capacity.tail, self.batches[capacity.tail]
        if tail == sequence.tail or sequence.is_rejected_by(tail) or not self._takes_more(capacity):
            return False
        return not batch.sequences or batch.tokens + _size(sequence, capacity) <= capacity.tokens

    def _rate(self, sequence: SequenceState, capacity: TailCapacity) -> float:
        tail = capacity.tail
        sequences = self._count(capacity) + (tail != sequence.tail)
        key = tail, sequences, self._planner.tail(tail).acceptance_for(sequence)
        if key not in self._rates:
            self._rates[key] = self._planner.expected_rate(*key)
        return self._rates[key] * (BUSY_SHARE if capacity.busy else 1)


def _size(sequence: SequenceState, capacity: TailCapacity) -> int:
    return min(sequence.prompt_tokens + len(sequence.output), capacity.window)


def _draw(sequence: SequenceState, capacity: TailCapacity) -> int:
    """Brings a conversation's next turn to the replica that had the last."""
    return hash((crc32(capacity.tail.encode()), sequence.affinity))
