"""/verify_tokens on the engine's own port, as the outermost layer of its ASGI application.

Raw ASGI, because Starlette's streaming response reads the request body for itself, and outermost,
because the engine's key check knows nothing of SPECTRE_LINK_KEY.
"""

import hmac
import os
import signal
from typing import Any

from .. import protocol
from ..asgi import App, Receive, Refused, Scope, Send, reply
from . import one_shot
from .links import Links
from .tagging import current_tag


class Endpoint:
    def __init__(self, engine: App, links: Links, manager: Any, key: str | None) -> None:
        self._engine, self._links, self._manager, self._key = engine, links, manager, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: dict[bytes, bytes] = dict(scope.get("headers", ()))
        current_tag.set(headers.get(protocol.TAG_HEADER.encode(), b"").decode("latin-1"))
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or path != protocol.PATH:
            return await self._engine(scope, receive, send)
        try:
            self._authorize(headers.get(b"authorization", b""))
            if scope["method"] != "POST":
                raise Refused(405, "method_not_allowed", f"{protocol.PATH} takes POST")
            self._manager.auto_create_handle_loop()
            if headers.get(b"content-type") == protocol.LINK_CONTENT_TYPE.encode():
                await self._links.serve(receive, send)
            else:
                await one_shot.serve(self._manager, receive, send)
        except Refused as refusal:
            error = {"message": str(refusal), "type": "spectre_error", "code": refusal.code}
            await reply(send, refusal.status, {"error": error}, close=True)

    def _authorize(self, header: bytes) -> None:
        scheme, _, given = header.partition(b" ")
        if self._key and not (
            scheme.lower() == b"bearer" and hmac.compare_digest(given, self._key.encode())
        ):
            raise Refused(
                401,
                "unauthorized",
                f"wrong or missing key: {protocol.PATH} takes the engine's API key or, where"
                f" {protocol.LINK_KEY_VARIABLE} is set on the engine, only that one",
            )


def mount(manager: Any) -> None:
    from sglang.srt.entrypoints.http_server import app
    from sglang.srt.runtime_context import get_serving
    from sglang.utils import TypeBasedDispatcher

    from . import ipc
    from .widths import verify_widths

    ids = manager.tokenizer.encode(protocol.FINGERPRINT_TEXT, add_special_tokens=False)
    hello = protocol.EngineHello(
        versions=protocol.VERSIONS,
        fingerprint=protocol.fingerprint(ids),
        vocab_size=manager.model_config.vocab_size,
        widths=verify_widths(manager.model_config),
    )

    def stopping() -> bool:
        # An open link would hold up uvicorn's shutdown. Its SIGINT handler is a method of the
        # server, which nothing else gives access to.
        server = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
        drained = manager.gracefully_exit and not manager.rid_to_state
        return bool(drained or getattr(server, "should_exit", False))

    links = Links(hello, manager._dispatch_to_scheduler, stopping)
    manager._result_dispatcher += TypeBasedDispatcher(
        [(ipc.LinkOutput, links.deliver), (ipc.Fault, lambda fault: links.fail(fault.cause))]
    )
    key = os.environ.get(protocol.LINK_KEY_VARIABLE) or get_serving().api_key
    build = app.build_middleware_stack
    app.build_middleware_stack = lambda: Endpoint(build(), links, manager, key)
