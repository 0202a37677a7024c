"""Servers on loopback for tests and benchmarks: their ports, their processes, and waiting."""

import asyncio
import contextlib
import inspect
import json
import signal
import socket
import subprocess
import time
import urllib.request
from collections import deque
from pathlib import Path

import psutil
from aiohttp import web

from spectre.gateway.tools.demo.servers import Server

ROOT = Path(__file__).parents[2]
MAX_RESERVED = 64  # far more than start at once
START_SECONDS = 500

_reserved = deque()


def free_port():
    """A port that nothing else is given while its server starts, which may take minutes.

    A socket stays bound to it without listening. So connections are refused, the kernel picks it
    for no other socket, and a server that sets SO_REUSEADDR, as all of ours do, can still bind it.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _reserved.append(holder)
    if len(_reserved) > MAX_RESERVED:
        _reserved.popleft().close()
    return holder.getsockname()[1]


def until(condition, what="a condition", seconds=120):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


async def until_async(condition, seconds=60, interval=0.02):
    """The same in an event loop, where `condition` may be async. Raises TimeoutError."""
    async with asyncio.timeout(seconds):
        while True:
            result = condition()
            if inspect.iscoroutine(result):
                result = await result
            if result:
                return result
            await asyncio.sleep(interval)


async def listen(stack, application):
    """Serves an aiohttp application in this process, until `stack` closes. Returns its URL."""
    options = {"access_log": None, "handler_cancellation": True, "shutdown_timeout": 0.1}
    runner = web.AppRunner(application, **options)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", port := free_port(), backlog=4096).start()
    return f"http://127.0.0.1:{port}"


def cpu_seconds(processes):
    seconds = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:2])
    return seconds


class LocalServer(Server):
    """An HTTP server with no reaper, so that `process` is its own, to signal and to measure.

    `wait` until it is ready. Use it as a context manager.
    """

    ready_path = "/ready"

    def __init__(self, command, port, log, env=None, cores=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        super().__init__(command, Path(log), env, cores)

    def start(self):
        self._env.pop("PYTHONDONTWRITEBYTECODE", None)  # engines start far sooner with bytecode
        return super().start()

    def _spawn(self, output):
        pinned = ["taskset", "-c", ",".join(map(str, self._cores))] if self._cores else []
        return subprocess.Popen(
            [*pinned, *self._command],
            cwd=ROOT,
            env=self._env,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def probe(self):
        """Raises OSError until it is ready."""
        self.get(self.ready_path)

    def wait(self):
        def ready():
            if self.process.poll() is not None:
                raise self.failure()
            with contextlib.suppress(OSError):
                self.probe()
                return True

        until(ready, f"{self.url} to start; see {self.log}", START_SECONDS)
        return self

    def get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=30) as response:
            return response.read().decode()

    def post(self, path, body, headers=None):
        headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=300) as response:
            text = response.read().decode()
            return json.loads(text) if "json" in response.headers.get_content_type() else text

    def output(self):
        return self.log.read_text(errors="replace")

    def family(self):
        return [psutil.Process(self.process.pid), *self.descendants()]

    def stop(self):
        with contextlib.suppress(psutil.Error):
            for child in self.descendants():
                child.kill()
        self.signal(signal.SIGKILL)
        self.process.kill()  # it may not have its own group yet

    def kill(self):
        self.stop()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
