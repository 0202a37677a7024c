"""What a target's own drafter already gains, which is the baseline of every prediction.

Requests pass unchanged, so the gateway cannot ask for an answer's steps. It takes the best of
three sources that there is.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from spectre.gateway.engines.local_speculation import LocalSpeculation
from spectre.gateway.shadow.answer import Answer
from spectre.gateway.shadow.tap import Timing
from spectre.gateway.speculation.agreement import run_length

Basis = Literal["step_counts", "stream_events", "server_average"]

LEAST_EVENTS = 5  # of a stream whose events are taken for steps
BASES: dict[Basis, str] = {
    "step_counts": "the engine's count of each answer's steps",
    "stream_events": (
        "the events of streams, one to a step. A busy engine merges some, which overrates its own"
        " drafter"
    ),
    "server_average": "the server's average since it started, not from these answers",
}


class Baseline(NamedTuple):
    """The acceptance length that a target has with only its own drafter."""

    length: float
    basis: Basis


def of_answer(
    local: LocalSpeculation, answer: Answer, timing: Timing | None, timed_tokens: float
) -> Baseline | None:
    """None unless the answer itself tells. `timing`: only if the engine streams every step."""
    if answer.acceptance_length:
        return Baseline(min(answer.acceptance_length, local.length + 1), "step_counts")
    if timing is None or timing.events < LEAST_EVENTS:
        return None
    length = max(1, (timed_tokens - 1) / (timing.events - 1))  # the first is the prefill's
    return Baseline(length, "stream_events") if length <= local.length + 1 else None


class BaselineCounts:
    """The steps that some answers took."""

    def __init__(self) -> None:
        self._tokens = Counter[Basis]()
        self._steps = 0.0

    def add(self, baseline: Baseline, tokens: int) -> None:
        self._tokens[baseline.basis] += tokens
        self._steps += tokens / baseline.length

    def baseline(self, local: LocalSpeculation, all_tokens: int) -> Baseline | None:
        """Their own, if they hold half of `all_tokens` or the server has no average."""
        tokens = self._tokens.total()
        if local.acceptance_length and 2 * tokens < all_tokens:
            return Baseline(local.acceptance_length, "server_average")
        if not tokens:
            return None
        basis: Basis = "stream_events" if self._tokens["stream_events"] else "step_counts"
        return Baseline(tokens / self._steps, basis)


def acceptance(acceptance_length: float, draft_length: int) -> float:
    """The chance p for each draft token at which 1 + p + p^2 + ... is that acceptance length."""
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        if run_length(middle, draft_length) < acceptance_length:
            low = middle
        else:
            high = middle
    return round(low, 4)


def widths(local: LocalSpeculation) -> tuple[int, ...]:
    """That steps would have with the plugin."""
    own = local.length + 1
    return own, *(width for width in local.widths if width > own)


def assumptions(local: LocalSpeculation, baseline: Baseline) -> Iterator[str]:
    yield (
        f"The baseline is the target's own {local.name}, at an acceptance length of"
        f" {baseline.length:.2f}. That is from {BASES[baseline.basis]}."
    )
    yield "That drafter and the tail tend to miss the same tokens; how often is not measured."
    if local.refused:
        yield (
            f"The plugin refuses {', '.join(local.refused)}. What changing that would lose is not"
            " counted: that is hopeful."
        )
