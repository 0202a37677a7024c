"""How many tails a target needs, and how far away they may be."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from fractions import Fraction
from math import gcd, sqrt

from spectre.gateway.simulation.predict import Fleet, simulate
from spectre.gateway.speculation.profile import Profile

ENOUGH = 0.9  # of the gain that any number of tails would give
NO_GAIN = 1.05
TAIL_COUNTS = (2, 3, 4, 6, 8, 11, 14, 16)  # that are tried for one target
MOST_SHARING = 8  # targets on one tail
NEAREST, FARTHEST = 1 / 64, 16  # steps' time
POINT_LENGTH = 0.5  # of a full simulation: a point only has to fall on the right side of a bound


@dataclass(frozen=True)
class Sweep:
    found: float | None  # None: there is no gain, or it does not end
    points: list[tuple[float, float]]  # each value tried, with its speed-up


class Sweeps:
    """Around one fleet. No simulation runs twice."""

    def __init__(self, profile: Profile, fleet: Fleet) -> None:
        self.outcome = simulate(profile, fleet)
        self._profile = profile
        self._fleet = fleet
        common = gcd(fleet.targets, fleet.tails)  # the fleet is that many copies of this cell
        self._cell = replace(fleet, targets=fleet.targets // common, tails=fleet.tails // common)
        self._speed_ups = {self._cell: self.outcome.speed_up}

    def tails_needed(self) -> Sweep:
        """For each target. Below 1, several share one."""
        fleet = self._fleet
        tried: dict[float, float] = {}

        def gain(share: Fraction | int) -> float:
            cell = replace(fleet, targets=share.denominator, tails=share.numerator)
            tried[float(share)] = self._speed_up(cell)
            return tried[float(share)] - 1

        most = min(TAIL_COUNTS[-1], fleet.streams + 3 * bool(fleet.native_load))
        wanted = ENOUGH * gain(most)
        found: float | None
        if max(gain(1), gain(most)) < NO_GAIN - 1:
            found = None
        elif gain(1) < wanted:
            counts = [*(count for count in TAIL_COUNTS if count < most), most]
            found = counts[bisect_left(counts, wanted, hi=len(counts) - 1, key=gain)]
        else:
            share = Fraction(1)
            while share.denominator < MOST_SHARING and gain(share / 2) >= wanted:
                share /= 2
            found = float(share)
        return Sweep(found, sorted(tried.items()))

    def delay_limit(self) -> Sweep:
        """The milliseconds added to each round trip at which the gain ends, to within a tenth."""
        tried: dict[float, float] = {}

        def pays(delay: float) -> bool:
            tried[delay] = self._speed_up(replace(self._cell, delay_ms=delay))
            return tried[delay] >= NO_GAIN

        if not pays(0.0):
            return Sweep(None, sorted(tried.items()))
        step = 1000 * self._profile.step(self._fleet.streams)
        # Where the gain would end if each round were a plain step and the delay.
        high = step * min(max(tried[0.0] / NO_GAIN - 1, 1 / 8), FARTHEST)
        while pays(high):
            if high >= FARTHEST * step:
                return Sweep(None, sorted(tried.items()))
            high *= 2
        while high > NEAREST * step and not pays(high / 2):
            high /= 2
        low = high / 2
        for _ in range(2):
            middle = sqrt(low * high)
            low, high = (middle, high) if pays(middle) else (low, middle)
        return Sweep(sqrt(low * high), sorted(tried.items()))

    def _speed_up(self, cell: Fleet) -> float:
        if cell not in self._speed_ups:
            self._speed_ups[cell] = simulate(self._profile, cell, length=POINT_LENGTH).speed_up
        return self._speed_ups[cell]
