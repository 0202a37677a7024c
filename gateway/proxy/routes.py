"""What a request's method and path mean, however the path is spelt."""

import re
from enum import Enum, auto
from typing import NamedTuple
from urllib.parse import unquote

from spectre.engine_patches.protocol import PATH
from spectre.gateway.proxy.admin_routes import acts_on_pool, is_admin
from spectre.gateway.proxy.errors import GatewayError


class Kind(Enum):
    PLAIN = auto()  # inference without drafts, or a harmless read
    GENERATION = auto()  # gets drafts
    CATALOG = auto()  # a list of models, which the gateway assembles
    FOLLOW_UP = auto()  # belongs to the replica that stores the response
    UNKNOWN = auto()  # is lent the engine's key only if the config opens it
    SETTINGS = auto()  # shows the engine's keys, so it takes the client's own credentials
    ADMIN = auto()  # closed unless the config opens it


class Route(NamedTuple):
    label: str  # for metrics: one of a fixed set
    kind: Kind = Kind.UNKNOWN
    subject: str = ""  # the model or response that the path names, or the path for `open_routes`
    every_replica: bool = False


GENERATION = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/generate", "/api/chat", "/api/generate", "/invocations", "/vertex_generate"),
    *("/v1/chat/completions/batch", "/inference/v1/generate", "/cohere/v2/chat"),
    *("/v1/audio/transcriptions", "/v1/audio/translations"),
)
_LABELLED = (
    *("/v1/embeddings", "/v1/rerank", "/v1/score", "/v1/classify", "/v1/realtime"),
    *("/v1/tokenize", "/v1/detokenize", "/v1/messages/count_tokens"),
    *("/v1/responses/input_tokens", "/v1/responses/compact", "/v1/responses/render"),
    *("/health", "/ready", "/metrics"),
)
_OTHER_INFERENCE = (
    # several engines
    *("/tokenize", "/detokenize", "/classify", "/rerank", "/v1/decisions", "/v1/systemone"),
    *("/v1/audio/speech", "/v1/images/generations", "/v1/images/edits"),
    *("/v1/moderations", "/ping"),
    # SGLang and its router
    *("/encode", "/open_session", "/close_session", "/parse_function_call", "/separate_reasoning"),
    *("/parse/function_call", "/parse/reasoning"),
    # vLLM
    *("/pooling", "/score", "/generative_scoring", "/v2/embed", "/v2/rerank"),
    *("/v1/chat/completions/render", "/v1/chat/completions/derender"),
    *("/v1/completions/render", "/v1/completions/derender"),
    *("/v1/messages/render", "/cohere/v2/chat/render"),
    # llama.cpp
    *("/completion", "/completions", "/chat/completions", "/responses", "/infill"),
    *("/embedding", "/embeddings", "/reranking", "/v1/reranking", "/apply-template"),
    *("/tts", "/audio/speech", "/audio/transcriptions", "/responses/input_tokens"),
    *("/chat/completions/input_tokens", "/v1/chat/completions/input_tokens"),
    *("/v1/chat/completions/control", "/v1/stream", "/v1/streams/lookup"),
    # Ollama
    *("/api/embed", "/api/embeddings", "/api/show"),
)
_CATALOGS = ("/v1/models", "/api/tags")
_HARMLESS_READS = (
    *("/", "/docs", "/docs/oauth2-redirect", "/redoc", "/openapi.json"),
    # SGLang and its router
    *("/health_generate", "/model_info", "/get_model_info", "/v1/loads", "/get_load"),
    *("/liveness", "/readiness", "/engine_metrics"),
    # vLLM
    *("/load", "/version", "/tokenizer_info", "/kv_event_sources", "/get_world_size"),
    *("/is_paused", "/is_sleeping", "/fault_tolerance/status", "/readyz"),
    # llama.cpp
    *("/v1/health", "/props", "/models", "/models/sse"),
    # Ollama
    *("/api/version", "/api/ps", "/api/status"),
)

_OTHER = Route("other", Kind.PLAIN)
_INFERENCE = {
    **{path: Route(path, Kind.GENERATION) for path in GENERATION},
    **{path: Route(path, Kind.PLAIN) for path in _LABELLED},
    **dict.fromkeys(_OTHER_INFERENCE, _OTHER),
}
_READS = ("GET", "HEAD", "OPTIONS")
_MODEL = re.compile(r"/v1/models/(.+)")
_RESPONSE = re.compile(r"/v1/responses/([\w-]{1,200})(/cancel|/input_items)?", re.ASCII)
_CONVERSATION = re.compile(r"/v1/conversations(/[\w-]+(/items(/[\w-]+)?)?)?", re.ASCII)
# An admin route that ends in an id is opened by the path before it.
_ENDS_IN_ID = re.compile(r"(/api/blobs|/adapters|/workers)/[\w.:-]+", re.ASCII)
_SETTINGS = {"server_info", "get_server_info"}

_MAX_PATH = 4096  # bounds the time that one path's forms take on the event loop
_MAX_ESCAPES = 4
_WIDE_ESCAPE = re.compile(r"%u00(?=[0-7][0-9a-f])", re.IGNORECASE)  # llama.cpp reads %u0074 as t
_DELIMITER = r"[;?#\x00-\x20]"


def classify(path: str, method: str = "GET", query: str = "") -> Route:
    if route := _INFERENCE.get(path):
        return route
    forms = _normal_forms(path)
    segments = {segment for form in forms for segment in form.split("/")}
    if PATH[1:] in segments:
        raise GatewayError(403, "route_closed", f"{PATH} is not open to clients")
    if ".." in segments:
        raise GatewayError(400, "invalid_path", "the path may not hold a `..` segment")
    plain = unquote(path)
    writes = method not in _READS
    if route := _INFERENCE.get(plain) or _with_subject(plain, method):
        return route
    query = _decoded(query) if "models" in segments else ""
    if any(is_admin(form, writes, query) for form in forms):
        parent = _ENDS_IN_ID.fullmatch(path)
        on_pool = method not in ("OPTIONS", "TRACE") and acts_on_pool(forms[0], writes)
        return Route("admin", Kind.ADMIN, parent[1] if parent else path, on_pool)
    if _SETTINGS.intersection(segments):
        return Route("other", Kind.SETTINGS)
    return _OTHER if _is_harmless(plain, writes) else Route("other", Kind.UNKNOWN, path)


def _with_subject(path: str, method: str) -> Route | None:
    """Routes about models and responses, whose names may hold any word of an admin route."""
    if method in ("GET", "HEAD"):
        if path in _CATALOGS:
            return Route(path, Kind.CATALOG)
        if found := _MODEL.fullmatch(path):
            return Route("/v1/models", Kind.CATALOG, found[1])
    # Nothing is posted to a bare id, so that is a fixed subroute which is new to us.
    if (found := _RESPONSE.fullmatch(path)) and (found[2] or method != "POST"):
        return Route("/v1/responses/{id}", Kind.FOLLOW_UP, found[1])
    return None


def _is_harmless(path: str, writes: bool) -> bool:
    bare = path.removesuffix("/") or "/"  # engines check the key before they redirect to this
    if bare in _INFERENCE or _CONVERSATION.fullmatch(bare):
        return True
    return not writes and (bare in _HARMLESS_READS or bare in _CATALOGS)


def _normal_forms(path: str) -> list[str]:
    """Every form that a server, or a proxy before it, might normalize the path to."""
    path = _decoded(path).lower().replace("\\", "/")
    cuts = dict.fromkeys(
        (
            re.sub(f"{_DELIMITER}+", "/", path),
            re.sub(f"{_DELIMITER}[^/]*", "", path),  # as parameters of a segment
            re.split(_DELIMITER, path, maxsplit=1)[0],  # as the path's end
        )
    )
    return [re.sub(r"/+(?:\./+)*", "/", each + "/").removesuffix("/") for each in cuts]


def _decoded(text: str) -> str:
    if len(text) > _MAX_PATH:
        raise GatewayError(400, "invalid_path", f"the path is over {_MAX_PATH} characters long")
    for _ in range(_MAX_ESCAPES):
        if (decoded := unquote(_WIDE_ESCAPE.sub("%", text))) == text:
            return text
        text = decoded
    raise GatewayError(400, "invalid_path", "the path is percent-encoded too many times")
