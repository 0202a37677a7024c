"""What to ask a tail for next, for one sequence."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from spectre.engine_patches.protocol import MAX_DRAFT_TOKENS
from spectre.gateway.speculation.messages import TailCapacity
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.policy import profits
from spectre.gateway.speculation.sequence import Hint, Track

PROBE_TOKENS = 4
LEAST_CHANCE = 0.05  # of an outcome that is drafted for
FEW = 2  # sequences
FIT = 0.9  # of a step's time, which further calls may fill


class Want(NamedTuple):
    stem: list[Hint]  # the guess that the tail goes on from
    length: int
    chance: float = 1.0  # that the target gets to its end
    branch: bool = False


def while_waiting(track: Track, planner: Planner) -> Want | None:
    """The target stands still for this. None: it should go with the guess that there is."""
    plan, stem, prices = planner.plan, track.firm(), planner.prices
    room = track.room(len(prices) if prices else plan.length) - len(stem)
    if room <= 0 or not track.tail:
        return None
    if not (planner.free and prices and planner.batch == 1):
        return None if stem else Want(stem, min(room, plan.length))
    # More tokens are worth a wait while they should bring more than the time would.
    record, chances = planner.tail(track.tail), [hint.chance for hint in stem]
    longer = profits([*chances, *[record.acceptance_for(track)] * room], prices)[len(stem) :]
    net = [longer[n] - plan.rate * record.time.predict(1, n) for n in range(1, room + 1)]
    if max(net) <= max(profits((hint.chance for hint in track.guess), prices)) and (
        track.guess or track.spent
    ):
        return None
    # A shorter call lets the drafter's confidence say whether to go on, but repeats the overhead.
    one, two = record.time.predict(1, 1), record.time.predict(1, 2)
    piece = 2 + round(2 * max(0.0, 2 * one - two) / max(two - one, 1e-6))
    return Want(stem, min(1 + net.index(max(net)), piece))


def while_stepping(
    track: Track, offer: TailCapacity, planner: Planner, sequences: int
) -> Want | None:
    """Tokens for after the step that is running."""
    plan, stem, verified = planner.plan, track.firm(), len(track.verifying or ())
    if not plan.length:
        return _cut(track, Want(stem, PROBE_TOKENS), MAX_DRAFT_TOKENS) if track.reading else None
    # This step's draft, its own token, and the next draft.
    usual = Want(stem, plan.length + 1, prod(hint.chance for hint in stem))
    needed = _cut(track, usual, verified + 1 + plan.length)
    if not plan.ahead and (stem or verified):
        return None
    if not (planner.free and track.warm and planner.step_time) or offer.shared or offer.busy:
        return needed
    if needed and not track.asked and not (plan.wait and (stem or verified)):
        return needed  # nothing else would keep drafts coming
    if track.asked and sequences > FEW:
        return None  # a batch's second call would get in the way of its next first one

    record = planner.tail(offer.tail)
    left = FIT * planner.step(planner.batch * (1 + verified)) - track.spent
    fitting = range(1, plan.length + 2)
    most = max((n for n in fitting if record.time.predict(sequences, n) <= left), default=0)
    if most < min(2, plan.length):
        return None
    wants = (_cut(track, want, verified + 1 + planner.longest) for want in _outcomes(track, most))
    best = max(filter(None, wants), key=lambda want: want.chance, default=None)
    if best is None or best.chance < LEAST_CHANCE:
        return None
    if best.branch and not any(best.stem is branch for branch in track.branches):
        at = len(best.stem) - 1
        return best._replace(stem=planner.proposer.branch(track, at, best.stem[at]))
    return best


def _outcomes(track: Track, count: int) -> Iterator[Want]:
    """Every way in which the running step may end and that we can name, with its chance."""
    stem, verified = track.firm(), len(track.verifying or ())
    yield Want(stem, count, prod(hint.chance for hint in stem))
    for branch in track.branches:
        yield Want(branch, count, prod(hint.chance for hint in branch), branch=True)
    reached = 1.0
    for at, hint in enumerate(stem[: verified + 1]):
        begun = {branch[at].token for branch in track.branches if at < len(branch)}
        for rival in hint.rivals:
            if rival.token not in begun:
                yield Want([*stem[:at], rival], count, reached * rival.chance, branch=True)
        reached *= hint.chance


def _cut(track: Track, want: Want, longest: int) -> Want | None:
    count = min(want.length, track.room(min(longest, MAX_DRAFT_TOKENS)) - len(want.stem))
    return want._replace(length=count) if count > 0 else None
