"""Stacks the wrappers that one target needs around one tail's engine."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from spectre.gateway.drafters.by_text import ByText
from spectre.gateway.drafters.chunked_prefill import ChunkedPrefill, PrefillStats
from spectre.gateway.drafters.compressed import SHOWN_TOKENS, SHOWN_TOKENS_KEPT_BY_TAIL, Compressed
from spectre.gateway.drafters.compressor import Compressor
from spectre.gateway.drafters.mapped import Mapped
from spectre.gateway.drafters.prompt_budget import Throughputs
from spectre.gateway.drafters.translated import Translated
from spectre.gateway.drafters.windowed import Windowed
from spectre.gateway.engines.base import Drafter, DraftSteps, Engine
from spectre.gateway.vocabulary.base import Vocabulary

TRANSLATED_WINDOW = 0.85  # of the tail's: its tokens may be shorter than the target's

Path = Literal["ids", "mapped", "translated", "text"]  # how the target's tokens reach the tail


def build_drafter(
    engine: Engine,
    path: Path,
    target: Vocabulary | None,
    tail: Vocabulary | None,
    *,
    compressor: Compressor,
    prefill: PrefillStats,
    chunk_seconds: Callable[[], float],
    draft_steps: DraftSteps,
    throughputs: Callable[[], Throughputs],
) -> Drafter:
    """Returns a drafter in the target's ids. A request passes the wrappers from last to first."""
    facts = engine.facts
    drafter: Drafter
    if target and facts.fingerprint is None:
        drafter = ByText(engine, target, tail)
    else:
        drafter = engine.drafter(draft_steps)
        if facts.prefix_cache:  # without one, each chunk would prefill all before it again
            drafter = ChunkedPrefill(drafter, prefill, chunk_seconds)
        drafter = Windowed(drafter, facts.window)
        if target and tail and path == "translated":
            drafter = Translated(drafter, target, tail)
        elif target and tail:  # a template's few texts are not worth building a tokenizer for
            drafter = Mapped(drafter, target, replace(tail, tokenize=engine.tokenize))
    share = 1 if path in ("ids", "mapped") else TRANSLATED_WINDOW
    shown = SHOWN_TOKENS_KEPT_BY_TAIL if facts.plugin else SHOWN_TOKENS
    return Compressed(drafter, compressor, target, int(facts.window * share), throughputs, shown)
