"""Everything that crosses a tail's draft route. docs/protocol.md is the prose version.

One JSON POST is one call. Unknown fields are ignored, so a release may add fields that have
defaults. A position counts all of a stream's context: its first token is at position 0.
"""

import zlib
from array import array
from typing import Annotated

from msgspec import Meta, Struct

from . import protocol

VERSION = 1
PATH = f"{protocol.PATH}/draft"  # below the target's route, which gateways close to clients
VARIABLE = "SPECTRE_DRAFTER"

MAX_BODY = 16 << 20
MAX_STREAMS = 1024  # in one call
MAX_STEPS = 1000

StreamId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{16,64}\Z")]
# The context without so many last tokens, then this token. With None, the tail's second choice for
# its first token follows the whole context.
Fork = tuple[protocol.Count, protocol.Count | None]


class Update(Struct, frozen=True, omit_defaults=True, gc=False):
    """The stream's context becomes its first `keep` tokens, then `tokens`."""

    stream: StreamId
    count: Annotated[int, Meta(ge=1, le=protocol.MAX_DRAFT_TOKENS)]
    tokens: list[int] = []
    keep: protocol.Count = 0  # 0 also opens a stream
    checksum: protocol.Count = 0  # of the kept tokens, since a cancelled call may or may not count
    cache_salt: Annotated[str, Meta(max_length=256)] = ""  # read where `keep` is 0
    sampling: protocol.Sampling | None = None  # the target's; unless it shares noise, greedy
    answer_length: protocol.Count = 0  # the target's position of the first token wanted
    # Each gets `count` - 1 tokens, in the same passes. Those listed first get the room first.
    forks: Annotated[tuple[Fork, ...], Meta(max_length=protocol.MAX_BRANCHES)] = ()


class Call(Struct, frozen=True, omit_defaults=True):
    version: int
    updates: Annotated[list[Update], Meta(max_length=MAX_STREAMS)] = []
    close: Annotated[list[StreamId], Meta(max_length=MAX_STREAMS)] = []
    steps: Annotated[int, Meta(ge=1, le=MAX_STEPS)] = 10  # in a row, before native requests' turn
    brief: bool = False  # the reply may leave out probabilities and second choices
    rank: protocol.Count = 0  # the data-parallel rank that holds these streams


class Tokens(Struct, omit_defaults=True, gc=False):
    """Fewer tokens than were asked for, or none, where native requests needed the room."""

    tokens: tuple[protocol.Count, ...] = ()
    probabilities: tuple[float, ...] = ()
    runners_up: tuple[tuple[protocol.Count, float], ...] = ()  # the second choices, with theirs


class Drafted(Tokens):
    cached: protocol.Count = 0  # tokens of the context that did not have to be read
    lost: bool = False  # it does not hold the tokens to keep: send the whole context
    branches: tuple[Tokens, ...] = ()  # after each of the first forks


class Reply(Struct, frozen=True, omit_defaults=True):
    version: int
    drafts: list[Drafted]  # one for each update
    max_rows: protocol.Count = 0  # streams and forks in one pass; 0: it makes no forks


def checksum(tokens: "array[int]", length: int) -> int:
    """CRC-32 of the first tokens, as 64-bit integers."""
    with memoryview(tokens) as view:
        return zlib.crc32(view[:length])


def common_length(one: "array[int]", other: "array[int]") -> int:
    """By halving, which leaves the comparing to C."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low
