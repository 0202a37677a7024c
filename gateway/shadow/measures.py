"""What shadow mode has measured of a target and of a tail, and the profile that follows."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from statistics import fmean, linear_regression, median, median_low

from msgspec.structs import replace

from spectre.gateway.engines.local_speculation import LocalSpeculation
from spectre.gateway.shadow import baseline
from spectre.gateway.shadow.baseline import Baseline
from spectre.gateway.shadow.groups import Groups, Tally
from spectre.gateway.shadow.tap import Timing
from spectre.gateway.shadow.tokens import Sample
from spectre.gateway.speculation.profile import CallTime, Profile

KEPT = 96  # times of one kind: the newest
LEAST_GAPS = 4  # of one answer at one load
LEAST_CALLS = 6  # of one size, where there is another
MAX_ROWS, MAX_MILLISECONDS = 1 << 20, 3_600_000  # that a profile can hold
LONG_PROMPT = 256  # tokens; a shorter one's time to a first token is mostly overhead


def _load(in_flight: int) -> int:
    """Exact up to 8, then four to each doubling."""
    shift = max(0, in_flight.bit_length() - 3)
    return max(1, in_flight >> shift << shift)


class TargetTimes:
    """A target's step and prefill times: medians, which leave out stalls for others' prefills."""

    def __init__(self, stated: Mapping[int, float] | None = None) -> None:
        """`stated`: a token's milliseconds by the requests in flight, in place of measuring."""
        self._stated = dict(stated or {})
        self._local: LocalSpeculation | None = None
        self._streamed: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=KEPT))
        self._whole: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=KEPT))
        self._loads: deque[int] = deque(maxlen=KEPT)
        self._prefills: deque[float] = deque(maxlen=KEPT)

    def expect(self, local: LocalSpeculation | None) -> None:
        """Steps that were timed with another drafter of the target's own, or none, are dropped."""
        if local != self._local:
            self._streamed.clear()
            self._whole.clear()
        self._local = local

    def observe(self, timing: Timing, prompt_tokens: int, steps: int) -> None:
        self._loads.append(_load(timing.in_flight))
        if timing.first_token is None:
            if steps > LEAST_GAPS:
                self._whole[_load(timing.in_flight)].append(timing.seconds / steps)
            return
        if prompt_tokens >= LONG_PROMPT:
            self._prefills.append(prompt_tokens / max(timing.first_token, 1e-4))
        # A server may send several steps in each event. A few always have no text of their own.
        each = max(1, round(steps / timing.events))
        by_load: defaultdict[int, list[float]] = defaultdict(list)
        for in_flight, gaps in timing.gaps.items():
            by_load[_load(in_flight)] += gaps
        for load, gaps in by_load.items():
            if len(gaps) >= LEAST_GAPS:
                self._streamed[load].append(median(gaps) / each)

    @property
    def streams(self) -> int:
        """The usual number of requests in flight on one replica."""
        return median_low(self._loads) if self._loads else 1

    def prefill_rate(self) -> float | None:
        return median(self._prefills) if self._prefills else None

    def step_ms(self, acceptance_length: float = 1.0) -> dict[int, float]:
        """By rows, of which a target's own drafter gives each request several."""
        width = 1 + (self._local.length if self._local else 0)
        stated = {load: round(ms * acceptance_length, 3) for load, ms in self._stated.items()}
        return {
            min(load * width, MAX_ROWS): min(milliseconds, MAX_MILLISECONDS)
            for load, milliseconds in (stated or self._measured_ms()).items()
        }

    def _measured_ms(self) -> dict[int, float]:
        seen = self._streamed or self._whole
        loads = sorted(seen)
        times = (max(0.001, round(1000 * median(seen[load]), 3)) for load in loads)
        return dict(zip(loads, accumulate(times, max), strict=True))

    def assumptions(self) -> Iterator[str]:
        rows = self.step_ms()
        if self._stated:
            yield "The target's step times were stated, not measured."
        else:
            unit = "row of a larger batch" if self._local else "request in flight"
            yield f"A drafted token costs a step as much as one more {unit} does."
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
        self.total = Tally()
        self.groups = Groups()
        self.confidences = False
        self.max_sequences: int | None = None
        self._calls: defaultdict[int, deque[tuple[int, float]]]
        self._calls = defaultdict(lambda: deque(maxlen=KEPT))

    def add(self, sample: Sample, accepted: int) -> None:
        """An answer that was replayed to its end."""
        self.total.add(sample, accepted)
        self.groups.add(sample, accepted)

    def timed(self, sequences: int, tokens: int, seconds: float) -> None:
        self._calls[sequences].append((tokens, seconds))

    def call_ms(self) -> dict[int, CallTime]:
        sizes = sorted(self._calls)
        enough = [size for size in sizes if len(self._calls[size]) >= LEAST_CALLS] or sizes[:1]
        return {size: _fit(self._calls[size]) for size in enough}

    def profile(
        self, tally: Tally, times: TargetTimes, local: LocalSpeculation | None, lookup: bool
    ) -> Profile | None:
        """Of the total or of a group. None until there is enough for one."""
        overall, own = baseline_of(self.total, local), baseline_of(tally, local)
        step_ms, call_ms = times.step_ms(overall.length if overall else 1), self.call_ms()
        if not (step_ms and call_ms and tally.tokens) or (local and not (overall and own)):
            return None
        calls = "is as quick for any number" if len(call_ms) == 1 else "keeps its last slope"
        widths = baseline.widths(local) if local else None
        listed = " or ".join(map(str, widths)) if widths else "1 to 8"
        profile = Profile(
            step_ms=step_ms,
            call_ms=call_ms,
            seats=self.max_sequences,
            acceptance=round(tally.accepted / tally.tokens, 4),
            copied=round(tally.copied / tally.tokens, 4) if lookup else 0.0,
            confidences=self.confidences,
            assumptions=(
                *times.assumptions(),
                f"Past a batch of {max(call_ms)}, a draft call {calls}.",
                f"The target can verify {listed} tokens of a request, and is 1 ms from the"
                " gateway.",
            ),
        )
        if not (local and own and widths):
            return profile
        return replace(
            profile,
            widths=(1, *widths),
            local_length=local.length,
            local_acceptance=baseline.acceptance(own.length, local.length),
            assumptions=(*baseline.assumptions(local, own), *profile.assumptions),
        )


def baseline_of(tally: Tally, local: LocalSpeculation | None) -> Baseline | None:
    return tally.local.baseline(local, tally.tokens) if local else None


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
