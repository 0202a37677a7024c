"""What a fleet would gain, and what its tails' users would lose."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from spectre.engine_patches.target.widths import ROW_BUDGET
from spectre.gateway.simulation.answers import VOCAB_SIZE, Answer, answers_for
from spectre.gateway.simulation.clock import Clock
from spectre.gateway.simulation.costs import Costs
from spectre.gateway.simulation.gateway import Gateway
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
    limits: LendingLimits = LendingLimits()  # noqa: RUF009 (it is frozen)
    settings: Settings = Settings()  # noqa: RUF009 (likewise)


@dataclass(frozen=True)
class Outcome:
    speed_up: float  # of decoding, over the target alone with any drafter of its own
    worst_speed_up: float  # of one target
    tokens_per_step: float
    rows: float  # of a mean step
    lent: float  # the share of the tails' time
    slowdown: float | None  # of their own users
    baseline_tokens_per_step: float = 1.0  # of the target alone


def speed_up(profile: Profile, streams: int = 1) -> float:
    return simulate(profile, Fleet(streams=streams)).speed_up


def simulate(profile: Profile, fleet: Fleet, seed: int = 0, length: float = 1.0) -> Outcome:
    """The same arguments give the same outcome. `length` scales the run."""
    clock, rand = Clock(), random.Random(seed)
    costs = Costs.of(_delayed(profile, fleet.delay_ms))
    scripts = itertools.cycle(answers_for(profile, seed))
    tails = [
        Tail(str(number), clock, costs, fleet.limits, fleet.native_load, rand)
        for number in range(fleet.tails)
    ]
    targets = [
        _loaded_target(clock, costs, fleet, _pool(tails, at, fleet), scripts, rand)
        for at in range(fleet.targets)
    ]

    def run(rounds: float, seconds: float) -> None:
        for target in targets:
            clock.run(until=lambda t=target: t.spent["rounds"] >= rounds)  # type: ignore[misc]
        clock.run(until=lambda: clock.now >= seconds)

    run(length * WARM_UP_ROUNDS, 0)
    began = clock.now
    for target in targets:
        target.spent.clear()
    for tail in tails:
        tail.drafting_seconds = tail.native_seconds = tail.native_work = 0.0
    rounds = max(LEAST_ROUNDS, STREAM_ROUNDS // (fleet.streams * fleet.targets))
    seconds = NATIVE_SECONDS / len(tails) if tails and fleet.native_load else 0
    run(length * rounds, began + length * seconds)

    lent = sum(tail.drafting_seconds for tail in tails) / (clock.now - began) / max(1, len(tails))
    plain_step = profile.step(fleet.streams * costs.widths[0]) / (1 + profile.interference * lent)
    gains = [t.spent["plain_steps"] * plain_step / t.spent["sequence_seconds"] for t in targets]
    steps, tokens, rows = (sum(t.spent[k] for t in targets) for k in ("rounds", "tokens", "rows"))
    waited = sum(tail.native_seconds for tail in tails)
    return Outcome(
        speed_up=sum(gains) / len(gains),
        worst_speed_up=min(gains),
        tokens_per_step=tokens / steps / fleet.streams,
        rows=rows / steps,
        lent=lent,
        slowdown=max(0.0, 1 - sum(tail.native_work for tail in tails) / waited) if waited else None,
        baseline_tokens_per_step=tokens / sum(t.spent["plain_steps"] for t in targets),
    )


def _loaded_target(
    clock: Clock,
    costs: Costs,
    fleet: Fleet,
    tails: list[Tail],
    scripts: Iterator[Answer],
    rand: random.Random,
) -> Target:
    """With its gateway, and a new request for each that ends."""
    target = Target(clock, costs, fleet.streams, rand)
    gateway = Gateway(costs, fleet.settings, VOCAB_SIZE, tails, target.engine.scripts, target.send)
    target.link = gateway.receive
    if costs.padded:
        fitting = (width for width in costs.widths if width * fleet.streams <= ROW_BUDGET)
        target.max_width = max(fitting, default=costs.widths[0])

    def refill(_: object) -> None:
        for script in itertools.islice(scripts, fleet.streams - len(target.engine.running)):
            target.submit(script)

    target.after_step = refill
    # Targets start out of step, and answers part of the way, so that they do not end together.
    start = rand.random() * costs.step(fleet.streams)
    for script in itertools.islice(scripts, fleet.streams):
        clock.later(start, target.submit, script, int(rand.random() * (len(script.tokens) - 2)))
    return target


def _pool(tails: list[Tail], target: int, fleet: Fleet) -> list[Tail]:
    """Its equal part of the tails. One that does not divide is shared with its neighbours."""
    first = target * fleet.tails // fleet.targets
    return tails[first : -(-(target + 1) * fleet.tails // fleet.targets)]


def _delayed(profile: Profile, delay_ms: float) -> Profile:
    """A tail counts as busy while its answer travels, as it does for the real draft scheduler."""
    calls = {n: CallTime(c.overhead_ms + delay_ms, c.token_ms) for n, c in profile.call_ms.items()}
    return replace(profile, call_ms=calls, round_trip_ms=profile.round_trip_ms + delay_ms)
