"""What shadow mode has measured of a target and of a tail, and the profile that follows."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from statistics import fmean, linear_regression, median, median_low

from spectre.gateway.shadow.tap import Timing
from spectre.gateway.speculation.profile import CallTime, Profile

KEPT = 96  # times of one kind: the newest
LEAST_GAPS = 4  # of one answer at one load
LEAST_CALLS = 6  # of one size, where there is another
LONG_PROMPT = 256  # tokens; a shorter one's time to a first token is mostly overhead


def _load(in_flight: int) -> int:
    """Exact up to 8, then four to each doubling."""
    shift = max(0, in_flight.bit_length() - 3)
    return max(1, in_flight >> shift << shift)


class TargetTimes:
    """A target's step and prefill times: medians, which leave out stalls for others' prefills."""

    def __init__(self, stated: Mapping[int, float] | None = None) -> None:
        """`stated`: milliseconds by rows, in place of a measurement."""
        self._stated = dict(stated or {})
        self._streamed: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=KEPT))
        self._whole: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=KEPT))
        self._loads: deque[int] = deque(maxlen=KEPT)
        self._prefills: deque[float] = deque(maxlen=KEPT)

    def observe(self, timing: Timing, prompt_tokens: int, tokens: int) -> None:
        self._loads.append(_load(timing.in_flight))
        if timing.first_token is None:
            if tokens > LEAST_GAPS:
                self._whole[_load(timing.in_flight)].append(timing.seconds / tokens)
            return
        if prompt_tokens >= LONG_PROMPT:
            self._prefills.append(prompt_tokens / max(timing.first_token, 1e-4))
        # A server may send several tokens in each event. A few always have no text of their own.
        steps = max(1, round(tokens / timing.events))
        by_load: defaultdict[int, list[float]] = defaultdict(list)
        for in_flight, gaps in timing.gaps.items():
            by_load[_load(in_flight)] += gaps
        for load, gaps in by_load.items():
            if len(gaps) >= LEAST_GAPS:
                self._streamed[load].append(median(gaps) / steps)

    @property
    def streams(self) -> int:
        """The usual number of requests in flight on one replica."""
        return median_low(self._loads) if self._loads else 1

    def prefill_rate(self) -> float | None:
        return median(self._prefills) if self._prefills else None

    def step_ms(self) -> dict[int, float]:
        if self._stated:
            return self._stated
        seen = self._streamed or self._whole
        loads = sorted(seen)
        times = (max(0.001, round(1000 * median(seen[load]), 3)) for load in loads)
        return dict(zip(loads, accumulate(times, max), strict=True))

    def assumptions(self) -> Iterator[str]:
        rows = self.step_ms()
        if self._stated:
            yield "The target's step times were stated, not measured."
        else:
            yield "A drafted token costs a step as much as one more request in flight does."
            yield "The requests in flight are those of one gateway worker; others were not seen."
            if not self._streamed:
                yield "No answer was streamed as text, so step times include prefill and queueing."
        if len(rows) == 1:
            yield "Only one size of step is known, so wider ones cost no more: that is hopeful."
        else:
            yield f"Past {max(rows)} rows, a step's time keeps its last slope."


class ReplayStats:
    """What the replays of one target's answers on one tail have measured."""

    def __init__(self) -> None:
        self.answers = self.tokens = self.accepted = self.copied = 0
        self.confidences = False
        self.max_sequences: int | None = None
        self._calls: defaultdict[int, deque[tuple[int, float]]]
        self._calls = defaultdict(lambda: deque(maxlen=KEPT))

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.tokens if self.tokens else None

    def timed(self, sequences: int, tokens: int, seconds: float) -> None:
        self._calls[sequences].append((tokens, seconds))

    def call_ms(self) -> dict[int, CallTime]:
        sizes = sorted(self._calls)
        enough = [size for size in sizes if len(self._calls[size]) >= LEAST_CALLS] or sizes[:1]
        return {size: _fit(self._calls[size]) for size in enough}

    def profile(self, target: str, tail: str, times: TargetTimes, lookup: bool) -> Profile | None:
        """None until there is enough for one."""
        step_ms, call_ms = times.step_ms(), self.call_ms()
        if not (step_ms and call_ms and self.tokens):
            return None
        calls = "is as quick for any number" if len(call_ms) == 1 else "keeps its last slope"
        return Profile(
            target=target,
            tail=tail,
            step_ms=step_ms,
            call_ms=call_ms,
            seats=self.max_sequences,
            acceptance=round(self.accepted / self.tokens, 4),
            copied=round(self.copied / self.tokens, 4) if lookup else 0.0,
            confidences=self.confidences,
            assumptions=(
                *times.assumptions(),
                f"Past a batch of {max(call_ms)}, a draft call {calls}.",
                "The target can verify 1 to 8 tokens of a request, and is 1 ms from the gateway.",
            ),
        )


def _fit(calls: Iterable[tuple[int, float]]) -> CallTime:
    """A line through the median time of each length."""
    by_length = defaultdict(list)
    for tokens, seconds in calls:
        by_length[tokens].append(1000 * seconds)
    lengths, times = list(by_length), [median(each) for each in by_length.values()]
    tokens_mean, time_mean = fmean(lengths), fmean(times)
    slope = time_mean / (tokens_mean + 0.5)  # with one length, the overhead is half a token's time
    if len(lengths) > 1:
        slope = min(max(linear_regression(lengths, times).slope, 0.0), time_mean / tokens_mean)
    return CallTime(round(max(0.0, time_mean - slope * tokens_mean), 3), round(slope, 3))
