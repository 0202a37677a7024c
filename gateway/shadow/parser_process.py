"""Parses large bodies in a child process. In a thread, a parser would hold the GIL throughout."""

import asyncio
import contextlib
import os
import pickle
import sys
from collections.abc import Callable
from typing import TypeVar, cast

from spectre.gateway.shadow.limits import Skip

INLINE_BYTES = 16 << 10  # of any JSON: about a millisecond
RUN_SECONDS = 60.0
_LENGTH_BYTES = 4

T = TypeVar("T")


class ParserProcess:
    """Takes one job at a time. The process starts at the first large one, and after a failure."""

    def __init__(self) -> None:
        self._child: asyncio.subprocess.Process | None = None

    async def parse(self, parser: Callable[[bytes], T], body: bytes) -> T:
        """`parser` has to be picklable, and to raise only Skip."""
        if len(body) <= INLINE_BYTES:
            return parser(body)
        for _ in range(2):
            with contextlib.suppress(OSError, EOFError):
                reply = pickle.loads(await self._exchange(pickle.dumps((parser, body))))
                if isinstance(reply, Skip):
                    raise reply
                return cast(T, reply)
        raise Skip("unreadable", "the process that parses large bodies failed")

    async def close(self) -> None:
        if child := self._child:
            self._child = None
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.communicate()

    async def _exchange(self, job: bytes) -> bytes:
        pipe, nowhere = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
        child = self._child = self._child or await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe, stderr=nowhere
        )
        assert child.stdin and child.stdout
        try:
            async with asyncio.timeout(RUN_SECONDS):
                if child.stdin.is_closing():
                    raise EOFError
                child.stdin.write(job)
                length = int.from_bytes(await child.stdout.readexactly(_LENGTH_BYTES))
                return await child.stdout.readexactly(length)
        except BaseException:  # its reply would be taken for the next job's
            await self.close()
            raise


def main() -> None:
    """Ends with an EOFError when the gateway does, however that ends."""
    os.nice(5)
    while True:
        parser, body = pickle.load(sys.stdin.buffer)
        try:
            reply = pickle.dumps(parser(body))
        except Skip as skip:
            reply = pickle.dumps(skip)
        sys.stdout.buffer.write(len(reply).to_bytes(_LENGTH_BYTES) + reply)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
