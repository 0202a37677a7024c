"""Runs functions in a child process. In a thread, one that holds the GIL would delay answers."""

import asyncio
import contextlib
import os
import pickle
import sys
from collections.abc import Callable
from typing import TypeVar, cast

_LENGTH_BYTES = 4

T = TypeVar("T")


class ChildProcess:
    """Takes one job at a time. The process starts at the first, and again after a failure."""

    def __init__(self, seconds: float, niceness: int = 5) -> None:
        self._seconds = seconds  # that a job may take
        self._command = sys.executable, "-P", "-m", __name__, str(niceness)
        self._child: asyncio.subprocess.Process | None = None

    async def run(self, job: Callable[[], T]) -> T:
        """`job` has to be picklable. Raises OSError, or EOFError if it raises or the child ends."""
        pipe, nowhere = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
        child = self._child = self._child or await asyncio.create_subprocess_exec(
            *self._command, stdin=pipe, stdout=pipe, stderr=nowhere
        )
        assert child.stdin and child.stdout
        try:
            async with asyncio.timeout(self._seconds):
                if child.stdin.is_closing():
                    raise EOFError
                child.stdin.write(pickle.dumps(job))
                length = int.from_bytes(await child.stdout.readexactly(_LENGTH_BYTES))
                return cast(T, pickle.loads(await child.stdout.readexactly(length)))
        except BaseException:  # its reply would be taken for the next job's
            await self.aclose()
            raise

    async def aclose(self) -> None:
        if child := self._child:
            self._child = None
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.communicate()


def main() -> None:
    """Ends with an EOFError when the gateway does, however that ends."""
    os.nice(int(sys.argv[1]))
    replies = sys.stdout.buffer
    sys.stdout = sys.stderr  # a library may print
    while True:
        reply = pickle.dumps(pickle.load(sys.stdin.buffer)())
        replies.write(len(reply).to_bytes(_LENGTH_BYTES) + reply)
        replies.flush()


if __name__ == "__main__":
    main()
