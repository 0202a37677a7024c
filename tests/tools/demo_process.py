"""Runs `spectre demo` as a user would, and finds every process that it started."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil

from benchmarks.harness.servers import until


def free_ports():
    """The first of three in a row, below the range that outgoing connections take."""
    for first in range(20000 + os.getpid() % 3000 * 3, 32000, 3):
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            for port in range(first, first + 3):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise AssertionError("no free ports")


def _as_in_a_terminal():
    """Under nohup, or in the background, these would be ignored."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


class Demo:
    def __init__(self, folder, *args, env=None):
        self.port = free_ports()
        self.url = f"http://127.0.0.1:{self.port}"
        self._output = folder / "output"
        self._seen = set()
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "spectre.gateway", "demo", "--port", str(self.port), *args],
                stdout=output,
                stderr=output,
                env=os.environ | {"SPECTRE_CPU": "1"} | (env or {}),
                cwd=folder,
                start_new_session=True,
                preexec_fn=_as_in_a_terminal,
            )

    @property
    def output(self):
        return self._output.read_text()

    def descendants(self):
        """Those alive, among all that were ever seen below the demo."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        alive = []
        for process in self._seen:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def server(self, role):
        wanted = f"--served-model-name {role}" if role != "gateway" else "serve --config"
        return next(p for p in self.descendants() if wanted in " ".join(p.cmdline()))

    def wait_for(self, text, seconds=60):
        until(lambda: text in self.output or self.process.poll() is not None, text, seconds)
        assert text in self.output, self.output
        self.descendants()

    def wait(self, seconds=60):
        until(lambda: [self.descendants(), self.process.poll()][1] is not None, "its end", seconds)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        leftovers = self.descendants()
        self.process.kill()
        self.process.wait()
        for process in leftovers:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
