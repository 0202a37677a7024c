"""The gateway's own lack of file descriptors or memory, which says nothing of engines or files."""

import errno
import os

_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_MAX_CAUSES = 16


def shortage(error: BaseException | None) -> str | None:
    """What the gateway lacks, if that is what caused the error."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            break
        if isinstance(error, OSError) and error.errno in _ERRNOS:
            return os.strerror(error.errno).lower()
        if isinstance(error, MemoryError):
            return "out of memory"
        if isinstance(error, RuntimeError) and str(error) == "can't start new thread":
            return str(error)
        error = error.__cause__ or error.__context__
    return None
