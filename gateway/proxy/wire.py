"""Finds where an engine's HTTP/1.1 answer ends, so that its bytes can be passed on as they are.

aiohttp's client would rebuild each event and wake a task for it. httptools would do, but installing
it into an engine's image changes the parser that uvicorn picks there.
"""

import re

import msgspec

from spectre.gateway.proxy.access import Headers
from spectre.gateway.proxy.headers import connection_options

MAX_HEAD = 256 << 10
_MAX_LINE = 8 << 10
_STATUS = re.compile(rb"HTTP/1\.([01]) ([1-5][0-9][0-9])( [^\r\n]*)?\r\n")
_HEADER = re.compile(rb"^([!#$%&'*+.^_`|~0-9A-Za-z-]+):[ \t]*([^\r\n\0]*)\r$", re.MULTILINE)
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})(?:[ \t]*;[^\r\n]*)?\r\n")


class WireError(Exception):
    """The engine's answer is not HTTP."""


class Head(msgspec.Struct, frozen=True, gc=False):
    status: int
    reason: bytes  # with the space before it
    headers: Headers
    options: set[bytes]  # of Connection
    length: int | None
    chunked: bool
    keep_alive: bool
    content_type: bytes


def split_head(data: bytes) -> tuple[Head, bytes] | None:
    """The head at the start of `data` and what follows it; None while it is incomplete."""
    end = data.find(b"\r\n\r\n")
    if end < 0 and len(data) <= MAX_HEAD and b"HTTP/1.".startswith(data[:7]):
        return None
    if not 0 <= end <= MAX_HEAD or not (status := _STATUS.match(data)):
        raise WireError("it has no valid status line, or its headers are too large")
    headers: Headers = _HEADER.findall(data, status.end(), end + 2)
    if len(headers) != data.count(b"\n", status.end(), end + 2):
        raise WireError("it has a malformed header")
    options: set[bytes] = set()
    length, chunked, content_type = None, False, b""
    for name, value in headers:
        name = name.lower()
        if name == b"content-length":
            if length is not None or not value.rstrip().isdigit() or len(value) > 18:
                raise WireError("its Content-Length is not one number")
            length = int(value)
        elif name == b"content-type":
            content_type = value
        elif name == b"transfer-encoding":
            if chunked or value.rstrip().lower() != b"chunked":
                raise WireError("its Transfer-Encoding is not `chunked`")
            chunked = True
        elif name == b"connection":
            options |= connection_options(value)
    if chunked and length is not None:  # RFC 9112, 6.3: the chunks win and the length is removed
        headers, length = [h for h in headers if h[0].lower() != b"content-length"], None
    keep_alive = status[1] == b"1" and b"close" not in options
    reason = status[3] or b" "
    head = Head(int(status[2]), reason, headers, options, length, chunked, keep_alive, content_type)
    return head, data[end + 4 :]


class Body:
    """A body that ends with its connection. The two subclasses know their own end."""

    __slots__ = ("done", "excess")

    def __init__(self) -> None:
        self.done = False
        self.excess = 0  # bytes that followed the end

    def feed(self, data: bytes) -> bytes:
        """Returns the content in `data`, without framing."""
        return data


class SizedBody(Body):
    __slots__ = ("_left",)

    def __init__(self, length: int) -> None:
        self.done, self.excess, self._left = False, 0, length

    def feed(self, data: bytes) -> bytes:
        self._left -= len(data)
        if self._left > 0:
            return data
        self.done, self.excess = True, -self._left
        return data[: len(data) - self.excess]


class ChunkedBody(Body):
    __slots__ = ("_left", "_line", "_trailers")

    def __init__(self) -> None:
        super().__init__()
        self._left = 0  # of the current chunk, with its CRLF
        self._line = b""  # the start of a size or trailer line
        self._trailers = False

    def feed(self, data: bytes) -> bytes:
        if self._line:
            data, self._line = self._line + data, b""
        elif not (self._left or self._trailers):
            # Nearly every read of a stream is one whole chunk.
            line, _, rest = data.partition(b"\r\n")
            if line == b"%x" % (len(rest) - 2) and len(rest) > 2 and rest[-1] == 10:
                return rest[:-2]
        pieces = []
        at, end, left = 0, len(data), self._left
        while at < end:
            if left:
                pieces.append(data[at : at + left - 2] if left > 2 else b"")
                at += left
                left = at - end if at > end else 0
                if not left and data[at - 1] != 10:
                    raise WireError("a chunk is longer than its size says")
            elif not self._trailers and (size := _CHUNK_SIZE.match(data, at)):
                at = size.end()
                stop = at + int(size[1], 16)
                if stop == at:
                    self._trailers = True
                elif stop + 1 < end and data[stop + 1] == 10:  # a whole chunk
                    pieces.append(data[at:stop])
                    at = stop + 2
                else:
                    left = stop + 2 - at
            elif (stop := data.find(b"\r\n", at)) < 0 and end - at <= _MAX_LINE:
                self._line = data[at:]
                break
            elif stop < 0 or not self._trailers:
                raise WireError("a chunk has no valid size")
            elif stop > at:
                at = stop + 2
            else:
                self.done, self.excess = True, end - stop - 2
                break
        self._left = left
        return b"".join(pieces)
