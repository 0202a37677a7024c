"""A target whose URL is a router's. tests/engine/miniature has the real router and engines."""

import copy
import logging

import pytest
from aiohttp import web

from spectre.engine_patches import protocol
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.runtime import router as listing
from spectre.gateway.runtime import target_group, target_replica
from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.server import app, peers
from tests.proxy.lookalike import Lookalike
from tests.proxy.scripted import until


class Router(Lookalike):
    """Answers as sglang-router 0.3.2 does, until `workers` is None: then it is an engine."""

    def __init__(self):
        super().__init__(plugin=True, model_path="")
        self.workers, self.failure, self.tags = [], None, []

    def lists(self, *decode, prefill=()):
        kinds = {"decode": decode, "prefill": prefill}
        self.workers = [{"url": e.url, "worker_type": kind} for kind in kinds for e in kinds[kind]]

    async def _handle(self, request):
        if self.workers is None:
            return await super()._handle(request)
        self.paths.append(request.path)
        if request.path not in ("/workers", "/generate", "/health"):
            return web.Response(status=404)
        if request.path == "/generate":
            self.tags.append(request.headers.get(protocol.ROUTED_TAG_HEADER))
        if request.path != "/workers":
            return web.json_response({})
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.Response(status=401)
        return web.json_response({"workers": self.workers}, status=self.failure or 200)

    async def asked_again(self):
        count = self.paths.count("/workers")
        await until(lambda: self.paths.count("/workers") > count + 1)


class Decode(Lookalike):
    def __init__(self, plugin=True, **traits):
        super().__init__(plugin, model_path="", **traits)
        self.gateways = []  # of the links that are open

    async def _link(self, request):
        frames, hellos = protocol.gateway_frames(), []
        while not hellos:
            hellos = [*frames.feed(await request.content.readany())]
        self.gateways.append(hellos[0].gateway)
        try:
            return await super()._link(request)
        finally:
            self.gateways.remove(hellos[0].gateway)


@pytest.fixture
async def started():
    servers = []

    async def start(server):
        servers.append(await server.start())
        return server

    yield start
    for server in servers:
        await server.stop()


@pytest.fixture
async def router(started):
    return await started(Router())


@pytest.fixture
def routed(router, serve, monkeypatch):
    monkeypatch.setattr(app, "SpeculationManager", SpeculationManager)
    monkeypatch.setattr(target_group, "LIST_SECONDS", 0.02)
    monkeypatch.setattr(target_replica, "LAST_RETRY", 0.1)
    return lambda **settings: serve(models=models(router, **settings))


def models(router, **settings):
    return {"big": {"urls": router.url, "lookup": "on", **settings}}


async def reaches(front, problem):
    """Returns the router's part of the status."""

    def now():
        return front.gateway.routes.status()["models"]["big"]["replicas"][0]["speculation"]

    await until(lambda: problem in (now()["problem"] or "") if problem else now()["drafting"])
    return now()


async def on_the_page(front):
    return (await front.ask("/spectre/page.json")).json["targets"][0]


async def test_one_tag_is_good_for_each_decode_server(routed, router, started, caplog):
    first, second, prefill = [await started(Decode()) for _ in range(3)]
    router.lists(first, second, prefill=[prefill])
    front = await routed()
    status = await reaches(front, None)
    await front.ask("/generate", {})
    await front.ask("/generate", {}, headers={"x-spectre": "off"})
    tag, none = router.tags
    assert first.gateways == second.gateways == [tag.partition(".")[0]] and none is None
    assert not prefill.paths
    assert {engine["url"] for engine in status["engines"]} == {first.url, second.url}
    assert await front.metric("spectre_link_up") == 2
    assert await front.metric("spectre_drafting") == 1
    assert not await front.metric("spectre_link_failures_total")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_links_follow_the_routers_list(routed, router, started):
    leaves, stays, joins = [await started(Decode()) for _ in range(3)]
    front = await routed()
    await reaches(front, "lists no decode server")
    assert await front.metric("spectre_drafting") == 0
    assert (await on_the_page(front))["state"] == "fault"
    router.lists(leaves, stays)
    await reaches(front, None)
    router.lists(joins, stays)
    await until(lambda: joins.gateways and not leaves.gateways)
    await reaches(front, None)
    assert (stays.links, await front.metric("spectre_link_up")) == (1, 2)


async def test_reloads_keep_the_links_and_speculate_0_stops_tags(routed, router, started):
    first, second = await started(Decode()), await started(Decode())
    router.lists(first)
    front = await routed()
    await reaches(front, None)
    await front.reload(models=models(router, speculate=0))
    router.lists(first, second)
    await until(lambda: second.gateways)
    status = await reaches(front, "speculate is 0")
    assert [engine["problem"] for engine in status["engines"]] == [status["problem"]] * 2
    await front.ask("/generate", {})
    await front.reload(models=models(router))
    await reaches(front, None)
    assert (router.tags, first.links, second.links) == ([None], 1, 1)
    await front.reload(models={"big": {"urls": router.url}})
    await until(lambda: not first.gateways and not second.gateways)


async def test_an_engine_without_the_plugin_is_named(routed, router, started):
    good, stock = await started(Decode()), await started(Decode(plugin=False))
    router.lists(good, stock)
    front = await routed()
    status = await reaches(front, f"{stock.url}: it has no /verify_tokens")
    await until(lambda: good.gateways)
    await router.asked_again()
    assert not status["drafting"] and not status["linked"]
    assert "/workers" not in stock.paths  # only a URL of the config may name further addresses
    assert await front.metric("spectre_drafting") == 0
    await until(lambda: any(each.drafting for each in front.gateway.manager.target_replicas))
    page = await on_the_page(front)
    assert page["headline"] == "Only 1 of 2 replicas can get drafts"
    assert {(row["replica"], row["linked"]) for row in page["sources"]} == {
        (good.url, True),
        (stock.url, False),
    }


@pytest.mark.parametrize("failure", [401, 503])
async def test_links_outlast_a_list_that_fails(routed, router, started, failure):
    router.lists(decode := await started(Decode()))
    front = await routed()
    await reaches(front, None)
    router.failure = failure
    await reaches(front, f"the router's /workers answered {failure}")
    assert f"/workers answered {failure}" in (await on_the_page(front))["reasons"][0]
    router.failure = None
    await reaches(front, None)
    assert decode.links == 1


async def test_a_router_may_start_late_and_give_way_to_an_engine(routed, router, started):
    router.lists(decode := await started(Decode()))
    router.failure = 503
    front = await routed()
    await reaches(front, "it has no /verify_tokens")
    router.failure = None
    await reaches(front, None)
    router.workers = None
    await until(lambda: router.links and not decode.gateways)
    assert (await reaches(front, None))["engines"] is None


async def test_the_models_key_opens_the_list_and_the_links(routed, router, started):
    router.key = "secret"
    router.lists(decode := await started(Decode(key="secret")))
    front = await routed()
    await reaches(front, "/workers answered 401: set this model's key")
    assert not decode.paths
    await front.reload(models=models(router, key="secret"))
    await reaches(front, None)


async def test_the_status_sums_each_engine_over_workers(routed, router, started):
    router.lists(await started(Decode()), await started(Decode()))
    front = await routed()
    await reaches(front, None)
    total = front.gateway.routes.status()
    other = copy.deepcopy(total)
    ours, theirs = (each["models"]["big"]["replicas"][0]["speculation"] for each in (total, other))
    ours["sequences"] = ours["engines"][0]["sequences"] = 1
    theirs["sequences"] = theirs["engines"][0]["sequences"] = 2
    theirs["engines"][1] |= {"linked": False, "problem": "cut off"}
    peers.add(total, other)
    summed = total["models"]["big"]["replicas"][0]["speculation"]
    shown = [(each["sequences"], each["linked"], each["problem"]) for each in summed["engines"]]
    assert (summed["sequences"], shown) == (3, [(3, True, None), (0, False, "cut off")])


def chosen(router, *urls, models=None):
    workers = [
        listing.Worker(url, "regular", models[at] if models else "m") for at, url in enumerate(urls)
    ]
    found = listing.choose(workers, Endpoint(router), "big")
    return [endpoint.url for endpoint in found.decoding], found.problem


def test_the_ranks_of_one_engine_get_one_link():
    assert chosen("http://router:1", "http://a:1@0", "http://a:1@1") == (["http://a:1"], None)


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("http://b:1", "reached with TLS"),
        ("grpc://b:1", "not an http or https URL"),
        ("https://user:word@b:1", "not an http or https URL"),
        ("https://127.0.0.1:1", "the router's own host"),
        ("https://[::ffff:127.0.0.1]:1", "the router's own host"),
        ("https://0.0.0.0:1", "the router's own host"),
        ("https://localhost:1", "the router's own host"),
    ],
)
def test_some_addresses_get_no_key(url, why):
    urls, problem = chosen("https://router:1", "https://a:1", url)
    assert urls == ["https://a:1"] and why in problem and "word" not in problem


def test_other_models_engines_get_no_key():
    urls = "http://router:1", "http://a:1", "http://b:1"
    assert chosen(*urls, models=["other", "big"]) == (["http://b:1"], None)
    assert chosen(*urls, models=["other", "third"]) == (
        [],
        "the router has several models, and none is named 'big'",
    )


def test_a_prefill_server_may_name_the_model_differently():
    workers = [
        listing.Worker(f"http://{kind}:1", kind, f"/{kind}") for kind in ("prefill", "decode")
    ]
    found = listing.choose(workers, Endpoint("http://router:1"), "big")
    assert found == listing.Listing((Endpoint("http://decode:1"),), (Endpoint("http://prefill:1"),))


def test_the_list_is_bounded_whatever_its_order():
    urls = [f"http://engine-{number}:1" for number in range(listing.MAX_ENGINES + 1)]
    kept, problem = chosen("http://router:1", *urls)
    assert len(kept) == listing.MAX_ENGINES and "257 engines" in problem
    assert chosen("http://router:1", *reversed(urls))[0] == kept
