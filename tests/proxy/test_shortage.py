"""Out of descriptors or memory, the gateway sheds load, serves what fits, and blames nobody."""

import asyncio
import errno
import json
import os
import resource
import signal
import ssl
import sys

import aiohttp
import psutil
import pytest
import trustme
from aiohttp import StreamReader, web

from spectre.gateway.config import loader
from spectre.gateway.config.reload import ConfigSource
from spectre.gateway.proxy import client, connections, handler, replica, upstream
from spectre.gateway.server import command as serve
from tests.proxy.scripted import answer, request, until

linux = pytest.mark.skipif(sys.platform != "linux", reason="limits another process")
MB = 1 << 20


def no_descriptors(*args, **kwargs):
    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def assert_calm(front):
    assert not [line for line in front.logged() if line["level"] != "info"]


@linux
async def test_with_128_descriptors_what_fits_is_served(launch, engine):
    front = await launch(models={"big": {"urls": engine.url}})
    resource.prlimit(front.process.pid, resource.RLIMIT_NOFILE, (128, 128))
    fit = (128 - connections.RESERVED_DESCRIPTORS) // 2

    # One after another, each keeping its connection: all fit.
    for _ in range(150):
        assert (await (await front.begin(body={})).message()).status == 200
    front.close()

    # All at once, with answers that are held back until each has been admitted or shed.
    engine.reply, before = None, len(engine.seen)
    clients = [await front.begin(body={}) for _ in range(150)]
    waiting = [asyncio.create_task(each.message()) for each in clients]
    await until(lambda: sum(task.done() for task in waiting) + len(engine.seen) - before == 150)
    admitted = len(engine.seen) - before
    assert admitted == fit
    shed = [(each, task) for each, task in zip(clients, waiting, strict=True) if task.done()]
    refusals = [(each, task.result()) for each, task in shed]
    assert {got.error for _, got in refusals} == {(503, "gateway_overloaded")}
    for each, got in refusals:
        assert got.get("connection") == "close"
        await each.closed()
    assert (await front.ask("/spectre/ready")).status == 200
    for _ in range(admitted):
        await (await engine.next()).send(answer())
    statuses = [got.status for got in await asyncio.gather(*waiting)]
    assert statuses.count(200) == admitted
    assert_calm(front)


@linux
async def test_connections_that_say_nothing_are_given_up(launch, engine):
    front = await launch(models={"big": {"urls": engine.url}})
    resource.prlimit(front.process.pid, resource.RLIMIT_NOFILE, (128, 128))
    for _ in range(150):
        await front.connect()
    assert (await front.ask(body={})).status == 200
    assert_calm(front)


async def test_handshakes_that_never_begin_are_given_up(serve, engine, tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "_capacity", lambda: 8)
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    tls = dict.fromkeys(("cert_file", "key_file"), str(tmp_path / "pem"))
    front = await serve(models={"big": {"urls": engine.url}}, tls=tls)
    silent = [await front.connect() for _ in range(20)]
    await silent[0].closed()
    async with aiohttp.ClientSession() as session:
        url = f"https://127.0.0.1:{front.port}/generate"
        async with session.post(url, json={}, ssl=context) as got:
            assert got.status == 200


async def test_a_refused_upload_gives_its_room_to_others(serve, engine, monkeypatch):
    monkeypatch.setattr(client, "_GRACE_SECONDS", 0)
    front = await serve(models={"big": {"urls": engine.url}}, client_keys="key")
    upload = await front.begin(method="POST", headers={"Content-Length": 100})
    assert (await upload.message()).status == 401
    (refused,) = front.gateway._main.connections
    await until(refused.is_idle)
    front.gateway.proxy.connections.close_idle(1)
    assert refused.transport is None


@linux
async def test_with_no_descriptor_no_replica_is_ejected_and_no_config_refused(launch, engine):
    models = {"big": {"urls": engine.url}}
    front = await launch(models=models)
    kept, limits = await front.connect(), resource.getrlimit(resource.RLIMIT_NOFILE)

    async def status():
        await kept.send(request("/spectre/status"))
        return (await kept.message()).json

    await status()
    resource.prlimit(front.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    front.file.write_text(front.text(models=models | {"new": {"urls": engine.url}}))
    front.process.send_signal(signal.SIGHUP)
    await asyncio.sleep(replica.CHECK_SECONDS + 2 * replica.RECHECK_SECONDS)
    during = await status()
    assert during["config"] == {"generation": 1, "error": None}
    assert during["models"]["big"]["replicas"][0]["healthy"]
    await kept.send(request(body={}))
    assert (await kept.message()).error == (503, "gateway_overloaded")
    await kept.closed()

    resource.prlimit(front.process.pid, resource.RLIMIT_NOFILE, limits)

    async def reloaded():
        return "new" in (await front.status())["models"]

    await until(reloaded)
    assert_calm(front)


@linux
async def test_out_of_memory_an_upload_gets_a_503_and_a_smaller_one_is_served(launch, engine):
    front = await launch(models={"big": {"urls": engine.url}})
    await asyncio.sleep(1)  # for the thread that polls the config, which maps memory of its own
    limit = psutil.Process(front.process.pid).memory_info().data + 30 * MB
    resource.prlimit(front.process.pid, resource.RLIMIT_DATA, (limit, limit))
    for _ in range(2):
        got = await front.ask(body=bytes(60 * MB))
        assert (got.error, got.get("connection")) == ((503, "gateway_overloaded"), "close")
        assert (await front.ask(body=bytes(5 * MB))).status == 200
    assert_calm(front)


async def test_a_request_waits_for_the_descriptor_of_an_idle_connection(front, monkeypatch):
    idle = await front.begin("/spectre/live")
    await idle.message()
    connect, closed = upstream.Pool.connect, asyncio.create_task(idle.closed())
    monkeypatch.setattr(handler, "DESCRIPTOR_PAUSES", [0.01] * 3000)
    monkeypatch.setattr(
        upstream.Pool, "connect", lambda pool: connect(pool) if closed.done() else no_descriptors()
    )
    assert (await front.ask(body={})).status == 200


@pytest.mark.parametrize("failure", [OSError(errno.EMFILE, ""), MemoryError()], ids=repr)
async def test_a_shortage_does_not_lose_a_replicas_served_names(serve, pair, monkeypatch, failure):
    get, asked = replica._get, []

    def short_at_first(session, endpoint, host, path):
        asked.append((endpoint.url, path))
        if path == "/v1/models" and asked.count(asked[-1]) == 1:
            raise failure
        return get(session, endpoint, host, path)

    monkeypatch.setattr(replica, "_get", short_at_first)
    monkeypatch.setattr(replica, "CHECK_SECONDS", 0.01)
    front = await serve(models=pair)
    assert (await front.ask(body={"model": "org/tail"})).json == {"from": "tail"}
    assert await front.metric("spectre_ejections_total") == 0


def test_a_shortage_while_a_key_file_is_read_leaves_the_reload_for_later(tmp_path, monkeypatch):
    file = tmp_path / "spectre.yaml"
    file.write_text(json.dumps({"models": {"a": {"urls": 1}}}))
    source = ConfigSource(file)
    (tmp_path / "key").write_text("secret")
    file.write_text(json.dumps({"models": {"a": {"urls": 1, "key_file": "key"}}}))
    opened = loader.Path.open
    with monkeypatch.context() as patch:
        patch.setattr(
            loader.Path,
            "open",
            lambda path, *args: no_descriptors() if path.name == "key" else opened(path, *args),
        )
        with pytest.raises(Exception, match="Too many open files"):
            source.reload()
    assert source.error is None
    assert [source.changed(), source.changed(), source.reload()] == [False, True, True]
    assert source.config.models["a"].key == "secret"


async def test_out_of_memory_inside_aiohttp_is_a_503_with_no_traceback(front, monkeypatch, caplog):
    feed = StreamReader.feed_data

    def fail(reader, data, *args):
        if data == b"fails":
            raise MemoryError
        return feed(reader, data, *args)

    monkeypatch.setattr(StreamReader, "feed_data", fail)
    upload = await front.begin(method="POST", headers={"Content-Length": 100})
    await until(lambda: front.gateway.proxy.budget.requests)
    await upload.send(b"fails")
    assert (await upload.message()).error == (503, "gateway_overloaded")
    await upload.closed()
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("name", client._INTERNALS)
def test_an_aiohttp_that_lacks_what_the_proxy_uses_is_refused_at_start(monkeypatch, capsys, name):
    members = {each: None for each in client._INTERNALS if each != name}
    monkeypatch.setattr(web, "RequestHandler", type("RequestHandler", (), members))
    monkeypatch.setattr(serve.logs, "configure", lambda *_: None)
    assert serve.main(["--target", "http://127.0.0.1:1"]) == 1
    assert f"has no RequestHandler.{name}" in capsys.readouterr().err
