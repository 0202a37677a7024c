"""Runs one command, and ends all its processes when it exits or when stdin closes.

The kernel closes the pipe however the demo dies, SIGKILL included, which no handler in the demo
could cover. The first line of stdin is the command and its cores, as JSON.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys

import psutil

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 8  # SGLang looks for SIGTERM every 5
MAX_LOG_BYTES = 64 << 20


def run(command: list[str], cores: list[int] | None) -> int:
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become ours, and so can be found
    if cores:
        os.sched_setaffinity(0, cores)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0),
        )
        while child.poll() is None:
            if select.select([sys.stdin], [], [], 0.25)[0]:
                child.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(GRACE_SECONDS)
                return 0
            if os.fstat(sys.stdout.fileno()).st_size > MAX_LOG_BYTES:
                os.ftruncate(sys.stdout.fileno(), 0)
        return child.returncode if child.returncode >= 0 else 128 - child.returncode
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


if __name__ == "__main__":
    sys.exit(run(**json.loads(sys.stdin.readline())))
