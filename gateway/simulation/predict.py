"""What a fleet would gain, and what its tails' users would lose."""

import itertools
import random
from dataclasses import dataclass

from msgspec.structs import replace

from spectre.gateway.simulation.answers import answers
from spectre.gateway.simulation.clock import Clock
from spectre.gateway.simulation.tail import Tail
from spectre.gateway.simulation.target import Target
from spectre.gateway.speculation.lending.scheduler import LendingLimits
from spectre.gateway.speculation.messages import Settings
from spectre.gateway.speculation.profile import CallTime, Profile

WARM_UP_ROUNDS = 60  # in which the controller learns the times, as a gateway does when it starts
LEAST_ROUNDS, STREAM_ROUNDS = 96, 600  # for each target, and for all streams together
NATIVE_SECONDS = 60.0  # for all tails together, so that their users come and go often enough


@dataclass(frozen=True)
class Fleet:
    targets: int = 1
    tails: int = 1
    streams: int = 1  # on each target
    native_load: float = 0.0  # the share of the time in which a tail has a user of its own
    delay_ms: float = 0.0  # added to every round trip: to a target, and to a tail
    terms: LendingLimits = LendingLimits()  # noqa: RUF009 (it is frozen)
    settings: Settings = Settings()  # noqa: RUF009 (likewise)


@dataclass(frozen=True)
class Outcome:
    speed_up: float  # of decoding
    worst_speed_up: float  # of one target
    tokens_per_step: float
    rows: float  # of a mean step
    lent: float  # the share of the tails' time
    slowdown: float | None  # of their own users


def speed_up(profile: Profile, streams: int = 1) -> float:
    return simulate(profile, Fleet(streams=streams)).speed_up


def simulate(profile: Profile, fleet: Fleet, seed: int = 0, length: float = 1.0) -> Outcome:
    """The same arguments give the same outcome. `length` scales the run."""
    clock, profile = Clock(), _delayed(profile, fleet.delay_ms)
    rand = random.Random(seed)
    answer = itertools.cycle(answers(profile.acceptance, profile.copied, seed)).__next__
    tails = [
        Tail(str(number), clock, profile, fleet.terms, fleet.native_load, rand)
        for number in range(fleet.tails)
    ]
    targets = [
        Target(clock, profile, fleet.settings, _pool(tails, at, fleet), fleet.streams, answer, rand)
        for at in range(fleet.targets)
    ]

    def run(rounds: float, seconds: float) -> None:
        for target in targets:
            clock.run(until=lambda t=target: t.spent["rounds"] >= rounds)  # type: ignore[misc]
        clock.run(until=lambda: clock.now >= seconds)

    run(length * WARM_UP_ROUNDS, 0)
    began, starts = clock.now, [target.ended for target in targets]
    for target in targets:
        target.spent.clear()
    for tail in tails:
        tail.drafting_seconds = tail.native_seconds = tail.native_work = 0.0
    rounds = max(LEAST_ROUNDS, STREAM_ROUNDS // (fleet.streams * fleet.targets))
    seconds = NATIVE_SECONDS / len(tails) if tails and fleet.native_load else 0
    run(length * rounds, began + length * seconds)

    lent = sum(tail.drafting_seconds for tail in tails) / (clock.now - began) / max(1, len(tails))
    plain = fleet.streams / profile.step(fleet.streams) * (1 + profile.interference * lent)
    gains = [
        t.spent["tokens"] / (t.ended - at) / plain for t, at in zip(targets, starts, strict=True)
    ]
    rounds, tokens, rows = (sum(t.spent[k] for t in targets) for k in ("rounds", "tokens", "rows"))
    waited = sum(tail.native_seconds for tail in tails)
    return Outcome(
        speed_up=sum(gains) / len(gains),
        worst_speed_up=min(gains),
        tokens_per_step=tokens / rounds / fleet.streams,
        rows=rows / rounds,
        lent=lent,
        slowdown=max(0.0, 1 - sum(tail.native_work for tail in tails) / waited) if waited else None,
    )


def _pool(tails: list[Tail], target: int, fleet: Fleet) -> list[Tail]:
    """Its equal part of the tails. One that does not divide is shared with its neighbours."""
    first = target * fleet.tails // fleet.targets
    return tails[first : -(-(target + 1) * fleet.tails // fleet.targets)]


def _delayed(profile: Profile, delay_ms: float) -> Profile:
    """A tail counts as busy while its answer travels, as it does for the real draft scheduler."""
    calls = {n: CallTime(c.overhead_ms + delay_ms, c.token_ms) for n, c in profile.call_ms.items()}
    return replace(profile, call_ms=calls, round_trip_ms=profile.round_trip_ms + delay_ms)
