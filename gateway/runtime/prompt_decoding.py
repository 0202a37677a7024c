"""Decodes a prompt's MessagePack array in slices, so that a long one stalls no other stream."""

import asyncio
import re

import msgspec

from spectre.engine_patches.protocol import Count, ProtocolError
from spectre.gateway.speculation.lookup import SharedTokens

SLICE = 8192  # tokens, in about 2 ms

# Integers take 1 to 9 bytes, so only a scan finds the end of a slice.
_INTEGER = rb"(?:\xcd..|\xce....|[\x00-\x7f]|[\xcc\xd0].|\xd1..|\xd2....|[\xcf\xd3].{8})"
_SLICE = re.compile(b"%b{%d}" % (_INTEGER, SLICE), re.DOTALL)
_ARRAY_16, _ARRAY_32 = 0xDC, 0xDD  # each is followed by the length
_decode = msgspec.msgpack.Decoder(list[Count]).decode


def length(data: memoryview) -> int:
    return _header(data)[0]


async def decode(data: memoryview) -> SharedTokens:
    (left, start), tokens, texts = _header(data), SharedTokens.of(()), []
    while left:
        count, end = left, len(data)
        if left > SLICE:
            await asyncio.sleep(0)
            if (found := _SLICE.match(data, start)) is None:
                raise ProtocolError("malformed frame: a prompt holds something other than ids")
            count, end = SLICE, found.end()
        header = bytes([_ARRAY_16]) + count.to_bytes(2)
        try:
            piece = SharedTokens.of(_decode(header + data[start:end]))
        except msgspec.DecodeError as error:
            raise ProtocolError(f"malformed frame: in a prompt, {error}") from None
        tokens += piece
        texts.append(piece.text)
        left, start = left - count, end
    tokens.text = "".join(texts)
    return tokens


def _header(data: memoryview) -> tuple[int, int]:
    """The array's length, and where its first element starts."""
    if data[0] >> 4 == 0x9:
        return data[0] & 0xF, 1
    if data[0] not in (_ARRAY_16, _ARRAY_32):
        raise ProtocolError("malformed frame: a prompt is no array")
    start = 3 if data[0] == _ARRAY_16 else 5
    return int.from_bytes(data[1:start]), start
