"""What the page and the alert are told by a running gateway."""

import math
import signal

import msgspec

from spectre.gateway.page import history, overview
from spectre.gateway.runtime import target_replica
from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.server import app
from spectre.gateway.speculation.profile import CallTime, Profile
from tests.proxy.scripted import until


async def shown(front):
    return (await front.ask("/spectre/page.json")).json


async def test_workers_agree_on_the_history_and_the_gauge(launch, lookalikes, stepper):
    tail, stock = await lookalikes(), await lookalikes()
    models = {
        "big": {"urls": stepper.url, "drafters": "small"},
        "half": {"urls": [(await lookalikes(plugin=True)).url, stock.url], "drafters": "small"},
        "small": {"urls": tail.url},
    }
    front = await launch("--workers", "2", models=models)

    async def gauge(**wanted):
        async def there():
            lines = (await front.ask("/spectre/metrics")).body.decode().splitlines()
            found = {line for line in lines if line.startswith("spectre_drafting")}
            return found == {f'spectre_drafting{{model="{m}"}} {v}' for m, v in wanted.items()}

        await until(there)

    await until(lambda: len(stepper.open_links) == 2)
    await gauge(big=1.0, half=0.0)
    await stepper.steps(front, 10, tokens=1, seconds=0.02, link=0)
    await stepper.steps(front, 10, tokens=1, seconds=0.02, link=1)
    await stepper.steps(front, 20, tokens=4, seconds=0.03, link=1)
    for _ in range(12):  # each on a new connection, to either worker
        page = await shown(front)
        big = page["targets"][0]
        assert (page["workers"], big["estimated"], big["tokens_a_step"]) == (2, 2.0, 2.5)

    def reload(**models):
        front.file.write_text(front.text(models=models))
        front.process.send_signal(signal.SIGHUP)

    reload(big=models["big"], small=models["small"] | {"lend": "off"})
    await gauge(big=0.0, half="NaN")
    reload(big={"urls": stepper.url, "lookup": "on"})
    await gauge(big=1.0, half="NaN")
    await stepper.stop()
    await gauge(big=0.0, half="NaN")
    await stepper.start()
    reload(big={"urls": stepper.url, "lookup": "on", "speculate": 0})
    await gauge(big="NaN", half="NaN")


async def test_history_is_kept_while_nobody_looks(serve, lookalikes, stepper, monkeypatch):
    monkeypatch.setattr(app, "SpeculationManager", SpeculationManager)
    monkeypatch.setattr(history, "SLOT_SECONDS", 0.5)
    monkeypatch.setattr(overview, "MINUTE", history.SLOTS)  # or a pause would outlast it
    tail = await lookalikes()
    models = {"big": {"urls": stepper.url, "drafters": "small"}, "small": {"urls": tail.url}}
    front = await serve(models=models)
    gateway = front.gateway
    await until(lambda: front.metric("spectre_drafting"))
    for arm, seconds in (("plain", 0.03), ("drafts", 0.02)):
        for _ in range(3):
            gateway.metrics.latencies("big", arm).per_token.observe(seconds)
    account = gateway.manager.tail_queues[tail.url].scheduler.budget
    account.native_seconds, account.delay_seconds = 20.0, 1.0
    await stepper.steps(front, 5, tokens=1, seconds=0.02)
    await until(lambda: "steps" in str(gateway.routes._recorder.history.series))

    for _ in range(2):  # looking changes nothing
        page = await shown(front)
        [big], [small] = page["targets"], page["tails"]
        assert (big["measured"], big["plain_streams"], small["slowdown"]) == (1.5, 3, 0.05)
        assert 1.0 in big["series"]["estimated"][:-1]

    await front.reload(models={"big": {"urls": stepper.url}})
    assert math.isnan(await front.metric("spectre_drafting"))
    assert (await shown(front))["others"] == [{"name": "big", "replicas": 1, "healthy": 1}]


async def test_the_status_has_each_pairs_profile(serve, lookalikes, stepper, monkeypatch):
    monkeypatch.setattr(app, "SpeculationManager", SpeculationManager)
    tail = await lookalikes(max_running_requests=8)
    learned = Profile(step_ms={1: 20.0}, call_ms={1: CallTime(1.0, 2.0)}, acceptance=0.7)
    monkeypatch.setattr(target_replica, "measured_profile", lambda _, url: {tail.url: learned}[url])
    models = {"big": {"urls": stepper.url, "drafters": "small"}, "small": {"urls": tail.url}}
    front = await serve(models=models)
    await until(lambda: front.metric("spectre_drafting"))
    [replica] = (await front.ask("/spectre/status")).json["models"]["big"]["replicas"]
    written = msgspec.json.encode(replica["speculation"]["drafters"][0]["profile"])
    named = msgspec.structs.replace(learned, target="big", tail="small", seats=4)
    assert msgspec.json.decode(written, type=Profile) == named
