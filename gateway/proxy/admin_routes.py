"""The engines' admin routes, and which of them act on a whole pool.

The patterns take a path in lower case, with single slashes and none at its end. They match under
any prefix, since an engine may be started with one.
"""

import re


def _anywhere(*patterns: str) -> re.Pattern[str]:
    return re.compile(f"/(?:{'|'.join(patterns)})(?:/|$)")


def _at_end(*patterns: str) -> re.Pattern[str]:
    return re.compile(f"/(?:{'|'.join(patterns)})$")


# Whole families, so that an engine's next route for weights or profiling is closed from the start.
_FAMILIES = re.compile(
    "weight|profil|cache|lora|corpus|corpora|expert_distribution|remote_instance|elastic"
    "|_memory_occupation"
)
_ALWAYS = _anywhere(
    # SGLang and vLLM
    "(?:set|configure|update|reset|abort|freeze|load|unload)(?:_[^/]*)?",
    "(?:pause|continue|resume)(?:_generation)?",
    "slow_down|pd_role_switch|dumper|sleep|wake_up|collective_rpc|shutdown",
    # llama.cpp
    "slots|tools|cors-proxy",
    # Ollama
    "api/(?:pull|push|create|copy|delete|blobs|me|signout|user|experimental/web_[^/]*)",
    "debug/pprof",
)
_ROUTER = re.compile("/(?:workers|wasm|ha)(?:/|$)")  # sglang-router's, which takes no prefix
_ON_WRITES = _anywhere("props|adapters|fault_tolerance|tokenizers")
_MODELS = _at_end("models")
_DISPATCHER = "/predict"  # llama.cpp's, for Vertex AI: its body can name any other route

# These take GET too, on SGLang.
_POOL = _at_end(
    "abort_requests?|(?:flush|reset|release|set|configure|freeze)_[^/]*|slow_down",
    "(?:pause|continue|resume)(?:_[^/]*)?|sleep|wake_up",
    "(?:start|stop|dump)_(?:profile|expert_distribution_record)",
)
_POOL_ON_WRITES = _at_end(
    "update_weight[^/]*|[^/]*_weight_update|collective_rpc|dumper/[^/]*",
    "(?:un)?load_lora_adapter[^/]*|lora-adapters|adapters(?:/[^/]*)?",
    "(?:add|remove)_external_corpus|hicache/storage-backend(?:/clear)?",
    "props|models(?:/load|/unload)?|api/(?:pull|create|copy|delete|blobs/[^/]*)",
)


def is_admin(path: str, writes: bool, query: str) -> bool:
    if path == "/load":
        return writes  # vLLM's count of open requests
    if _FAMILIES.search(path) or _ALWAYS.search(path) or _ROUTER.match(path):
        return True
    if _MODELS.search(path):
        return writes or "reload=" in query  # with which llama.cpp unloads models, on a GET
    return writes and (path == _DISPATCHER or bool(_ON_WRITES.search(path)))


def acts_on_pool(path: str, writes: bool) -> bool:
    """Whether the replicas would differ afterwards, or the call miss, if only one received it."""
    return bool(_POOL.search(path) or (writes and _POOL_ON_WRITES.search(path)))
