"""What vLLM's metrics say about a server or an answer. No route states its settings."""

import re

import msgspec

from spectre.engine_patches.target.widths import DEFAULT_WIDTH, NARROW_WIDTHS
from spectre.gateway.engines.http import LOAD_TIMEOUT, Api, NotOffered
from spectre.gateway.engines.local_speculation import MAX_LOCAL_LENGTH, LocalSpeculation

_CACHE = re.compile(rb"\nvllm:cache_config_info\{(.*)\}")
_POSITION = re.compile(
    rb'\nvllm:spec_decode_num_accepted_tokens_per_pos_total\{.*?\bposition="(\d{1,3})"'
)
_STARTED = re.compile(rb"\nprocess_start_time_seconds (\S{1,32})")


class _StepCounts(msgspec.Struct):
    drafted_steps: int = msgspec.field(name="num_spec_steps", default=0)
    accepted: int = msgspec.field(name="num_accepted_draft_tokens", default=0)

    def steps(self, answer_tokens: int) -> int:
        """Of decoding: the first token is the prefill's."""
        return _decode_steps(answer_tokens - 1, self.accepted, self.drafted_steps)


class RequestMetrics(msgspec.Struct):
    """An answer's `metrics`, under --per-request-spec-decode-metrics."""

    speculative_decoding: _StepCounts | None = None


async def read(api: Api, query: str = "") -> bytes:
    """Empty if it has no such route."""
    try:
        return b"\n" + await api.read(f"/metrics{query}", None, LOAD_TIMEOUT)
    except NotOffered:
        return b""


def has_stats(page: bytes) -> bool:
    """False under --disable-log-stats."""
    return b"\nvllm:num_requests_running" in page


def has_plugin(page: bytes) -> bool:
    return b"\nspectre_plugin_faults_total" in page


def started(page: bytes) -> bytes | None:
    """Tells one server from another. With several API servers it is not stated."""
    return found[1] if (found := _STARTED.search(page)) else None


def cache_config(page: bytes) -> dict[str, str]:
    labels = found[1].decode(errors="replace") if (found := _CACHE.search(page)) else ""
    return dict(re.findall(r'(\w{1,64})="([^"]{0,18})"', labels[:16384]))


def recurrent(page: bytes) -> bool:
    return cache_config(page).get("mamba_block_size", "").isdecimal()


def local_speculation(page: bytes, length: int | None = None) -> LocalSpeculation | None:
    """`length` is that of its own drafts, where the plugin has made room for longer ones."""
    if length is None:
        length = 1 + max(map(int, _POSITION.findall(page)), default=-1)
    if not (length := min(length, MAX_LOCAL_LENGTH)):
        return None
    accepted = _total(page, b"spec_decode_num_accepted_tokens_total")
    prefills = _total(page, b"time_to_first_token_seconds_count")
    decoded = _total(page, b"generation_tokens_total") - prefills
    steps = _decode_steps(decoded, accepted, _total(page, b"spec_decode_num_drafts_total"))
    one_width = recurrent(page) or b"vllm:lora_requests_info" in page
    return LocalSpeculation(
        "",
        length,
        widths=() if one_width else (*NARROW_WIDTHS, DEFAULT_WIDTH),
        acceptance_length=min(1 + accepted / steps, length + 1) if steps else None,
    )


def _decode_steps(decoded: int, accepted: int, drafted_steps: int) -> int:
    """vLLM counts only the steps that had a draft, and `ngram` often has none."""
    return max(drafted_steps, decoded - accepted)


def _total(page: bytes, name: bytes) -> int:
    """A counter's sum over the data-parallel engines."""
    number = rb"\d{1,18}(?:\.\d{1,18})?(?:e\+\d\d?)?"
    values = re.findall(rb"\nvllm:%b\{.*\} (%b)" % (name, number), page)
    return round(sum(map(float, values)))
