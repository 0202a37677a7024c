"""The demo's server processes. Each runs under a keeper, so that none outlives the demo."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from spectre.gateway.tools.terminal import ToolError

# -P keeps the working folder off the import path.
PYTHON = [sys.executable, "-P"]
LOG_TAIL_LINES = 30


class Server:
    def __init__(
        self, name: str, command: list[str], env: dict[str, str], cores: list[int], logs: Path
    ) -> None:
        self.name = name
        self.log = logs / f"{name}.log"
        with self.log.open("ab") as log:
            self._keeper = subprocess.Popen(
                [*PYTHON, "-m", "spectre.gateway.tools.demo.reaper"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | env,
                start_new_session=True,  # a signal to the demo's group must spare the keeper
            )
        assert self._keeper.stdin
        self.pid = self._keeper.pid
        self._lifeline = self._keeper.stdin
        self._lifeline.write(json.dumps({"command": command, "cores": cores}).encode() + b"\n")
        self._lifeline.flush()

    def exited(self) -> bool:
        if self._keeper.returncode is None and (self._keeper.poll() or 0) < 0:
            self._kill_group()
        return self._keeper.returncode is not None

    def stop(self) -> None:
        """Returns at once, so that several servers can wind down together."""
        self._lifeline.close()

    def wait(self) -> None:
        if self._keeper.returncode is None and self._keeper.wait() < 0:
            self._kill_group()

    def _kill_group(self) -> None:
        """For a keeper that was itself killed."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._keeper.pid, signal.SIGKILL)

    def failure(self, what: str | None = None) -> ToolError:
        if what is None:
            code = self._keeper.returncode
            killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)
            what = "was killed" if killed else f"exited with status {code}"
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - (16 << 10)))
            lines = log.read().decode(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        tail = "".join(f"\n  | {line[:300]}" for line in lines)
        return ToolError(f"the {self.name} {what}. The end of {self.log}:{tail}")
