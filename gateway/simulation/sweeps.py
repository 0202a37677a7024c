"""How many tails a target needs, and how far away they may be."""

from dataclasses import dataclass, replace
from fractions import Fraction
from math import gcd

from ..speculation.profile import Profile
from .predict import Fleet, simulate

ENOUGH = 0.9  # of the gain that any number of tails would give
NO_GAIN = 1.05
MOST_TAILS, MOST_SHARING = 16, 8  # for one target, and targets on one tail
FARTHEST = 16  # steps' time


@dataclass(frozen=True)
class Sweep:
    found: float | None  # None: there is no gain, or it does not end
    points: list[tuple[float, float]]  # each value tried, with its speed-up


def tails_needed(profile: Profile, fleet: Fleet) -> Sweep:
    """For each target. Below 1, several share one."""
    tried: dict[Fraction, float] = {}

    def gain(share: Fraction) -> float:
        if share not in tried:
            cell = replace(fleet, targets=share.denominator, tails=share.numerator)
            tried[share] = simulate(profile, cell).speed_up
        return tried[share] - 1

    most = min(MOST_TAILS, fleet.streams + 3 * bool(fleet.native_load))
    share, wanted = Fraction(1), ENOUGH * gain(Fraction(most))
    pays = max(gain(share), gain(Fraction(most))) >= NO_GAIN - 1
    while pays and gain(share) < wanted:
        share = min(share + 1 + share // 4, Fraction(most))
    while pays and share <= 1 and share.denominator < MOST_SHARING and gain(share / 2) >= wanted:
        share /= 2
    points = sorted((float(each), speed_up) for each, speed_up in tried.items())
    return Sweep(float(share) if pays else None, points)


def delay_limit(profile: Profile, fleet: Fleet) -> Sweep:
    """The milliseconds added to each round trip at which the gain ends, to within a tenth."""
    common = gcd(fleet.targets, fleet.tails)  # the fleet is that many copies of this cell
    cell = replace(fleet, targets=fleet.targets // common, tails=fleet.tails // common)
    tried: dict[float, float] = {}

    def pays(delay: float) -> bool:
        tried[delay] = simulate(profile, replace(cell, delay_ms=delay)).speed_up
        return tried[delay] >= NO_GAIN

    step, found = 1000 * profile.step(fleet.streams), None
    if pays(0.0):
        low, high = 0.0, step / 4
        while high <= FARTHEST * step and pays(high):
            low, high = high, 2 * high
        if high <= FARTHEST * step:
            for _ in range(3):
                middle = (low + high) / 2
                low, high = (middle, high) if pays(middle) else (low, middle)
            found = (low + high) / 2
    return Sweep(found, sorted(tried.items()))
