"""Links through reloads and restarts, in a real `spectre serve`."""

import asyncio
import signal

import aiohttp
import pytest

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.schema import Compression
from spectre.gateway.engines.base import DrafterError
from spectre.gateway.failures import tasks
from spectre.gateway.runtime import tail_replica, target_replica
from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.runtime.tail_queue import TailQueue
from spectre.gateway.speculation.messages import Settings
from tests.proxy.scripted import until


async def speculation(front):
    return (await front.status())["models"]["big"]["replicas"][0]["speculation"]


async def reaches(front, problem):
    async def there():
        now = (await speculation(front))["problem"]
        return now is None if problem is None else problem in (now or "")

    await until(there)


def models(target, tail, **more):
    return {"big": {"urls": target.url, "drafters": "small", **more}, "small": {"urls": tail.url}}


async def test_reloads_keep_the_link_and_speculate_0_stops_drafts(launch, lookalikes):
    target, tail, other = await lookalikes(plugin=True), await lookalikes(), await lookalikes()
    front = await launch(models=models(target, tail))
    await reaches(front, None)
    for share, problem in ((0, "speculate is 0"), (0.5, None)):
        changed = models(target, tail, speculate=share) | {f"new-{share}": {"urls": other.url}}
        front.file.write_text(front.text(models=changed))
        front.process.send_signal(signal.SIGHUP)
        await reaches(front, problem)
    assert (target.links, tail.paths.count("/server_info")) == (1, 1)


async def test_a_backend_that_restarts_has_its_vocabulary_checked_again(launch, lookalikes):
    target, tail = await lookalikes(plugin=True), await lookalikes()
    front = await launch(models=models(target, tail))
    await reaches(front, None)

    async def shares_its_ids():
        return (await speculation(front))["drafters"][0]["path"] == "ids"

    async def needs_translation():
        now = await speculation(front)
        return now["drafters"][0]["path"] == "translated" or "translating" in (now["problem"] or "")

    for server, state in ((target, needs_translation), (tail, shares_its_ids)):
        await server.stop()
        server.vocabulary = 2
        await server.start()
        await until(state)


async def test_lend_off_stops_drafts_without_a_new_probe(launch, lookalikes):
    target, tail = await lookalikes(plugin=True), await lookalikes()
    front = await launch(models=models(target, tail))
    await reaches(front, None)
    for lend, problem in (("off", "lend is off"), ("on", None)):
        changed = models(target, tail) | {"small": {"urls": tail.url, "lend": lend}}
        front.file.write_text(front.text(models=changed))
        front.process.send_signal(signal.SIGHUP)
        await reaches(front, problem)
    assert tail.paths.count("/server_info") == 1


@pytest.mark.parametrize("written", ["secret\n", "secret\r\n", " secret "])
async def test_a_link_key_from_a_file_works(launch, lookalikes, monkeypatch, written):
    monkeypatch.setenv("SPECTRE_LINK_KEY", written)
    target, tail = await lookalikes(plugin=True, link_key="secret"), await lookalikes()
    await reaches(await launch(models=models(target, tail)), None)


async def test_a_link_key_that_cannot_be_sent_is_named(launch, lookalikes, monkeypatch):
    monkeypatch.setenv("SPECTRE_LINK_KEY", "two\nlines")
    target, tail = await lookalikes(plugin=True), await lookalikes()
    await reaches(await launch(models=models(target, tail)), "SPECTRE_LINK_KEY")


async def test_a_tail_is_probed_and_polled_again_after_a_fault_in_the_gateway(
    lookalikes, monkeypatch
):
    monkeypatch.setattr(tasks, "FIRST_PAUSE", 0)
    tail, probe, problems = await lookalikes(), tail_replica.probe, []
    probe_faults, load_faults = [KeyError("a prompt")], [ValueError()]

    async def flaky_probe(*arguments):
        if probe_faults:
            raise probe_faults.pop()
        engine = await probe(*arguments)
        load = engine.load

        async def flaky_load():
            if load_faults:
                raise load_faults.pop()
            return await load()

        engine.load = flaky_load
        return engine

    monkeypatch.setattr(tail_replica, "probe", flaky_probe)
    tail_queue = TailQueue("small", DraftMetrics(None), lambda: None)
    async with aiohttp.ClientSession() as session:
        replica = tail_replica.TailReplica(
            tail_replica.Tail("small", Endpoint(tail.url)),
            tail_queue,
            session,
            lambda: problems.append(replica.problem),
        )
        await until(lambda: replica.engine)
        tail.paths.clear()
        tail_queue.demand("target", 1)
        await until(lambda: "/v1/loads" in tail.paths)
        for task in (replica.task, tail_queue.task):
            task.cancel()
    assert problems == ["a fault in the gateway (KeyError); its log has the traceback", None]
    assert not load_faults


async def test_a_tail_is_known_to_be_busy_from_its_first_sequence_on():
    changes = []
    tail_queue = TailQueue("small", DraftMetrics(None), lambda: changes.append(tail_queue.busy))
    native = tail_queue.native_arrives()
    await asyncio.sleep(0)
    assert not changes
    tail_queue.demand("target", 1)
    assert tail_queue.busy and tail_queue.shared
    await asyncio.sleep(0)
    tail_queue.native_leaves(native)
    await until(lambda: changes == [True, False])
    tail_queue.task.cancel()


@pytest.mark.parametrize("turns", range(6))
async def test_a_watch_ends_when_it_is_cancelled_just_after_a_failure(monkeypatch, turns):
    async def refused(*_):
        raise DrafterError("it is down")

    monkeypatch.setattr(tail_replica, "probe", refused)
    replica = tail_replica.TailReplica(
        tail_replica.Tail("small", Endpoint("http://tail")), None, None, lambda: None
    )
    for _ in range(turns):
        await asyncio.sleep(0)
    replica.task.cancel()
    for _ in range(10):
        await asyncio.sleep(0)
    assert replica.task.cancelled()


async def test_closing_waits_for_vocabularies_that_are_being_read(lookalikes, monkeypatch):
    """Each may have a child process to reap."""
    reading = []

    async def load(_, engine):
        reading.append(engine)
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            reading.remove(engine)

    for module in (tail_replica, target_replica):
        monkeypatch.setattr(module, "load_vocabulary", load)
    big, small = await lookalikes(plugin=True), await lookalikes()
    tails = (tail_replica.Tail("small", Endpoint(small.url)),)
    target = target_replica.Target("big", Endpoint(big.url), tails, Settings(), Compression())
    manager = SpeculationManager(None)
    manager.configure([target])
    (tail,) = manager.tail_replicas(target)
    await until(lambda: tail.engine)
    tail.vocabulary(tail.engine)
    await until(lambda: len(reading) == 2)
    await manager.close()
    assert not reading
