"""A gateway's speculation counters, and the mean round that they describe."""

from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.proxy.replica import read_some
from spectre.gateway.speculation.sequence import LOCAL

Series = tuple[str, tuple[tuple[str, str], ...]]  # name and labels
Counters = dict[Series, float]

MAX_PAGE_BYTES = 16 << 20
LOCAL_LABEL = "source", LOCAL
NAMES = frozenset(
    f"spectre_{name}_total"
    for name in (
        "draft_tokens_offered",
        "draft_tokens_accepted",
        "draft_calls",
        "draft_call_seconds",
        "first_drafts",
        "first_draft_seconds",
        "target_steps",
        "target_tokens",
        "target_step_seconds",
        "target_wait_seconds",
    )
)


@dataclass(frozen=True)
class Profile:
    """Means for one sequence and one target step."""

    steps: int
    tokens_per_step: float
    step_seconds: float
    wait_seconds: float
    draft_calls_per_step: float
    draft_call_seconds: float | None  # for one call
    accepted_share: float | None  # of the tokens that the gateway offered
    local_accepted_share: float | None = None  # likewise, of the target's own drafter's


async def read(session: aiohttp.ClientSession, server: Endpoint) -> Counters | None:
    """None where the server is no gateway, or does not answer."""
    try:
        async with session.get(
            f"{server.url}/spectre/metrics", timeout=aiohttp.ClientTimeout(10), **server.options()
        ) as response:
            response.raise_for_status()
            page = await read_some(response, MAX_PAGE_BYTES + 1)
        if len(page) > MAX_PAGE_BYTES:
            return None
        return {
            (sample.name, tuple(sorted(sample.labels.items()))): sample.value
            for family in text_string_to_metric_families(page.decode())
            for sample in family.samples
            if sample.name in NAMES
        }
    except (aiohttp.ClientError, OSError, ValueError):
        return None


def add_growth(sums: Counters, before: Counters | None, after: Counters | None) -> None:
    if before is None or after is None:
        return
    if any(after.get(series, 0) < value for series, value in before.items()):
        return  # the gateway restarted
    for series, value in after.items():
        if growth := value - before.get(series, 0):
            sums[series] = sums.get(series, 0) + growth


def total(counters: Counters, short: str) -> float:
    return sum(v for (name, _), v in counters.items() if name == f"spectre_{short}_total")


def _local_total(counters: Counters, short: str) -> float:
    """The part from the target's own drafter. A tail of that name is told by its calls."""
    own = {series: value for series, value in counters.items() if LOCAL_LABEL in series[1]}
    return 0.0 if total(own, "draft_calls") else total(own, short)


def profile(counters: Counters) -> Profile | None:
    steps, calls = total(counters, "target_steps"), total(counters, "draft_calls")
    local_offered = _local_total(counters, "draft_tokens_offered")
    local_accepted = _local_total(counters, "draft_tokens_accepted")
    offered = total(counters, "draft_tokens_offered") - local_offered
    accepted = total(counters, "draft_tokens_accepted") - local_accepted
    if not steps:
        return None
    return Profile(
        steps=round(steps),
        tokens_per_step=total(counters, "target_tokens") / steps,
        step_seconds=total(counters, "target_step_seconds") / steps,
        wait_seconds=total(counters, "target_wait_seconds") / steps,
        draft_calls_per_step=calls / steps,
        draft_call_seconds=total(counters, "draft_call_seconds") / calls if calls else None,
        accepted_share=accepted / offered if offered else None,
        local_accepted_share=local_accepted / local_offered if local_offered else None,
    )
