"""From counts to figures. None wherever too little was seen to say."""

from spectre.gateway.runtime.link_metrics import Counts
from spectre.gateway.runtime.metrics import MODES

LEAST_STREAMS = 3  # in each arm
LEAST_PRICED = 0.8  # of the steps
LEAST_NATIVE_SECONDS = 1.0  # the budget is an average, and one draft call can fill a short time


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole > 0 else None


def measured(counts: Counts) -> float | None:
    """The mean time per output token of plain streams, over that of streams with drafts."""
    plain, drafts = counts["plain_streams"], counts["drafts_streams"]
    if min(plain, drafts) < LEAST_STREAMS:
        return None
    return _ratio(counts["plain_token_seconds"] / plain, counts["drafts_token_seconds"] / drafts)


def estimated(counts: Counts) -> float | None:
    """What the same tokens would have taken without the gateway's drafts, over what they took."""
    if counts["priced_steps"] < LEAST_PRICED * counts["steps"]:
        return None
    return _ratio(counts["plain_seconds"], counts["spent_seconds"])


def acceptance(counts: Counts) -> float | None:
    return _ratio(counts["accepted"], counts["offered"])


def tokens_a_step(counts: Counts) -> float | None:
    return _ratio(counts["tokens"], counts["steps"])


def has_local_drafter(counts: Counts) -> bool:
    """Whether the target ran a drafter of its own, which is then the baseline of both speed-ups."""
    return counts["local_offered"] > 0


def mode(counts: Counts) -> str | None:
    return max(MODES, key=counts.__getitem__) if counts["steps"] else None


def slowdown(counts: Counts) -> float | None:
    if counts["native"] < LEAST_NATIVE_SECONDS:
        return None
    return _ratio(counts["delay"], counts["native"])
