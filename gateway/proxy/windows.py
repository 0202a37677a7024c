"""A body as its engine would read it: inflated, in windows that each take a bounded time."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import zstandard

from spectre.gateway.proxy.errors import GatewayError

WINDOW = 16 << 10
_MAX_ZSTD_WINDOW = 8 << 20  # RFC 9659
_ZSTD_INPUT = 64  # bytes for each call, whose output has no other bound: these make 2 MB at most


def unreadable(cause: str) -> GatewayError:
    return GatewayError(400, "unreadable_body", f"the gateway cannot read the body: {cause}")


def windows(pieces: Iterable[bytes], encodings: Sequence[str], limit: int) -> Iterator[bytes]:
    """All but the last are full or empty. An empty one stands for work that has filled none."""
    size, pending = 0, b""
    for piece in _inflated(pieces, encodings):
        size += len(piece)
        if size > limit:
            message = f"the request's body inflates to over the gateway's limit of {limit} bytes"
            raise GatewayError(413, "body_too_large", message)
        pending += piece
        full = len(pending) - len(pending) % WINDOW
        for start in range(0, full, WINDOW):
            yield pending[start : start + WINDOW]
        pending = pending[full:]
        yield b""
    yield pending


def _inflated(pieces: Iterable[bytes], encodings: Sequence[str]) -> Iterator[bytes]:
    names = [name.strip().lower() for header in encodings for name in header.split(",")]
    try:
        match [name for name in names if name not in ("", "identity")]:
            case []:
                yield from pieces
            case ["gzip" | "x-gzip" | "deflate"]:
                yield from _zlib(pieces)
            case ["zstd"]:
                yield from _zstd(pieces)
            case others:
                said = ", ".join(others)[:50]
                raise unreadable(f"its encoding is {said!a}, and not one of gzip, deflate or zstd")
    except (zlib.error, zstandard.ZstdError) as error:
        raise unreadable(f"it does not inflate ({error})") from None


def _sliced(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    return (piece[at : at + size] for piece in pieces for at in range(0, len(piece), size))


def _zlib(pieces: Iterable[bytes]) -> Iterator[bytes]:
    either_header = zlib.MAX_WBITS | 32
    inflater = zlib.decompressobj(either_header)
    for data in _sliced(pieces, WINDOW):
        while data:
            if inflater.eof:  # gzip may have several members
                inflater = zlib.decompressobj(either_header)
            yield inflater.decompress(data, WINDOW)
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    if not inflater.eof:
        raise unreadable("its compressed data is cut short")


def _zstd(pieces: Iterable[bytes]) -> Iterator[bytes]:
    decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_ZSTD_WINDOW)
    inflater = decompressor.decompressobj()
    for data in _sliced(pieces, _ZSTD_INPUT):
        while data:
            if inflater.eof:  # there may be several frames
                inflater = decompressor.decompressobj()
            yield inflater.decompress(data)
            data = inflater.unused_data if inflater.eof else b""
    if not inflater.eof:
        raise unreadable("its compressed data is cut short")
