import json
import socket
from types import SimpleNamespace

import pytest

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.proxy import balance, fleet
from spectre.gateway.proxy.resolve import resolve
from spectre.gateway.proxy.routes import GENERATION
from tests.proxy.scripted import END, STREAM, answer, chunk, until


async def who(front, body=None, path="/v1/chat/completions", **options):
    return (await front.ask(path, body, **options)).json["from"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b'{"model": "small"}', "tail"),
        (b'{"model": "lora-a"}', "tail"),
        (b'{"model": "small:adapter"}', "tail"),
        (b'{"model": "org/tail"}', "tail"),
        (b'{"mod\\u0065l": "sm\\u0061ll"}', "tail"),
        (b'{"model": "big", "model": "small"}', "tail"),
        (b'{"top_p": NaN, "model": "small"}', "tail"),
        (b'{"prompt": "\\ud83d", "model": "small"}', "tail"),
        (b'\xef\xbb\xbf{"model": "small"}', "tail"),
        ('{"model": "small"}'.encode("utf-16"), "tail"),
        (b'{"messages": [{"model": "small"}]}', "engine"),
        (b'{"model": "unheard-of"}', "engine"),
        (b'{"model": null}', "engine"),
        (b'{"model": ["small"]}', "engine"),
        (b'["small"]', "engine"),
        (b'{"model": "small", "messages": [', "tail"),
    ],
    ids=range(16),
)
async def test_the_body_names_the_model(serve, pair, body, expected):
    pair["small"]["aliases"] = "lora-a"
    assert await who(await serve(models=pair), body) == expected


@pytest.mark.parametrize("order", [1, -1])
async def test_a_form_names_the_model_before_or_after_its_file(serve, pair, tail, order):
    parts = [
        b'Content-Disposition: form-data; name="model"\r\nContent-Type: text/plain\r\n\r\nsmall',
        b'Content-Disposition: form-data; name="file"; filename="model"\r\n\r\n' + bytes(1 << 20),
    ]
    body = b"".join(b"--X\r\n%b\r\n" % part for part in parts[::order]) + b"--X--\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=X"}
    await who(await serve(models=pair), body, "/v1/audio/transcriptions", headers=headers)
    assert tail.seen[0].body == body


async def test_no_name_goes_to_the_first_and_an_unknown_one_to_the_default(serve, engine, tail):
    models = {"a": {"urls": engine.url}, "b": {"urls": tail.url}}
    front = await serve(models=models)
    assert await who(front, {}) == "engine"
    assert (await front.ask(body={"model": "c"})).error == (404, "model_not_found")
    await front.reload(models=models, default="b")
    assert [await who(front, body) for body in ({}, {"model": "c"})] == ["engine", "tail"]


async def test_a_urls_path_goes_before_the_clients(serve, engine):
    front = await serve(models={"big": {"urls": f"{engine.url}/team/v1/"}})
    await front.ask("/v1/completions?x=1", {})
    await front.ask("http://front/generate?y=2", {})
    assert [seen.target for seen in engine.seen] == [
        "/team/v1/completions?x=1",
        "/team/generate?y=2",
    ]


async def test_v1_models_lists_every_name_with_the_engines_facts(serve, pair, engine, tail):
    cards = [{"id": "org/engine", "max_model_len": 8192}, {"id": "sql", "parent": "org/engine"}]
    engine.routes["/v1/models"] = answer({"data": cards})
    pair["big"]["aliases"] = "team/chat"
    front = await serve(models=pair)
    tail.stop()
    listed = (await front.ask("/v1/models")).json["data"]
    assert [(card["id"], card.get("max_model_len")) for card in listed] == [
        ("big", 8192),
        ("team/chat", 8192),
        ("small", None),
        ("sql", None),
    ]
    for name in ("team%2Fchat", "org/engine"):
        assert (await front.ask(f"/v1/models/{name}")).json["max_model_len"] == 8192
    assert (await front.ask("/v1/models/nope")).error == (404, "model_not_found")


async def test_every_generation_route_of_a_target_is_tagged_and_no_other(serve, pair, engine, tail):
    front = await serve(models=pair)
    for path in (*GENERATION, "/v1/embeddings", "/v1/messages/count_tokens"):
        await front.ask(path, {})
        await front.ask(path, {"model": "small"})
    assert [seen.target for seen in engine.seen if seen.get("x-spectre-tag")] == [*GENERATION]
    assert not any(seen.get("x-spectre-tag") for seen in tail.seen)


async def test_a_client_can_turn_drafts_off(serve, pair, engine):
    front = await serve(models=pair)
    await front.ask(body={}, headers={"X-Spectre": "OFF"})
    assert engine.seen[0].get("x-spectre-tag") is None
    assert (await front.ask(body={}, headers={"x-spectre": "0"})).error == (400, "invalid_header")


async def test_speculate_splits_requests_into_arms_and_0_pauses(serve, pair, engine, monkeypatch):
    draws = iter(n / 20 for n in range(20))
    monkeypatch.setattr(
        "spectre.gateway.proxy.handler.random", SimpleNamespace(random=draws.__next__)
    )
    pair["big"]["speculate"] = "25%"
    front = await serve(models=pair)
    for _ in range(20):
        await front.ask(body={})
    assert sum(bool(seen.get("x-spectre-tag")) for seen in engine.seen) == 5
    count = "spectre_e2e_request_latency_seconds_count"
    assert [await front.metric(count, arm=arm) for arm in ("drafts", "plain")] == [5, 15]
    [before] = front.gateway.manager.targets
    pair["big"]["speculate"] = 0
    await front.reload(models=pair)
    [after] = front.gateway.manager.targets
    assert (before.paused, after.paused, after.endpoint) == (False, True, before.endpoint)


@pytest.fixture
async def trio(engines):
    return {name: await engines(name) for name in "abc"}


def over(trio):
    return {"big": {"urls": [each.url for each in trio.values()]}}


async def test_requests_go_to_the_least_loaded_replica(serve, trio):
    front = await serve(models=over(trio))
    for each in trio.values():
        each.reply = None
    for _ in range(12):
        await front.begin(body={})
    await until(lambda: sum(len(each.seen) for each in trio.values()) == 12)
    assert [len(each.seen) for each in trio.values()] == [4, 4, 4]


async def test_each_conversation_stays_on_one_replica(serve, trio):
    front = await serve(models=over(trio))
    homes = []
    for topic in range(30):
        messages, visited = [], set()
        for turn in range(4):
            messages.append({"role": "user", "content": f"Topic {topic}, turn {turn}. " * 5})
            visited.add(await who(front, {"seed": turn, "messages": messages}))
        assert len(visited) == 1
        homes += visited
    assert len(set(homes)) > 1


def fakes(*loads):
    return [SimpleNamespace(in_flight=n, endpoint=Endpoint(f"u{i}")) for i, n in enumerate(loads)]


def test_the_longest_shared_prefix_wins_until_its_replica_is_too_busy():
    balancer, replicas = balance.Balancer(), fakes(0, 9)
    system = b"s" * 500
    assert balancer.choose(replicas, system + b"a" * 500) is replicas[0]
    replicas[0].in_flight = 20
    assert balancer.choose(replicas, system + b"b" * 500) is replicas[1]
    replicas[0].in_flight = 11
    assert balancer.choose(replicas, system + b"a" * 900) is replicas[0]
    replicas[0].in_flight = 8
    assert balancer.choose(replicas, system + b"b" * 900) is replicas[1]


def test_the_table_of_prefixes_is_bounded(monkeypatch):
    monkeypatch.setattr(balance, "_MAX_PREFIXES", 50)
    balancer = balance.Balancer()
    for number in range(100):
        balancer.choose(fakes(0, 0), b"%d" % number * 500)
    assert len(balancer._replica_of) == 50


@pytest.mark.parametrize("stream", [False, True])
async def test_follow_ups_reach_the_replica_that_has_the_response(serve, trio, engine, stream):
    for name, each in trio.items():
        body = json.dumps({"id": f"resp_{name}", "from": name}).encode()
        each.reply = STREAM + chunk(body[:5]) + chunk(body[5:]) + END if stream else answer(body)
        each.routes[f"/v1/responses/resp_{name}"] = answer()
    models = {"first": {"urls": engine.url}} | over(trio)
    front = await serve(models=models)
    home = await who(front, {"model": "big"}, "/v1/responses")

    async def follow(gateway):
        path, body = f"/v1/responses/resp_{home}", {"previous_response_id": f"resp_{home}"}
        for _ in range(5):
            assert await who(gateway, None, path) == home
            assert await who(gateway, b"", f"{path}/cancel") == home
            assert await who(gateway, body | {"model": "big"}, "/v1/responses") == home

    await follow(front)
    assert not [probe for probe in trio[home].probes if "resp_" in probe.target]
    await follow(await serve(models=models))  # one that never saw the id
    assert await who(front, None, "/v1/responses/resp_unknown") == "engine"


async def test_a_name_is_its_addresses_and_is_resolved_again(serve, engines, monkeypatch):
    one = await engines("one")
    two = await engines("two", host="127.0.0.2", port=one.port)
    records = []

    async def lookup(host):
        assert host == "pods.test"
        if not records:
            raise socket.gaierror("no such name")
        return tuple(records)

    monkeypatch.setattr(fleet, "resolve", lookup)
    monkeypatch.setattr(fleet, "RESOLVE_SECONDS", 0.01)
    front = await serve(models={"big": {"urls": f"http://pods.test:{one.port}"}})
    assert (await front.ask(body={})).error == (503, "engine_unavailable")
    unresolved = (await front.ask("/spectre/status")).json["unresolved"]
    assert unresolved == {"pods.test": "its name has no address"}

    async def serving(*addresses):
        records[:] = addresses
        await until(lambda: len(front.replicas()) == len(addresses))
        await front.healthy()
        return {await who(front, {}) for _ in range(30)}

    assert await serving("127.0.0.1", "127.0.0.2") == {"one", "two"}
    kept = front.replicas()[1]
    assert await serving("127.0.0.2") == {"two"}
    records.clear()
    await until(lambda: front.gateway.fleet.unresolved)
    assert front.replicas() == [kept]
    assert two.seen[0].get("host") == f"pods.test:{one.port}"


async def test_localhost_is_one_replica():
    assert await resolve("localhost") == ("127.0.0.1",)


async def test_a_tail_under_another_spelling_is_guarded_too(serve, pair, tail):
    front = await serve(models=pair | {"other": {"urls": f"http://localhost:{tail.port}"}})
    await until(lambda: front.replicas("other"))
    got = await front.ask(body={"model": "other", "priority": 1 << 30})
    assert got.error == (400, "invalid_priority")
