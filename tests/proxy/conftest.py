import asyncio
import json
import socket
from unittest.mock import AsyncMock

import pytest
import uvloop

from benchmarks.harness.servers import LocalServer, free_port
from spectre.gateway.config import loader
from spectre.gateway.proxy import replica
from spectre.gateway.proxy.hooks import Attempt
from spectre.gateway.server import app
from spectre.gateway.server.listeners import Listeners
from spectre.gateway.tools.demo.servers import GATEWAY
from tests.proxy.lookalike import Lookalike
from tests.proxy.scripted import Engine, Front, until


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


class RecordingManager:
    """Tags every request that it is asked about. tests/engine has the real one."""

    def __init__(self, registry):
        self.targets, self.target_replicas, self.tail_queues = [], {}, {}
        self.attempts, self.open_attempts = [], []  # the URL and the hints of each

    def configure(self, targets, speculating):
        self.targets = list(targets)

    def begin_attempt(self, model, url, hints):
        if not hints or all((t.model, t.endpoint.url) != (model, url) for t in self.targets):
            return None
        self.attempts.append((url, hints))
        self.open_attempts.append((url, hints))
        return Attempt("gateway.1", on_end=[lambda: self.open_attempts.remove((url, hints))])

    def status(self, model, url):
        return None

    async def close(self):
        pass


@pytest.fixture
async def engines():
    started = []

    async def start(*args, **kwargs):
        started.append(await Engine(*args, **kwargs).start())
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture
async def engine(engines):
    return await engines()


@pytest.fixture
async def lookalikes():
    started = []

    async def start(**traits):
        started.append(await Lookalike(**traits).start())
        return started[-1]

    yield start
    for each in started:
        await each.stop()


class InProcess(Front):
    def config(self, settings):
        self.file.write_text(json.dumps(settings))
        return loader.load(self.file)

    async def reload(self, **settings):
        await self.gateway.apply(self.config(settings))

    def replicas(self, model=None):
        services = self.gateway.fleet.services.values()
        return [r for s in services for r in s.replicas if model in (None, s.name)]

    async def healthy(self):
        await until(lambda: all(each.healthy for each in self.replicas()))

    async def idle(self):
        budget = self.gateway.proxy.budget
        await until(lambda: not budget.requests)
        assert budget.buffered == 0
        assert not any(each.in_flight for each in self.replicas())


@pytest.fixture
async def serve(tmp_path, monkeypatch, engines, caplog):
    """Starts a gateway in this process. Each test ends with a check that nothing has leaked."""
    monkeypatch.setattr(app, "SpeculationManager", RecordingManager)
    monkeypatch.setattr(replica, "RECHECK_SECONDS", 0.01)
    fronts = []

    async def start(wait=True, **settings):
        sock = socket.create_server(("127.0.0.1", 0))
        status = socket.create_server(("127.0.0.1", 0)) if "status_listen" in settings else None
        front = InProcess(sock.getsockname()[1])
        front.status = status and Front(status.getsockname()[1])
        front.file = tmp_path / "spectre.yaml"
        front.gateway = app.Gateway(front.config(settings))
        await front.gateway.start(Listeners(sock, status))
        fronts.append(front)
        if wait:
            await front.healthy()
        return front

    yield start
    for front in fronts:
        front.close()
        try:
            await front.idle()
        finally:
            await front.gateway.close()
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
async def front(serve, engine):
    return await serve(models={"big": {"urls": engine.url}})


@pytest.fixture
async def tail(engines):
    return await engines("tail")


@pytest.fixture
def pair(engine, tail):
    return {"big": {"urls": engine.url, "drafters": "small"}, "small": {"urls": tail.url}}


class Process(Front):
    def text(self, **settings):
        return json.dumps({"listen": self.port, **settings})

    def logged(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]

    async def status(self):
        return (await self.ask("/spectre/status")).json

    async def ready(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return (await self.ask("/spectre/ready")).status == 200
        except ConnectionError:
            return False

    async def exit_code(self):
        return await asyncio.to_thread(self.process.wait, 30)


@pytest.fixture
async def launch(tmp_path, engines):
    """Starts `spectre serve` as its users do."""
    fronts = []

    async def start(*flags, **settings):
        front = Process(free_port())
        front.file, front.log = tmp_path / "spectre.yaml", tmp_path / "log"
        if settings:
            front.file.write_text(front.text(**settings))
        source = ["--config", front.file] if settings else ["--port", str(front.port)]
        front.log.write_text("")  # of an earlier gateway in the same test
        env = {"TMPDIR": "/tmp"}  # a Unix socket's path has to be short
        command = [*GATEWAY, "serve", *source, *flags]
        front.process = LocalServer(command, front.port, front.log, env).process
        fronts.append(front)
        await until(front.ready)
        return front

    yield start
    for front in fronts:
        front.close()
        front.process.send_signal(2)
        await front.exit_code()


@pytest.fixture
def unread_vocabularies(monkeypatch):
    """For `spectre check`: a lookalike has none, and each attempt to read one is a process."""
    monkeypatch.setattr("spectre.gateway.tools.check.pairs.load_vocabulary", AsyncMock())
    monkeypatch.setattr("spectre.gateway.tools.check.pairs.difference", lambda *_: None)
