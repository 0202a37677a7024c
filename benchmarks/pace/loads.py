"""The assumed times of a target and a tail on GPUs, and what the paper's modes would give."""

from dataclasses import dataclass, replace

import numpy as np

WIDTHS = (1, 3, 5, 8)
ACCEPTANCE = 0.76
SECOND_CHOICE = 0.4  # of the first one's misses
FORK_MS = 0.025  # the drafter plugin's Python, to start and end one fork of 2,000 tokens on a Xeon


@dataclass(frozen=True)
class Load:
    streams: int
    step_ms: dict[int, float]  # by rows
    call_ms: tuple[float, float]  # for a call, and for each of its tokens
    # For each further row of a pass. A branch's row reads its context's KV like any other, so it
    # costs what a further sequence does: a token's time over that for one stream, by stream.
    row_ms: float
    serial: bool = False  # the tail takes one call at a time
    events: bool = True  # each client gets one for every step

    def step(self, rows):
        return float(np.interp(rows, list(self.step_ms), list(self.step_ms.values()))) / 1000

    def call(self, tokens, rows=0, forks=0):
        further = rows * self.row_ms + forks * FORK_MS
        return (self.call_ms[0] + tokens * self.call_ms[1] + further) / 1000

    def scaled(self, factor):
        """So many times the streams, with steps and calls so many times as long."""
        step_ms = {rows * factor: ms * factor for rows, ms in self.step_ms.items()}
        call_ms = tuple(ms * factor for ms in self.call_ms)
        return replace(self, streams=self.streams * factor, step_ms=step_ms, call_ms=call_ms)

    def ideal(self):
        """The speed-up of the paper's better mode, with a gateway that takes no time."""
        rates = []
        for width in WIDTHS[1:]:
            tokens = sum(ACCEPTANCE**depth for depth in range(width))
            step = self.step(self.streams * width)
            rates.append(tokens / (step + self.call(width - 1)))
            if self.call(width) <= step:
                drafted = ACCEPTANCE / (1 - ACCEPTANCE**width + ACCEPTANCE)
                rates.append((1 + drafted * (tokens - 1)) / step)
        return max(rates) * self.step(self.streams)


_32 = Load(32, {32: 27, 128: 29, 256: 38}, (3, 2.5), (2.5 - 1.2) / 31)
_128 = Load(128, {128: 25, 384: 30, 640: 36, 1024: 46}, (2, 2), (2 - 1.2) / 127)
LOADS = {
    "1": Load(1, {1: 12, 8: 12.5}, (1.5, 1.2), _32.row_ms),
    "32": _32,
    "32-serial": replace(_32, serial=True),
    "128": _128,
    # With no events to relay, the gateway's CPU time is speculation's.
    "128-silent": replace(_128, events=False),
    "1280-silent": replace(_128, events=False).scaled(10),
}
