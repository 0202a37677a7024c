"""One answer on its way from an engine to a client.

Bytes go from socket to socket inside the engine connection's callback, with no task woken and no
queue between. When the client falls behind, the engine's socket is no longer read.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from aiohttp import HttpVersion11

from spectre.gateway.proxy import headers
from spectre.gateway.proxy.replica import Replica
from spectre.gateway.proxy.request import Outcome, ProxiedRequest
from spectre.gateway.proxy.upstream import Upstream
from spectre.gateway.proxy.wire import Body, ChunkedBody, Head, SizedBody, WireError, split_head

_ONE_WRITE = 64 << 10  # up to here, joining head and body is cheaper than a second buffer
_LARGE_READ = 128 << 10  # after one, the loop would read on for megabytes before it turns


def _chunk(content: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(content), content) if content else b""


class Relay:
    def __init__(self, proxied: ProxiedRequest, replica: Replica, upstream: Upstream) -> None:
        self._proxied = proxied
        self._client = proxied.client
        self._replica = replica
        self._upstream = upstream
        self._done: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._pending = b""
        self._received_any = False
        self._body: Body | None = None
        self._reframe: Callable[[bytes], bytes] | None = None  # None: as the engine framed it
        self._reusable = False
        self._delimited = True  # whether the client can tell a cut from the end by the framing
        self._tunnel = False
        self._paused = False  # the engine's socket, for a slow client
        self._held = 0
        self._unsent: deque[bytes] | None = None  # of a large request
        self._sending = False  # the next piece is due in the loop's next turn
        self._engine_full = False

    async def run(self, head: bytes) -> Outcome:
        self._upstream.receiver = self._client.sender = self
        try:
            self._send(head)
            if self._client.congested:
                self.client_congested(True)
            return await self._done
        finally:
            self._finish(Outcome.ABANDONED)

    def _send(self, head: bytes) -> None:
        upload = self._proxied.upload
        if upload.size <= _ONE_WRITE:
            self._upstream.transport.write(b"".join((head, *upload.pieces)))
        else:
            self._unsent = deque((head, *upload.pieces))
            self._send_piece()

    def _send_piece(self) -> None:
        """Send one piece a turn of the loop: TLS would encrypt all that it is given at once."""
        self._sending = False
        transport = self._upstream.transport
        if self._unsent and not self._engine_full and not transport.is_closing():
            transport.write(self._unsent.popleft())
            self._send_soon()

    def _send_soon(self) -> None:
        if self._unsent and not self._sending:
            self._sending = True
            asyncio.get_running_loop().call_soon(self._send_piece)

    def engine_sent(self, data: bytes) -> None:
        head = b""
        size = len(data)
        try:
            if (body := self._body) is None:
                if (begun := self._begin(data)) is None:
                    return
                head, body, data = begun
            content = body.feed(data)
        except WireError as error:
            self._proxied.problem = f"the engine's answer is not valid HTTP: {error}"
            return self._finish(Outcome.CUT if self._body else Outcome.UNANSWERED)
        self._body = body
        if self._reframe:
            data = self._reframe(content)
        elif body.excess:
            data = data[: -body.excess]
        if not self._write(head + data):
            return
        if content and (on_content := self._proxied.on_content):
            on_content(content)
        if body.done:
            self._finish(Outcome.WHOLE)
        elif size >= _LARGE_READ:
            self._upstream.transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_on)

    def _read_on(self) -> None:
        if not self._paused and not self._upstream.transport.is_closing():
            self._upstream.transport.resume_reading()

    def _write(self, data: bytes) -> bool:
        transport = self._client.transport
        if transport is None or transport.is_closing():
            self._finish(Outcome.ABANDONED)
            return False
        transport.write(data)
        return True

    def _begin(self, data: bytes) -> tuple[bytes, Body, bytes] | None:
        self._received_any = True
        self._pending += data
        while split := split_head(self._pending):
            head, self._pending = split
            if head.status >= 200 or head.status == 101:
                data, self._pending = self._pending, b""
                return *self._answer(head), data
        return None

    def _answer(self, head: Head) -> tuple[bytes, Body]:
        """The client's head, and the reader of the body that follows."""
        proxied = self._proxied
        request = proxied.request
        kept = headers.returned(head.headers, head.options, self._replica.bases)
        self._reusable = head.keep_alive
        body: Body
        if head.status == 101:
            if not headers.wants_websocket(request):
                raise WireError("it switches protocols unasked")
            kept += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
            body = Body()
            self._tunnel = True
            proxied.keep_alive = False
            self._client.set_parser(self)  # type: ignore[arg-type]
        elif request.method == "HEAD" or head.status in (204, 304):
            body = SizedBody(0)
        elif head.length is not None:
            body = SizedBody(head.length)
        else:
            body = ChunkedBody() if head.chunked else Body()
            if request.version >= HttpVersion11:
                kept.append((b"Transfer-Encoding", b"chunked"))
                self._reframe = None if head.chunked else _chunk
            else:
                self._reframe = bytes
                self._delimited = proxied.keep_alive = False
        if head.status != 101 and headers.wants_websocket(request):
            proxied.keep_alive = False
        proxied.on_head(head)
        if not proxied.keep_alive and not self._tunnel:
            kept.append((b"Connection", b"close"))
        elif request.version < HttpVersion11:
            kept.append((b"Connection", b"keep-alive"))
        return b"HTTP/1.1 %d%b\r\n%b\r\n" % (head.status, head.reason, headers.lines(kept)), body

    def engine_closed(self, clean: bool, unread: bool) -> None:
        self._reusable = False
        if self._body is None:
            # The race with an engine that closes an idle connection as we reuse it.
            stale = self._upstream.idle_since and not self._received_any
            unread = unread or bool(self._unsent)
            harmless = unread or self._proxied.request.method in ("GET", "HEAD", "OPTIONS")
            self._finish(Outcome.UNSENT if stale and harmless else Outcome.UNANSWERED)
        elif self._tunnel or (clean and type(self._body) is Body):
            if self._reframe is not _chunk or self._write(b"0\r\n\r\n"):
                self._finish(Outcome.WHOLE)
        else:
            self._finish(Outcome.CUT)

    def client_closed(self) -> None:
        self._finish(Outcome.ABANDONED)

    def client_congested(self, congested: bool) -> None:
        client, engine = self._client.transport, self._upstream.transport
        self._paused = congested
        self._hold(client.get_write_buffer_size() if client and congested else 0)
        if not engine.is_closing():
            engine.pause_reading() if congested else engine.resume_reading()

    def engine_congested(self, congested: bool) -> None:
        self._engine_full = congested
        if not congested:
            self._send_soon()
        if self._tunnel and (client := self._client.transport) and not client.is_closing():
            client.pause_reading() if congested else client.resume_reading()

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        """After an upgrade, aiohttp hands the client's bytes to this, as to a WebSocket parser."""
        if not self._done.done() and not self._upstream.transport.is_closing():
            self._upstream.transport.write(data)
        return False, b""

    def feed_eof(self) -> None:
        pass

    def _hold(self, size: int) -> None:
        if size != self._held:
            self._proxied.budget.hold(size - self._held)
            self._held = size

    def _finish(self, outcome: Outcome) -> None:
        upstream = self._upstream
        if upstream.receiver is not self:
            return
        if self._paused:
            self.client_congested(False)
        upstream.receiver = self._client.sender = None
        self._proxied.outcome = outcome
        reusable = self._reusable and self._body is not None and not self._body.excess
        sent = not self._unsent and not upstream.transport.get_write_buffer_size()
        self._unsent = None
        if outcome is Outcome.WHOLE and reusable and sent:
            self._replica.pool.release(upstream)
        else:
            upstream.transport.abort()  # which is how the engine learns of a disconnect
        if outcome is Outcome.CUT and not self._delimited:
            self._client.reset()
        if not self._done.done():
            self._done.set_result(outcome)
