"""The draft route on the engine's own port, outside SGLang's key check and request metrics."""

import asyncio
import hmac
import itertools
from typing import Any

import msgspec

from .. import draft_protocol as wire
from ..asgi import App, Receive, Refused, Scope, Send, check_ids, reply
from ..protocol import LINK_KEY_VARIABLE, link_key
from . import ipc

MAX_CALLS = 256
MAX_BACKLOG = 64 << 20  # bytes in all calls that have no answer yet


class _Versioned(msgspec.Struct):
    version: int


def parse(body: bytes | bytearray, vocab_size: int) -> wire.Call:
    try:
        if (version := msgspec.json.decode(body, type=_Versioned).version) != wire.VERSION:
            message = f"this tail speaks version {wire.VERSION}, not {str(version)[:20]}"
            raise Refused(400, "version", f"{message}; upgrade spectre-gateway on the older side")
        call = msgspec.json.decode(body, type=wire.Call)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refused(400, "malformed", f"not a draft call: {str(error)[:200]!a}") from None
    if len({update.stream for update in call.updates}) < len(call.updates):
        raise Refused(400, "malformed", "a call may update a stream only once")
    for update in call.updates:
        if not update.keep and not update.tokens:
            raise Refused(400, "malformed", "a stream's context needs at least one token")
        check_ids(update.tokens, vocab_size, "an update")
        for back, token in update.forks:
            if back > update.keep + len(update.tokens):
                raise Refused(400, "malformed", "a fork goes back past its context's start")
            if back and token is None:
                raise Refused(400, "malformed", "a fork that goes back needs a token")
            check_ids([token or 0], vocab_size, "a fork")
    return call


class Endpoint:
    def __init__(self, manager: Any, key: str | None) -> None:
        self._manager, self._key = manager, key
        self._waiting: dict[int, asyncio.Future[ipc.DraftAnswer]] = {}
        self._numbers, self._calls, self._backlog = itertools.count(), 0, 0
        self._ticker: asyncio.Task[None] | None = None
        self._ticks_left = 0

    def around(self, engine: App) -> App:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
            if scope["type"] != "http" or path != wire.PATH:
                return await engine(scope, receive, send)
            try:
                self._admit(scope)
                await self._serve(receive, send)
            except Refused as refusal:
                error = {"message": str(refusal), "type": "spectre_error", "code": refusal.code}
                await reply(send, refusal.status, {"error": error}, close=True)

        return app

    def deliver(self, answer: ipc.DraftAnswer) -> None:
        if (future := self._waiting.get(answer.number)) and not future.done():
            future.set_result(answer)

    def _admit(self, scope: Scope) -> None:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if self._key and not (
            scheme.lower() == b"bearer" and hmac.compare_digest(given, self._key.encode())
        ):
            raise Refused(
                401,
                "unauthorized",
                f"wrong or missing key: {wire.PATH} takes the engine's API key or, where"
                f" {LINK_KEY_VARIABLE} is set on the engine, only that one",
            )
        if scope["method"] != "POST":
            raise Refused(405, "method_not_allowed", f"{wire.PATH} takes POST")
        if self._calls >= MAX_CALLS:
            raise Refused(429, "too_many_calls", f"this tail already has {MAX_CALLS} draft calls")

    async def _serve(self, receive: Receive, send: Send) -> None:
        body, more = bytearray(), True
        self._calls += 1
        try:
            while more:
                event = await receive()
                if event["type"] != "http.request":
                    return
                body += (piece := event.get("body", b""))
                self._backlog += len(piece)
                more = event.get("more_body", False)
                if len(body) > wire.MAX_BODY:
                    raise Refused(413, "too_large", f"the body is over {wire.MAX_BODY} bytes")
                if self._backlog > MAX_BACKLOG:
                    raise Refused(
                        429, "too_many_calls", f"{MAX_BACKLOG} bytes of calls are waiting"
                    )
            call = parse(body, self._manager.model_config.vocab_size)
            if call.rank >= (ranks := self._manager.elastic_worker_count):
                raise Refused(400, "malformed", f"this tail has {ranks} data-parallel ranks")
            answer = await self._ask(call, receive)
        finally:
            self._calls -= 1
            self._backlog -= len(body)
        if answer is not None:
            if answer.refusal:
                raise Refused(*answer.refusal)
            for draft in answer.drafts if call.brief else ():
                for each in (draft, *draft.branches):
                    each.probabilities = each.runners_up = ()
            await reply(send, 200, wire.Reply(wire.VERSION, answer.drafts, answer.max_rows))

    async def _ask(self, call: wire.Call, receive: Receive) -> ipc.DraftAnswer | None:
        """None where the caller left first."""
        self._manager.auto_create_handle_loop()
        number = next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        left = asyncio.ensure_future(receive())
        try:
            self._manager._dispatch_to_scheduler(ipc.DraftCall(number=number, call=call))
            either: list[asyncio.Future[Any]] = [answer, left]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else None
        finally:
            left.cancel()
            del self._waiting[number]
            if not answer.done():
                self._manager._dispatch_to_scheduler(ipc.DraftCancel(number=number))
            if call.updates:
                self._ticks_left = ipc.IDLE_TICKS + 1
                if self._ticker is None or self._ticker.done():
                    self._ticker = asyncio.create_task(self._tick())

    async def _tick(self) -> None:
        while self._ticks_left:
            await asyncio.sleep(ipc.TICK_SECONDS)
            self._ticks_left -= 1
            self._manager._dispatch_to_scheduler(ipc.DraftTick())


def mount(manager: Any) -> None:
    from sglang.srt.entrypoints.http_server import app
    from sglang.srt.runtime_context import get_serving
    from sglang.utils import TypeBasedDispatcher

    endpoint = Endpoint(manager, link_key() or get_serving().api_key)
    manager._result_dispatcher += TypeBasedDispatcher([(ipc.DraftAnswer, endpoint.deliver)])
    build = app.build_middleware_stack
    app.build_middleware_stack = lambda: endpoint.around(build())
