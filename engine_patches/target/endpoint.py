"""/verify_tokens on the engine's own port, as the outermost layer of its ASGI application.

Raw ASGI, because Starlette's streaming response reads the request body for itself, and outermost,
because the engine's key check knows nothing of SPECTRE_LINK_KEY.
"""

import hmac
from collections.abc import Sequence
from contextvars import ContextVar

from .. import protocol
from ..asgi import App, Receive, Refused, Scope, Send, reply
from . import one_shot
from .engine import Engine
from .links import Links

MAX_TAG_LENGTH = 200
_TAG, _ROUTED_TAG = protocol.TAG_HEADER.encode(), protocol.ROUTED_TAG_HEADER.encode()

# Set for each HTTP request, so every route is covered, and no log of requests shows the tag.
current_tag: ContextVar[str] = ContextVar("spectre_tag", default="")


def accepted_keys(*api_keys: str | None) -> list[bytes]:
    """SPECTRE_LINK_KEY where it is set, or else the engine's own keys. Empty: it needs none."""
    link_key = protocol.link_key()
    return [key.encode() for key in ([link_key] if link_key else api_keys) if key]


class Endpoint:
    def __init__(self, app: App, engine: Engine, links: Links, keys: Sequence[bytes]) -> None:
        self._app, self._engine, self._links, self._keys = app, engine, links, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: dict[bytes, bytes] = dict(scope.get("headers", ()))
        tag = headers.get(_TAG) or headers.get(_ROUTED_TAG, b"")
        current_tag.set(tag[:MAX_TAG_LENGTH].decode("latin-1"))
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or path != protocol.PATH:
            return await self._app(scope, receive, send)
        try:
            self._authorize(headers.get(b"authorization", b""))
            if scope["method"] != "POST":
                raise Refused(405, "method_not_allowed", f"{protocol.PATH} takes POST")
            if headers.get(b"content-type") == protocol.LINK_CONTENT_TYPE.encode():
                await self._links.serve(receive, send)
            else:
                await one_shot.serve(self._engine, self._links.hello.vocab_size, receive, send)
        except Refused as refusal:
            error = {"message": str(refusal), "type": "spectre_error", "code": refusal.code}
            await reply(send, refusal.status, {"error": error}, close=True)

    def _authorize(self, header: bytes) -> None:
        scheme, _, given = header.partition(b" ")
        known = [hmac.compare_digest(given, key) for key in self._keys]
        if known and not (scheme.lower() == b"bearer" and any(known)):
            raise Refused(
                401,
                "unauthorized",
                f"wrong or missing key: {protocol.PATH} takes the engine's API key or, where"
                f" {protocol.LINK_KEY_VARIABLE} is set on the engine, only that one",
            )
