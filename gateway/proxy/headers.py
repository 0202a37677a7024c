"""Headers as RFC 9110 has an intermediary pass them: in order, as spelt, repeats kept apart."""

from collections.abc import Sequence

from aiohttp import web

from spectre.engine_patches.protocol import TAG_HEADERS
from spectre.gateway.proxy.access import KEY_HEADERS, Headers
from spectre.gateway.proxy.errors import GatewayError, headers_too_large

_HOP_BY_HOP = frozenset(
    (
        *(b"connection", b"keep-alive", b"proxy-connection", b"proxy-authenticate"),
        *(b"proxy-authorization", b"te", b"transfer-encoding", b"upgrade"),
    )
)
_REWRITTEN = (b"host", b"content-length", b"expect", b"trailer", b"x-forwarded-for")
_NOT_FORWARDED = _HOP_BY_HOP.union(_REWRITTEN, KEY_HEADERS, map(str.encode, TAG_HEADERS))
_MAX_GATEWAYS = 4  # in a row; more is a loop


def connection_options(value: bytes) -> set[bytes]:
    return {option.strip() for option in value.lower().split(b",")}


def lines(headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join(map(b": ".join, headers)) + b"\r\n" if headers else b""


def tag_lines(tag: str) -> bytes:
    """Under each name, since a replica may be an engine or a router."""
    return "".join([f"{name}: {tag}\r\n" for name in TAG_HEADERS]).encode()


def wants_websocket(request: web.BaseRequest) -> bool:
    """No other upgrade is passed on: after one to h2c, a client could name any path."""
    return (
        request.method == "GET"
        and request.headers.get("Upgrade", "").lower() == "websocket"
        and "upgrade" in request.headers.get("Connection", "").lower()
        and not request.body_exists
    )


def forwarded(request: web.BaseRequest, limit: int) -> bytes:
    """The header lines that are the same for every replica: all but host, length, key and tag."""
    kept: Headers = []
    chain: list[bytes] = []
    options: set[bytes] = set()
    if len(request.raw_path) + len(lines(request.raw_headers)) > limit:
        raise headers_too_large(limit)
    for header in request.raw_headers:
        if (name := header[0].lower()) not in _NOT_FORWARDED:
            kept.append(header)
        elif name == b"connection":
            options |= connection_options(header[1])
        elif name == b"x-forwarded-for":
            chain.append(header[1])
    if request.method in ("OPTIONS", "TRACE"):
        kept = [(n, _one_hop_less(v) if n.lower() == b"max-forwards" else v) for n, v in kept]
    if options and not options <= _HOP_BY_HOP:
        kept = [header for header in kept if header[0].lower() not in options]

    headers = request.headers
    if "Via" in headers and ",".join(headers.getall("Via")).count(" spectre") >= _MAX_GATEWAYS:
        raise GatewayError(508, "loop", "a model's URL leads back to this gateway")
    kept.append((b"Via", b"%d.%d spectre" % request.version))
    kept.append((b"X-Forwarded-For", b", ".join([*chain, (request.remote or "unknown").encode()])))
    if "X-Forwarded-Proto" not in headers:
        kept.append((b"X-Forwarded-Proto", request.scheme.encode()))
    if "X-Forwarded-Host" not in headers and (host := headers.get("Host")):
        kept.append((b"X-Forwarded-Host", host.encode(errors="surrogateescape")))
    if options and wants_websocket(request):
        kept += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    return lines(kept)


def _one_hop_less(value: bytes) -> bytes:
    if not value.isdigit() or len(value) > 9:
        return value
    if int(value) == 0:
        raise web.HTTPNoContent  # we are the final recipient
    return b"%d" % (int(value) - 1)


def returned(headers: Headers, options: set[bytes], bases: tuple[bytes, ...]) -> Headers:
    """An answer's end-to-end headers. A redirect to the engine becomes one to the gateway."""
    kept: Headers = []
    for header in headers:
        name = header[0].lower()
        if name in _HOP_BY_HOP or (name in options and name != b"content-length"):
            continue
        if name == b"location":
            for base in bases:
                if header[1].startswith(base + b"/"):
                    header = (header[0], b"/" + header[1][len(base) :].lstrip(b"/\\"))
                    break
        kept.append(header)
    return kept
