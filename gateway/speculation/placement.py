"""Which tail drafts for which sequence.

A sequence stays where its prefix is, since a move costs a prefill. It moves when its tail is gone,
busy or overfull, or when another promises clearly more.
"""

from collections import Counter
from collections.abc import Iterable
from zlib import crc32

from spectre.gateway.speculation.messages import TailCapacity
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.sequence import Track

SETTLE_ROUNDS = 16  # between two looks for a better tail
CLEARLY = 1.15  # how much more a move has to promise
ALIKE = 0.93  # tails this close to the best share its load
BUSY_SHARE = 0.25  # of a tail's yield, while its own users have it


def place(tracks: Iterable[Track], offers: dict[str, TailCapacity], planner: Planner) -> None:
    """Older sequences come first, and keep their seats."""
    seats, tokens = Counter[str](), Counter[str]()
    gains: dict[tuple[str, int, float], float] = {}  # most sequences of a large batch share theirs

    def size(track: Track, offer: TailCapacity) -> int:
        return min(track.prompt_tokens + len(track.output), offer.window)

    def fits(track: Track, offer: TailCapacity) -> bool:
        if track.is_barred(offer.tail) or seats[offer.tail] >= offer.max_sequences:
            return False
        return not seats[offer.tail] or tokens[offer.tail] + size(track, offer) <= offer.tokens

    def seat(track: Track, offer: TailCapacity, sign: int = 1) -> None:
        seats[offer.tail] += sign
        tokens[offer.tail] += sign * size(track, offer)

    def promise(track: Track, offer: TailCapacity) -> float:
        sequences = 1 + seats[offer.tail]
        key = offer.tail, sequences, planner.tail(offer.tail).acceptance_for(track)
        if key not in gains:
            gains[key] = planner.promise(track, offer.tail, sequences)
        return gains[key] * BUSY_SHARE if offer.busy else gains[key]

    restless = []
    for track in tracks:
        offer = offers.get(track.tail) if track.tail else None
        if offer and fits(track, offer):
            seat(track, offer)
        elif track.tail:
            _move(track, None)
        if offers and (track.tail is None or (len(offers) > 1 and not track.unsettled)):
            restless.append(track)

    for track in restless:
        if home := offers.get(track.tail) if track.tail else None:
            seat(track, home, -1)
            track.unsettled = SETTLE_ROUNDS
        free = [o for o in offers.values() if o is not home and not o.draining and fits(track, o)]
        if free:
            promises = [promise(track, offer) for offer in free] if len(offers) > 1 else [1.0]
            if home is None or max(promises) > CLEARLY * promise(track, home):
                least = ALIKE * max(promises)
                alike = (o for o, gain in zip(free, promises, strict=True) if gain >= least)
                home = min(alike, key=lambda o: (seats[o.tail], _draw(track, o)))
                _move(track, home.tail)
        if home:
            seat(track, home)


def _draw(track: Track, offer: TailCapacity) -> int:
    """Brings a conversation's next turn to the replica that had the last."""
    return hash((crc32(offer.tail.encode()), track.affinity))


def _move(track: Track, tail: str | None) -> None:
    track.tail, track.warm, track.reading, track.unsettled = tail, False, False, SETTLE_ROUNDS
