"""`spectre serve` as a process: flags, signals, reloads and workers."""

import asyncio
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from benchmarks.harness.servers import free_port
from tests.proxy.scripted import END, STREAM, answer, chunk, until


def only(engine, **more):
    return {"big": {"urls": engine.url, **more}}


async def who(front, **options):
    return (await front.ask(body={}, **options)).json.get("from")


async def open_stream(front, engine):
    engine.reply = None
    client = await front.begin(body={})
    held = await engine.next()
    engine.reply = answer({"from": engine.name})
    await held.send(STREAM)
    await client.head()
    return client, held


async def finishes(client, held):
    await held.send(chunk(b"the rest") + END)
    return [await client.chunk(), await client.chunk()] == [b"the rest", b""]


async def test_flags_serve_a_target_and_a_drafter_on_loopback(launch, engine, tail):
    front = await launch("--target", engine.url + "/v1", "--drafter", tail.url, "--access-log")
    headers = {"X-Request-Id": "r-1", "Authorization": "Bearer secret"}
    for model, expected in (("target", "engine"), ("drafter", "tail"), ("any", "engine")):
        got = await front.ask("/generate?key=secret", {"model": model, "text": "secret"}, headers)
        assert got.json["from"] == expected
    [replica] = (await front.status())["models"]["target"]["replicas"]
    assert replica["speculation"]["linked"] is False
    sockets = psutil.Process(front.process.pid).net_connections()
    assert [s.laddr.ip for s in sockets if s.status == "LISTEN"] == ["127.0.0.1"]
    lines = [line for line in front.logged() if line["logger"] == "spectre.access"]
    assert [(line["model"], line["status"], line["request_id"]) for line in lines] == [
        (model, 200, "r-1") for model in ("target", "drafter", "target")
    ]
    assert "secret" not in front.log.read_text()
    listed = [card["id"] for card in (await front.ask("/v1/models")).json["data"]]
    assert listed == ["org/engine", "target", "org/tail", "drafter"]


async def test_a_reload_keeps_streams_and_a_bad_file_changes_nothing(launch, engine, tail):
    front = await launch(models=only(engine))
    stream = await open_stream(front, engine)

    front.file.write_text(front.text(modles=only(tail)))
    await until(lambda: front.metric("spectre_config_reloads_total", result="refused"))
    assert "did you mean 'models'" in (await front.status())["config"]["error"]
    assert await front.metric("spectre_config_valid") == 0
    assert any("modles" in line["message"] for line in front.logged())
    assert await who(front) == "engine"

    front.file.write_text(front.text(models=only(tail)))
    await until(lambda: front.metric("spectre_config_valid"))
    assert await who(front) == "tail"
    assert await finishes(*stream)

    front.process.send_signal(signal.SIGHUP)
    await until(lambda: len([n for n in front.logged() if n["message"] == "config reloaded"]) == 2)
    assert (await front.status())["config"] == {"generation": 3, "error": None}


@pytest.mark.parametrize("workers", ["1", "2"])
async def test_after_sigterm_it_is_not_ready_but_serves_during_the_delay(launch, engine, workers):
    front = await launch("--workers", workers, models=only(engine), shutdown={"delay": 300})
    for _ in range(2):
        front.process.send_signal(signal.SIGTERM)

    async def unready():
        answers = [await front.ask("/spectre/ready") for _ in range(10)]
        return {each.status for each in answers} == {503}

    async def closes_after_an_answer():
        late = await front.ask(body={})
        assert late.status == 200
        return late.get("connection") == "close"

    await until(unready)
    await until(closes_after_an_answer)


@pytest.mark.parametrize("workers", ["1", "2"])
async def test_sigterm_drains_and_exits_0(launch, engine, workers):
    front = await launch("--workers", workers, models=only(engine), shutdown={"delay": 0.2})
    stream = await open_stream(front, engine)
    for _ in range(2):
        front.process.send_signal(signal.SIGTERM)

    async def refuses():
        try:
            (await front.connect()).close()
        except ConnectionRefusedError:
            return True
        except ConnectionResetError:
            return False

    await until(refuses)
    assert await finishes(*stream)
    assert await front.exit_code() == 0


@pytest.mark.parametrize(("number", "drain"), [(signal.SIGTERM, 0.1), (signal.SIGINT, 600)])
async def test_a_stream_that_outlasts_the_gateway_is_visibly_cut(launch, engine, number, drain):
    front = await launch(models=only(engine), shutdown={"delay": 0, "drain": drain})
    client, held = await open_stream(front, engine)
    front.process.send_signal(number)
    with pytest.raises((ConnectionError, asyncio.IncompleteReadError)):
        await client.chunk()
    await held.closed()
    assert await front.exit_code() == 0
    assert not [line for line in front.logged() if line["level"] == "error"]


async def test_workers_share_a_port_sum_their_figures_and_are_replaced(launch, engine, tail):
    front = await launch("--workers", "2", models=only(engine), shutdown={"delay": 0})
    workers = psutil.Process(front.process.pid).children

    async def status_with(**wanted):
        statuses = [await front.status() for _ in range(10)]
        return all(wanted.items() <= (s | s["config"]).items() for s in statuses) and statuses[0]

    await until(lambda: status_with(workers=2))
    streams = [await open_stream(front, engine) for _ in range(30)]
    assert all(len(worker.net_connections()) > 2 for worker in workers())
    status = await status_with(in_flight=30)
    assert status["models"]["big"]["replicas"][0]["in_flight"] == 30

    async def all_are_counted():
        return await front.metric("spectre_requests_in_flight") == 30

    await until(all_are_counted)
    assert all([await finishes(*stream) for stream in streams])
    await until(lambda: status_with(in_flight=0))
    assert await front.metric("spectre_requests_total") == 30

    front.file.write_text(front.text(models=only(tail), shutdown={"delay": 0}))
    front.process.send_signal(signal.SIGHUP)
    await until(lambda: status_with(generation=2))
    front.file.write_text("models: [")
    victim = workers()[0]
    victim.kill()
    await until(lambda: not victim.is_running())
    assert {await who(front) for _ in range(30)} == {"tail"}

    async def none_is_lost():  # a worker counts an answer after its client has it
        return await front.metric("spectre_requests_total", model="big") == 60

    await until(none_is_lost)

    orphans = workers()
    front.process.kill()
    await until(lambda: not any(map(_alive, orphans)))


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_what_cannot_start_says_why_without_a_traceback(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        busy = ["--target", str(free_port()), "--port", str(taken.getsockname()[1])]
        for flags, expected in [
            (["--config", tmp_path / "absent.yaml"], "No such file"),
            (["--target", "ftp://localhost"], "not an http or https URL"),
            (["--config", "a.yaml", "--port", "1"], "go with --target"),
            ([*busy, "--workers", "2"], "already in use"),
        ]:
            command = [sys.executable, "-m", "spectre.gateway", "serve", *flags]
            done = subprocess.run(command, capture_output=True, text=True, timeout=30)
            assert done.returncode != 0
            assert expected in done.stderr
            assert "Traceback" not in done.stderr
