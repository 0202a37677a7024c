"""What a path means, however it is spelt."""

import re
from enum import Enum, auto
from typing import NamedTuple
from urllib.parse import unquote

from spectre.engine_patches.protocol import PATH
from spectre.gateway.proxy.errors import GatewayError


class Kind(Enum):
    PLAIN = auto()
    GENERATION = auto()  # gets drafts
    CATALOG = auto()  # /v1/models, which the gateway assembles
    FOLLOW_UP = auto()  # belongs to the replica that stores the response
    SETTINGS = auto()  # shows the engine's keys, so it takes the client's own credentials
    ADMIN = auto()  # closed unless the config opens it


class Route(NamedTuple):
    label: str  # for metrics: one of a fixed set
    kind: Kind = Kind.PLAIN
    subject: str = ""  # the model or response that the path names


GENERATION = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/generate", "/api/chat", "/api/generate", "/invocations", "/vertex_generate"),
    "/v1/audio/transcriptions",
)
_PLAIN = (
    *("/v1/embeddings", "/v1/rerank", "/v1/score", "/v1/classify", "/v1/realtime"),
    *("/v1/tokenize", "/v1/detokenize", "/v1/messages/count_tokens"),
    *("/health", "/ready", "/metrics"),
)
_KNOWN = {
    **{path: Route(path, Kind.GENERATION) for path in GENERATION},
    **{path: Route(path) for path in _PLAIN},
    "/v1/models": Route("/v1/models", Kind.CATALOG),
}

# One segment of an admin route of SGLang, vLLM or llama.cpp. Whole families are matched, so that
# an engine's next route for weights or profiling is closed before we hear of it.
_ADMIN = re.compile(
    r".*(weight|profil|cache|lora|corpus|corpora|expert_distribution|remote_instance|elastic).*"
    r"|.*_memory_occupation|(set|configure|update|reset|abort|freeze|load|unload)(_.*)?"
    r"|(pause|continue|resume)(_generation)?|slow_down|pd_role_switch|dumper"
    r"|sleep|wake_up|collective_rpc|shutdown|slots"
)
_SETTINGS = {"server_info", "get_server_info"}
_MAX_ESCAPES = 4


def _segments(path: str) -> list[str]:
    """Every reading that a server, or a proxy before it, might give the path."""
    for _ in range(_MAX_ESCAPES):
        if (decoded := unquote(path)) == path:
            return re.split(r"[/\\;?#\x00-\x20]+", path.lower())
        path = decoded
    raise GatewayError(400, "invalid_path", "the path is percent-encoded too many times")


def classify(path: str) -> Route:
    if route := _KNOWN.get(path):
        return route
    segments = _segments(path)
    if PATH[1:] in segments:
        raise GatewayError(403, "route_closed", f"{PATH} is not open to clients")
    if ".." in segments:
        raise GatewayError(400, "invalid_path", "the path may not hold a `..` segment")
    plain = unquote(path)
    if route := _KNOWN.get(plain):
        return route
    if found := re.fullmatch(r"/v1/models/(.+)", plain):
        return Route("/v1/models", Kind.CATALOG, found[1])
    if found := re.fullmatch(r"/v1/responses/([\w-]{1,200})(/cancel|/input_items)?", plain, re.A):
        return Route("/v1/responses/{id}", Kind.FOLLOW_UP, found[1])
    if any(map(_ADMIN.fullmatch, segments)):
        return Route("admin", Kind.ADMIN)
    return Route("other", Kind.SETTINGS if _SETTINGS.intersection(segments) else Kind.PLAIN)
