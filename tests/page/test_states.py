"""The status and the page say all that the gateway knows of a fault, in its own words."""

import json
import re
from typing import get_args

import pytest

from benchmarks.harness.servers import free_port
from spectre.gateway.page import advice
from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.server import app
from spectre.gateway.shadow import limits
from spectre.gateway.speculation import reasons
from tests.page.test_gateway import shown
from tests.proxy.scripted import until

LIBRARY_TEXT = re.compile(r"Cannot connect|ssl:|Errno|Connect call|Server disconnected|Error\b")


async def test_the_page_tells_a_shutdown_from_engines_that_are_down(serve, engine):
    gone = f"http://127.0.0.1:{free_port()}"
    cause = f"{gone}: the engine is not healthy (connection refused)"
    front = await serve(wait=False, models={"lost": {"urls": gone}})

    async def warns(*warnings):
        async def there():
            return (await shown(front))["warnings"] == [*warnings]

        await until(there)

    await warns("Not ready: no engine is healthy.", f"No engine of lost is healthy. {cause}")
    assert (await front.ask("/spectre/status")).json["problem"] == "no engine is healthy"

    await front.reload(models={"lost": {"urls": gone}, "half": {"urls": [engine.url, gone]}})
    await warns(f"No engine of lost is healthy. {cause}")
    assert (await shown(front))["others"][1]["faults"] == [cause]

    await front.reload(models={"fine": {"urls": engine.url}})
    front.gateway.proxy.draining = True
    await warns("Not ready: the gateway is shutting down.")


@pytest.mark.parametrize("shadow", [0, 1])
@pytest.mark.parametrize("down", ["big", "small"])
async def test_no_librarys_text_is_shown_for_a_server_that_is_down(
    serve, lookalikes, monkeypatch, shadow, down
):
    monkeypatch.setattr(app, "SpeculationManager", SpeculationManager)
    started = await lookalikes(plugin=True, model_path=""), await lookalikes(model_path="")
    urls = {"big": started[0].url, "small": started[1].url}
    urls[down] = f"http://127.0.0.1:{free_port()}"
    big = {"urls": urls["big"], "drafters": "small", "shadow": shadow}
    front = await serve(wait=False, models={"big": big, "small": {"urls": urls["small"]}})

    async def named():
        model = (await front.ask("/spectre/status")).json["models"]["big"]
        part = model["shadow"][0] if shadow else model["replicas"][0]["speculation"]
        return (part["problem"] or "").endswith("cannot be reached: connection refused")

    await until(named)
    for route in ("status", "page.json"):
        assert not LIBRARY_TEXT.search(json.dumps((await front.ask(f"/spectre/{route}")).json))
    assert (await shown(front))["targets"][0]["state"] in ("warning", "fault")


def test_every_reason_has_advice():
    assert tuple(advice.WITHOUT_DRAFTS) == get_args(reasons.Reason)
    assert tuple(advice.SKIPPED) == get_args(limits.Reason)
