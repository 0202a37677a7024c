"""Parses large bodies in a child process. In a thread, a parser would hold the GIL throughout."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from spectre.gateway.failures.child import ChildProcess
from spectre.gateway.shadow.limits import Skip

INLINE_BYTES = 16 << 10  # of any JSON: about a millisecond
RUN_SECONDS = 60.0

T = TypeVar("T")


class ParserProcess(ChildProcess):
    def __init__(self) -> None:
        super().__init__(RUN_SECONDS)

    async def parse(self, parser: Callable[[bytes], T], body: bytes) -> T:
        """`parser` has to be picklable, and to raise only Skip."""
        if len(body) <= INLINE_BYTES:
            return parser(body)
        for _ in range(2):
            with contextlib.suppress(OSError, EOFError):
                reply = await self.run(partial(_parsed_or_skip, parser, body))
                if isinstance(reply, Skip):
                    raise reply
                return reply
        raise Skip("unreadable", "the process that parses large bodies failed")


def _parsed_or_skip(parser: Callable[[bytes], T], body: bytes) -> T | Skip:
    try:
        return parser(body)
    except Skip as skip:
        return skip
