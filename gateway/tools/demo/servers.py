"""Servers as child processes: those of the demo, the benchmarks and the tests."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import psutil
import yaml

from spectre.gateway.tools.terminal import ToolError

# -P keeps the working folder off the import path.
PYTHON = [sys.executable, "-P"]
GATEWAY = [*PYTHON, "-m", "spectre.gateway"]
LOG_TAIL_LINES = 30


class Server:
    """Starts at once, under a reaper, so that none of its processes outlives this one.

    It is named after its log. `process` is the reaper. `env` is added to our own environment.
    """

    def __init__(
        self,
        command: Iterable[object],
        log: Path,
        env: Mapping[str, str] | None = None,
        cores: Sequence[int] | None = None,
    ) -> None:
        self.name = log.stem
        self.log = log
        self._command = [str(word) for word in command]
        self._env = {**os.environ, **(env or {})}
        self._cores = cores
        self.start()

    def start(self) -> Self:
        """Also starts it again, after it has ended."""
        with self.log.open("ab") as output:
            self.process = self._spawn(output)
        return self

    def _spawn(self, output: BinaryIO) -> subprocess.Popen[bytes]:
        reaper = subprocess.Popen(
            [*PYTHON, "-m", "spectre.gateway.tools.demo.reaper"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=self._env,
            start_new_session=True,  # a signal to our group must spare the reaper
        )
        assert reaper.stdin
        order = {"command": self._command, "cores": self._cores}
        reaper.stdin.write(json.dumps(order).encode() + b"\n")
        reaper.stdin.flush()
        return reaper

    def exited(self) -> bool:
        if self.process.returncode is None and (self.process.poll() or 0) < 0:
            self.signal(signal.SIGKILL)  # the reaper was itself killed
        return self.process.returncode is not None

    def stop(self) -> None:
        """Returns at once, so that several servers can wind down together."""
        assert self.process.stdin
        self.process.stdin.close()

    def join(self) -> None:
        """Waits until it has ended."""
        if self.process.returncode is None and self.process.wait() < 0:
            self.signal(signal.SIGKILL)

    def signal(self, number: int) -> None:
        """Sends a signal to its whole process group."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def descendants(self) -> list[psutil.Process]:
        """The processes below `process`, its child first. Listing them takes milliseconds."""
        return [] if self.exited() else psutil.Process(self.process.pid).children(recursive=True)

    def failure(self, what: str | None = None) -> ToolError:
        if what is None:
            code = self.process.returncode
            killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)
            what = "was killed" if killed else f"exited with status {code}"
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - (16 << 10)))
            lines = log.read().decode(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        tail = "".join(f"\n  | {line[:300]}" for line in lines)
        return ToolError(f"the {self.name} {what}. The end of {self.log}:{tail}")


def stop_all(servers: Collection[Server]) -> None:
    for server in servers:
        server.stop()
    for server in servers:
        server.join()


def serve_command(path: Path, config: dict[str, Any], program: list[str] = GATEWAY) -> list[str]:
    """Writes a gateway's config, and returns the command that serves it."""
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    return [*program, "serve", "--config", str(path)]
