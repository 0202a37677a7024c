"""What the proxy tells speculation about a request: its attempts, prediction and tenant."""

import pytest

from spectre.gateway.proxy.balance import Balancer
from spectre.gateway.proxy.fleet import Service
from spectre.gateway.proxy.hooks import NO_HINTS, RequestHints
from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.server import app


async def hints_of(front, body, **headers):
    assert (await front.ask(body=body, headers=headers)).status == 200
    await front.idle()
    assert not front.gateway.manager.open_attempts
    return front.gateway.manager.attempts[-1][1]


@pytest.mark.parametrize(
    ("content", "hints"),
    [
        ("né 🙂", RequestHints("né 🙂")),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], RequestHints("ab")),
        (7, NO_HINTS),
        ("x" * (1 << 19), NO_HINTS),
    ],
    ids=["text", "parts", "malformed", "too long"],
)
async def test_a_prediction_is_a_hint_and_a_bad_one_passes(serve, pair, content, hints):
    body = {"prediction": {"type": "content", "content": content}}
    assert await hints_of(await serve(models=pair), body) == hints


async def test_a_tenant_is_a_key_and_only_where_the_operator_asks(serve, pair):
    front = await serve(models=pair)
    assert await hints_of(front, {}, Authorization="Bearer one") == NO_HINTS
    pair["big"]["lookup"] = "tenant"
    await front.reload(models=pair)
    keys = "Bearer one", "Bearer one", "Bearer two"
    one, again, two = [await hints_of(front, {}, Authorization=key) for key in keys]
    assert one == again != two
    assert b"one" not in one.tenant


async def test_a_retry_is_an_attempt_of_its_own(serve, pair, engine, engines, monkeypatch):
    gone = await engines()
    gone.stop()
    monkeypatch.setattr(Service, "usable", lambda service: [*service.replicas])
    monkeypatch.setattr(Balancer, "choose", lambda _, replicas, prefix: replicas[0])
    pair["big"]["urls"] = [gone.url, engine.url]
    front = await serve(wait=False, models=pair)
    await hints_of(front, {})
    assert [url for url, _ in front.gateway.manager.attempts] == [gone.url, engine.url]


async def test_an_attempt_can_be_both_tagged_and_native(serve, lookalikes, monkeypatch):
    monkeypatch.setattr(app, "SpeculationManager", SpeculationManager)
    big, mid, small = [(await lookalikes(model_path="")).url for _ in range(3)]
    models = {
        "big": {"urls": big, "drafters": "small"},
        "mid": {"urls": mid},
        "also": {"urls": small, "lookup": "on"},
        "small": {"urls": small},
    }
    manager = (await serve(models=models)).gateway.manager
    assert manager.begin_attempt("mid", mid, NO_HINTS) is None
    assert manager.begin_attempt("big", big, None) is None

    attempt = manager.begin_attempt("also", small, RequestHints("text"))
    requests = manager.target_groups["also", small].requests
    assert requests.announced(attempt.tag) == RequestHints("text")
    assert manager.tail_queues[small].status()["native_requests"] == 1
    for on_end in attempt.on_end:
        on_end()
    assert requests.announced(attempt.tag) == NO_HINTS
    assert manager.tail_queues[small].status()["native_requests"] == 0
