"""What the gateway learns as it goes: acceptance, and the times of steps, calls and the link."""

import math
from bisect import bisect_left
from dataclasses import dataclass

LONG_MEMORY = 4096  # steps, calls or tokens, for a profile
STALE_PROBES = 3  # after which a size of call that has not been timed again is forgotten
SUSPECT = 1.2  # times the expected: a width's first step that takes longer may have stalled
# A narrower step forgets such a width once it has been out of use for RETAKE_STEPS * uses**2 steps.
# Timing a slow padded width costs several plain steps, so the wait has to grow quickly.
RETAKE_STEPS = 64
RECENT = 0.2  # the weight of the newest step in a running mean, which so follows within ten
FIRST_ROUND_TRIP = 0.002  # seconds, until measured
MAX_OVERHEAD = 4  # tokens' times that a call is taken to have, with no recent evidence
MAX_BRANCH_SHARE = 0.8  # of a call's time, that is put down to its branches


@dataclass(slots=True)
class Acceptance:
    """The probability that a draft token is accepted, given that all before it were."""

    memory: int  # in tokens
    right: float = 0.0
    judged: float = 0.0

    def observe_many(self, right: int, wrong: int) -> None:
        keep = (1 - 1 / self.memory) ** (right + wrong)
        self.right = self.right * keep + right
        self.judged = self.judged * keep + right + wrong

    def forget(self, kept: float) -> None:
        """Leaves what it has seen the weight of at most so many tokens."""
        if self.judged > kept:
            self.right *= kept / self.judged
            self.judged = kept

    def rate(self, prior: float, weight: float) -> float:
        return (self.right + prior * weight) / (self.judged + weight)


class RoundTrip:
    """Seconds from a verdict to our answer's arrival, without the call and the gateway's time."""

    def __init__(self) -> None:
        self.seconds = FIRST_ROUND_TRIP
        self.best = math.inf
        self._measured_at = 0  # the step

    def observe(self, seconds: float, step: int) -> None:
        self.best = min(self.best, seconds)
        seconds = min(seconds, 3 * self.seconds + 1e-3)  # a stall says little about the next
        # It is not measured while the target does not wait, so ours may be out of date.
        falling = 1.0 if step - self._measured_at > 2 else 0.5
        self.seconds += (RECENT if seconds > self.seconds else falling) * (seconds - self.seconds)
        self._measured_at = step


def size_class(size: float) -> int:
    """Exact up to 8, then three to each doubling."""
    if size <= 8:
        return max(1, round(size))
    return round(2 ** (round(3 * math.log2(size)) / 3))


class StepTime:
    """Seconds per step by rows, as a curve times a scale.

    The context's length and the machine's other work move all widths together and quickly. Kept
    in the scale, they do not make a width that was last tried a while ago look better or worse.
    """

    def __init__(self) -> None:
        self._points: dict[int, _Point] = {}  # by bucket
        self._rows: list[float] = []  # the curve, in order
        self._seconds: list[float] = []
        self._scale = 1.0
        self._last = 0
        self._suspects: dict[int, tuple[int, int]] = {}  # by bucket: its uses, the step of the last
        self._usual_scale, self._steps = 1.0, 0

    def __bool__(self) -> bool:
        return bool(self._points)

    def observe(self, rows: int, seconds: float) -> None:
        bucket, seconds = size_class(rows), max(seconds, 1e-6)
        if bucket in self._suspects:
            self._suspects[bucket] = self._suspects[bucket][0] + 1, self._steps
        elif not self or (bucket not in self._points and seconds > SUSPECT * self.predict(rows)):
            self._suspects[bucket] = 1, self._steps
        point = self._points.setdefault(bucket, _Point(rows, seconds / self._scale))
        within = self.predict(rows) / self.predict(point.rows) if rows != point.rows else 1.0
        # A stall says little about the next step.
        ratio = min(seconds / (point.seconds * within * self._scale), 1.5)
        # A change at one width is the machine's. With a new width, it is mostly the width's.
        if bucket == self._last:
            self._scale *= ratio**0.3
        else:
            point.visits += 1
            # Nothing hurries a step, so a shorter time than expected is the surer news.
            weight = max(0.1 if ratio > 1 else 0.3, 1 / point.visits)
            point.seconds *= (ratio * within) ** weight
            point.rows += weight * (rows - point.rows)
            self._scale *= ratio**0.1
        # Fewer rows take no longer. Such a time is from a slower period, and may never be retaken.
        for other in self._points.values():
            if other.rows < point.rows and other.seconds > point.seconds:
                other.seconds += 0.1 * (point.seconds - other.seconds)
        # A width that stalled would not be used again. Once forgotten, it looks cheap and is timed.
        for suspect, (uses, last) in self._suspects.items():
            if self._steps >= last + RETAKE_STEPS * uses**2 and suspect > bucket:
                self._points.pop(suspect, None)
        self._last, self._steps = bucket, self._steps + 1
        self._usual_scale += (self._scale - self._usual_scale) / min(self._steps, LONG_MEMORY)
        self._fit()

    def curve(self) -> dict[int, float]:
        """What was measured, over a long time."""
        points = zip(self._rows, self._seconds, strict=True)
        return {round(rows): seconds * self._usual_scale for rows, seconds in points}

    def predict(self, rows: float) -> float:
        """Outside what was seen it is hopeful, which gets those widths tried."""
        sizes, times = self._rows, self._seconds
        at = bisect_left(sizes, rows)
        if at == 0:
            return times[0] * rows / sizes[0] * self._scale
        if at == len(sizes):  # nine tenths of the slope from a size that is clearly smaller
            lower, average = bisect_left(sizes, 0.8 * sizes[-1]) - 1, times[-1] / sizes[-1]
            slope = 0.0
            if lower >= 0:
                slope = min(average, (times[-1] - times[lower]) / (sizes[-1] - sizes[lower]))
            return (times[-1] + 0.9 * slope * (rows - sizes[-1])) * self._scale
        share = (rows - sizes[at - 1]) / (sizes[at] - sizes[at - 1])
        return (times[at - 1] + (times[at] - times[at - 1]) * share) * self._scale

    def _fit(self) -> None:
        """More rows are never cheaper, so neighbours that say otherwise are averaged."""
        points = sorted(self._points.values(), key=lambda point: point.rows)
        pools: list[tuple[float, int, int]] = []  # seconds, weight, points
        for point in points:
            seconds, weight, count = point.seconds, min(point.visits, 10), 1
            while pools and pools[-1][0] > seconds:
                before, its_weight, its_count = pools.pop()
                seconds = (seconds * weight + before * its_weight) / (weight + its_weight)
                weight, count = weight + its_weight, count + its_count
            pools.append((seconds, weight, count))
        self._rows = [point.rows for point in points]
        self._seconds = [seconds for seconds, _, count in pools for _ in range(count)]


@dataclass(slots=True)
class _Point:
    rows: float
    seconds: float
    visits: int = 0


class DraftTime:
    """Seconds per draft call, by the sequences in it, the tokens asked for, and its branches."""

    def __init__(self) -> None:
        self._by_batch: dict[int, _Line] = {}
        self._usual: dict[int, tuple[_Line, int]] = {}  # with the calls seen
        self.branch_token = 0.0  # seconds that each token of each branch adds
        self._branch_weight = 0.0
        self._branch_tokens = 0.0  # in a call, lately

    def observe(self, batch: int, tokens: int, seconds: float, branches: int = 0) -> None:
        seconds = max(self._less_branches(batch, tokens, seconds, branches), 1e-6)
        line = self._by_batch.setdefault(size_class(batch), _Line(tokens, seconds))
        if seconds < line.at(tokens) / 2:  # nothing hurries a call, so the tail has changed
            line = self._by_batch[size_class(batch)] = _Line(tokens, seconds)
        line.probes = 0
        # A call may have queued behind someone's prefill, so one sample moves it only so far.
        line.observe(tokens, seconds := min(seconds, 2 * line.at(tokens)))
        usual, calls = self._usual.get(size_class(batch)) or (_Line(tokens, seconds), 0)
        usual.observe(tokens, seconds, 1 / min(calls + 1, LONG_MEMORY))
        self._usual[size_class(batch)] = usual, calls + 1

    def _less_branches(self, batch: int, tokens: int, seconds: float, branches: int) -> float:
        """Learns their time from how a call differs from those before it, and takes it off."""
        count, usual, before = branches * (tokens - 1), self._branch_tokens, self.branch_token
        more = count - usual
        self._branch_tokens += RECENT * more
        self._branch_weight *= 0.995  # or a lone sequence's calls could never outweigh a batch's
        if (line := self._by_batch.get(size_class(batch))) and abs(more) >= 1:
            sample = (seconds - line.at(tokens) - before * usual) / more
            # A pass of its own at most. Cutting at 0 too would turn jitter into a cost.
            most = line.at(tokens) / tokens
            sample = min(max(sample, -most), most)
            # Least squares, in which a sample displaces at most 3% of the older ones' weight.
            self._branch_weight = max(self._branch_weight, 0.97 * self._branch_weight + more**2)
            self.branch_token = max(0.0, before + more**2 / self._branch_weight * (sample - before))
        if count:
            self.branch_token = min(self.branch_token, MAX_BRANCH_SHARE * seconds / count)
        if line:  # so that it predicts the same for calls like the recent ones
            shift = (self.branch_token - before) * usual
            line.seconds = max(line.seconds - shift, line.seconds / 2)
        return seconds - self.branch_token * count

    def age(self) -> bool:
        """Call it for each probe. Returns whether it has forgotten a size's time.

        A size that was slow is not called again, so only the probes' own can say that it has ended.
        """
        for line in self._by_batch.values():
            line.probes += 1
        fresh = {size: line for size, line in self._by_batch.items() if line.probes <= STALE_PROBES}
        if not 0 < len(fresh) < len(self._by_batch):
            return False
        self._by_batch = fresh
        return True

    def lines(self) -> dict[int, tuple[float, float]]:
        """A call's overhead and each token's time, over a long time."""
        usual = sorted(self._usual.items())
        return {size: (line.at(0), line.at(1) - line.at(0)) for size, (line, _) in usual}

    def overhead(self, batch: int) -> float:
        """A call's, in tokens' times, over a long time: a few recent calls cannot tell it."""
        fixed, token = self.lines().get(size_class(batch), (0.0, 0.0))
        return fixed / max(token, 1e-6)

    def predict(self, batch: float, tokens: int, branches: int = 0) -> float:
        if not self._by_batch:
            return 0.0
        return self._nearest(batch).at(tokens) + branches * (tokens - 1) * self.branch_token

    def spread(self, batch: float) -> float:
        """How far a call is from its prediction, on average."""
        return self._nearest(batch).error if self._by_batch else 0.0

    def _nearest(self, batch: float) -> "_Line":
        lines = self._by_batch
        return lines.get(size_class(batch)) or lines[min(lines, key=lambda size: abs(size - batch))]


class OwnTime:
    """The gateway's seconds for a call: from the verdict to it, and from its reply to the link."""

    _TOKENS = 2  # it hardly depends on the drafts' length, and with two a branch has one token

    def __init__(self) -> None:
        self.awaited = 0.0  # of those, for the calls that the running step waited for
        self._time = DraftTime()

    def observe(self, batch: int, branches: int, seconds: float) -> None:
        self._time.observe(batch, self._TOKENS, seconds, branches)

    def predict(self, batch: float) -> float:
        """Without branches."""
        return self._time.predict(batch, self._TOKENS)

    def age(self) -> None:
        self._time.age()

    @property
    def branch(self) -> float:
        return self._time.branch_token


@dataclass(slots=True)
class _Line:
    """Least squares that forgets. The intercept is a call's overhead, with the network."""

    tokens: float  # the means
    seconds: float
    variance: float = 0.0
    covariance: float = 0.0
    error: float = 0.0
    probes: int = 0  # since its last call
    overhead: float = 0.5  # in tokens' times, as calls of different lengths last showed it

    def observe(self, tokens: int, seconds: float, weight: float = 0.2) -> None:
        # Late calls are rare, so the spread needs a longer memory than the mean.
        self.error += weight / 8 * (abs(seconds - self.at(tokens)) - self.error)
        more_tokens, more_seconds = tokens - self.tokens, seconds - self.seconds
        self.tokens += weight * more_tokens
        self.seconds += weight * more_seconds
        self.variance = (1 - weight) * (self.variance + weight * more_tokens**2)
        self.covariance = (1 - weight) * (self.covariance + weight * more_tokens * more_seconds)
        overhead = self.seconds / max(self._slope(), 1e-9) - self.tokens
        self.overhead += weight * (min(overhead, MAX_OVERHEAD) - self.overhead)

    def at(self, tokens: int) -> float:
        return self.seconds + self._slope() * (tokens - self.tokens)

    def _slope(self) -> float:
        """While all calls are equally long, it follows from `overhead`."""
        assumed, doubt = self.seconds / (self.tokens + self.overhead), 0.1
        slope = (self.covariance + doubt * assumed) / (self.variance + doubt)
        return min(max(slope, 0.0), self.seconds / self.tokens)
