"""What would make each kind of engine a better drafter."""

from collections.abc import Iterator

from spectre.gateway.config.schema import Model
from spectre.gateway.engines.base import EngineFacts, Load


def describe_tail(facts: EngineFacts) -> str:
    match facts.kind:
        case "llama.cpp":
            return f"llama.cpp, {facts.model}, {facts.slots} slots of {facts.settings['n_ctx']}"
        case "vllm":
            return f"vLLM, {facts.model}"
        case "ollama":
            return f"Ollama, {facts.model}, by text"
    return f"{facts.model}, by text"


def advice(facts: EngineFacts, load: Load | None, model: Model) -> Iterator[str]:
    match facts.kind:
        case "sglang":
            yield from _sglang(facts)
        case "llama.cpp":
            yield from _llama_cpp(facts)
        case "vllm":
            yield from _vllm(facts)
        case "ollama":
            yield from _by_text(facts, model)
            yield "a draft loads this model, which may unload another: see that they all fit"
            yield "it has no cache salts: its own users can test guesses at a drafted prompt"
        case "openai":
            yield from _by_text(facts, model)
    if facts.recurrent:
        yield (
            f"it has recurrent state, which it caches only every {facts.cache_step} tokens, so each"
            " draft call reads up to that many again: a model with attention alone drafts for less"
        )
    if load is None:
        remedy = {"llama.cpp": ": drop --no-slots", "vllm": ": drop --disable-log-stats"}
        yield (
            "it does not report its load, so `max_slowdown` protects only the users who come"
            f" through this gateway{remedy.get(facts.kind, '')}"
        )


def _sglang(facts: EngineFacts) -> Iterator[str]:
    if not facts.settings.get("enable_priority_scheduling"):
        yield (
            "with --enable-priority-scheduling --disable-priority-preemption, drafts go ahead of"
            " its own queue"
        )
    if not facts.prefix_cache:
        yield "with --disable-radix-cache, each draft call reads its whole prompt again"


def _llama_cpp(facts: EngineFacts) -> Iterator[str]:
    if facts.slots == 1:
        yield "drafts and its own users evict each other from its one slot: give it --parallel 4"
    yield (
        "it does not show these flags, so see that it has them: --parallel N"
        " --no-cache-idle-slots --slot-prompt-similarity 0, and on a CPU --flash-attn off."
        " Without --parallel, or with --kv-unified, drafts that fill its cache fail its users"
    )
    yield "it has no cache salts: its own users can test guesses at a drafted prompt"


def _vllm(facts: EngineFacts) -> Iterator[str]:
    if facts.settings["cache"] and not facts.prefix_cache:
        yield "without --enable-prefix-caching, each draft call reads its whole prompt again"
    yield (
        "it does not show these flags, so see that it has them: --scheduling-policy priority"
        " --enable-prompt-tokens-details. Without the first, it may preempt a user for a draft;"
        " with --max-num-queued-reqs or --max-num-queued-tokens, it may refuse one"
    )


def _by_text(facts: EngineFacts, model: Model) -> Iterator[str]:
    if "stated_window" not in facts.settings:
        yield "without `engine: openai` it would draft in token ids, which is faster"
    elif not facts.settings["stated_window"] and not model.window:
        yield f"it does not state its window, so {facts.window} tokens are assumed: set `window`"
