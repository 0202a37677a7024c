"""--workers N: forks the workers, passes signals on, and replaces a worker that dies."""

import contextlib
import logging
import os
import signal
import tempfile
import time
from pathlib import Path

import uvloop

from spectre.gateway.config.reload import POLL_SECONDS, ConfigSource
from spectre.gateway.config.schema import Config
from spectre.gateway.server.listeners import Listeners
from spectre.gateway.server.signals import SIGNALS

logger = logging.getLogger("spectre.gateway")

_TICK_SECONDS = 0.05
_RESTART_SECONDS = 1.0  # between starts of one worker, so that a crash at start does not spin


def run(config: Config, source: ConfigSource | None, listeners: list[Listeners]) -> None:
    with tempfile.TemporaryDirectory(prefix="spectre-") as folder:
        # prometheus-client reads this on import, so nothing here may import it earlier.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        _Supervisor(config, source, listeners, Path(folder)).run()


class _Supervisor:
    def __init__(
        self, config: Config, source: ConfigSource | None, listeners: list[Listeners], folder: Path
    ) -> None:
        self._config = config
        self._source = source
        self._listeners = listeners
        self._folder = folder
        self._workers: dict[int, int] = {}  # process id: index
        self._started = [float("-inf")] * len(listeners)
        self._stopping = False
        self._polled = 0.0

    def run(self) -> None:
        """Signals stay blocked and are taken in turn, so none is lost round a fork."""
        while self._workers or not self._stopping:
            if not self._stopping:
                self._start_missing()
                self._follow_config()
            time.sleep(_TICK_SECONDS)
            for number in signal.sigpending().intersection(SIGNALS):
                self._pass_on(signal.sigwait([number]))
            self._reap()

    def _pass_on(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._follow_config(at_once=True)
        for pid in self._workers:
            os.kill(pid, number)
        if number != signal.SIGHUP:
            self._stopping = True
            for listeners in self._listeners:
                listeners.close()

    def _follow_config(self, at_once: bool = False) -> None:
        """So that a replaced worker starts with the config that the others have."""
        if self._source and (at_once or time.monotonic() - self._polled >= POLL_SECONDS):
            self._polled = time.monotonic()
            with contextlib.suppress(Exception):  # the workers report it
                if (at_once or self._source.changed()) and self._source.reload():
                    self._config = self._source.config

    def _start_missing(self) -> None:
        for index in set(range(len(self._listeners))).difference(self._workers.values()):
            if time.monotonic() - self._started[index] >= _RESTART_SECONDS:
                self._started[index] = time.monotonic()
                self._workers[self._fork(index)] = index

    def _fork(self, index: int) -> int:
        # Before the fork, so that workers share its memory.
        from spectre.gateway.server import worker
        from spectre.gateway.server.peers import Peers

        supervisor = os.getpid()
        if pid := os.fork():
            return pid
        try:
            own = self._listeners.pop(index)
            for listeners in self._listeners:
                listeners.close()
            peers = Peers(self._folder, index, len(self._started))
            uvloop.run(worker.serve(self._config, self._source, own, peers, supervisor))
            os._exit(0)
        except BaseException:
            logger.exception("the worker failed")
        finally:
            os._exit(1)

    def _reap(self) -> None:
        from prometheus_client.multiprocess import mark_process_dead

        for pid in list(self._workers):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del self._workers[pid]
                mark_process_dead(pid)  # type: ignore[no-untyped-call]
                if not self._stopping:
                    code = os.waitstatus_to_exitcode(status)
                    logger.error("worker %d ended with status %d; starting another", pid, code)
