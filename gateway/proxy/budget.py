"""What open requests may hold, and reading a body within it."""

import asyncio
import contextlib

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from spectre.gateway.config.schema import Limits
from spectre.gateway.proxy.errors import GatewayError
from spectre.gateway.proxy.metrics import Metrics

BODY_SILENCE_SECONDS = 60.0
_SMALL_PIECE = 16 << 10  # one under this grows by the next, so that a trickle makes no long list
_LARGE_PIECE = 64 << 10
_HEADROOM = 8 << 20


class Budget:
    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self.limits = limits
        self.requests = 0
        self.buffered = 0
        self._metrics = metrics
        self.turn = asyncio.Lock()  # large uploads read one at a time, between turns of the loop
        self._unprobed = 0  # bytes read since memory was last seen to be free

    def open(self) -> None:
        if self.requests >= self.limits.requests:
            message = f"the gateway is at its limit of {self.limits.requests} open requests"
            raise GatewayError(429, "too_many_requests", message)
        self.requests += 1
        self._metrics.in_flight.set(self.requests)

    def close(self) -> None:
        self.requests -= 1
        self._metrics.in_flight.set(self.requests)

    def hold(self, size: int) -> None:
        """A negative size gives bytes back."""
        self.buffered += size
        self._metrics.buffered.set(self.buffered)

    def check(self, body: int, more: int) -> None:
        if body > self.limits.body:
            message = f"the request's body is over the gateway's limit of {self.limits.body} bytes"
            raise GatewayError(413, "body_too_large", message)
        if more and self.buffered + more > self.limits.buffered:
            message = f"the gateway is at its limit of {self.limits.buffered} buffered bytes"
            raise GatewayError(429, "too_many_bytes", message)

    def probe_memory(self, read: int) -> None:
        """Raises MemoryError a little early. Later it would strike in the event loop's own read,
        which drops the connection unanswered, and maybe another client's."""
        self._unprobed += read
        if self._unprobed >= _HEADROOM // 4:
            bytes(_HEADROOM)
            self._unprobed = 0


class Upload:
    """A request's body, held until an engine has begun to answer it. It stays in the pieces that
    it came in: one copy of a large body would hold up every stream."""

    __slots__ = ("_budget", "pieces", "size")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.pieces: list[bytes] = []
        self.size = 0

    @property
    def limit(self) -> int:
        return self._budget.limits.body

    async def read(self, request: web.BaseRequest) -> None:
        if not request.body_exists:
            return
        if request.headers.get("Transfer-Encoding", "chunked").lower() != "chunked":
            raise GatewayError(501, "invalid_http", "the only Transfer-Encoding is `chunked`")
        content = request.content
        try:
            if content.is_eof():
                self._add(content.read_nowait())
                return
            # Bytes are counted as they come: a promise of 64 MB must not cost others anything.
            promised = request.content_length or 0
            self._budget.check(promised, promised)
            waits = request.headers.get("Expect", "").lower() == "100-continue"
            if waits and request.version >= HttpVersion11 and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            while not content.at_eof():
                async with asyncio.timeout(BODY_SILENCE_SECONDS):
                    piece = await content.readany()
                self._add(piece)
                self._budget.probe_memory(len(piece))
                if not content.at_eof():
                    await self._let_others_run(len(piece))
        except TimeoutError:
            message = f"no part of the body arrived for {BODY_SILENCE_SECONDS:g} seconds"
            raise GatewayError(408, "body_timeout", message) from None
        except (web.RequestPayloadError, HttpProcessingError, OSError):
            raise GatewayError(400, "invalid_http", "the body is cut short or misframed") from None

    def release(self) -> None:
        if self.size:
            self._budget.hold(-self.size)
            self.size = 0
            self.pieces = []

    def start(self, size: int) -> bytes:
        """The first `size` bytes, or all that there are."""
        taken = []
        for piece in self.pieces:
            taken.append(piece[:size])
            size -= len(taken[-1])
        return b"".join(taken)

    async def _let_others_run(self, read: int) -> None:
        """Reading does not wait while aiohttp has more to parse, as it has for tiny chunks."""
        async with self._budget.turn if read >= _LARGE_PIECE else contextlib.nullcontext():
            await asyncio.sleep(0)

    def _add(self, piece: bytes) -> None:
        size = len(piece)
        self._budget.check(self.size + size, size)
        self._budget.hold(size)
        self.size += size
        if self.pieces and len(self.pieces[-1]) < _SMALL_PIECE:
            self.pieces[-1] += piece
        else:
            self.pieces.append(piece)
