"""The guards against every route and header of each engine."""

import re

import pytest

from spectre.gateway.engines.base import DRAFT_PRIORITY
from tests.proxy import engine_lists
from tests.proxy.engine_lists import ENGINES, declared_routes, routes, sglang_source
from tests.proxy.test_access import CLIENT, SPELLINGS, keys

LENT = ["Bearer engine-key"]
CLOSED = (403, "route_closed")
each_engine = pytest.mark.parametrize("name", ENGINES)


@pytest.fixture
def keyed(serve, engine):
    def start(**settings):
        models = {"big": {"urls": engine.url, "key": "engine-key"}}
        return serve(models=models, client_keys="client-key", **settings)

    return start


async def status(front, method, path, headers=CLIENT):
    body = None if method in ("GET", "HEAD") else {}
    connection = await front.begin(path, body, headers, method)
    try:
        return (await connection.head()).status
    finally:
        connection.close()


def test_the_list_has_every_route_of_the_installed_sglang():
    """One that fails this is new: read what it does, and add it to engines/sglang.yaml."""
    sources = sglang_source("entrypoints/**/*.py")
    served = [text for text in sources if re.search(r"^ *@(app|router)\.", text, re.M)]
    # The bootstrap server has a port of its own.
    served = [text for text in served if "class EngineInfoBootstrapServer" not in text]
    declared = dict(route for text in served for route in declared_routes(text))
    implicit = {"/metrics", "/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc"}
    assert set(declared) == {r for r in routes("sglang") if r.template not in implicit}
    admin = {route for route, marked in declared.items() if marked}
    assert len(admin) > 40 and admin <= set(routes("sglang", "closed", "pool"))


def test_the_list_has_every_header_that_the_installed_sglang_reads():
    folders = "entrypoints/*.py", "entrypoints/[!s]*/*.py", "observability/*.py"
    source = "".join(sglang_source(*folders, "managers/tokenizer_*.py")).lower()
    read = set(re.findall(r'"(x-[a-z-]+)"', source))
    read -= {"x-accel-buffering", "x-body-compressed"}  # an answer's; a body's encoding
    listed = {
        name for kind in ("priority", "other") for name in engine_lists.headers("sglang", kind)
    }
    assert read == {name for name in listed if name.startswith("x-")}


@each_engine
async def test_the_key_is_lent_on_inference_and_harmless_reads_alone(keyed, engine, name):
    front = await keyed()
    for treatment, expected in (("lent", LENT), ("own_key", [])):
        for route in routes(name, treatment):
            assert await status(front, route.method, route.path) == 200, route
            assert keys(engine.seen.pop()) == expected, route
    for route in routes(name, "assembled"):
        assert await status(front, route.method, route.path.replace("id-1", "big")) == 200
    assert not engine.seen


@each_engine
async def test_admin_routes_are_closed_however_they_are_spelt(front, engine, name):
    for route in routes(name, "closed", "pool"):
        path, mark, query = route.path[1:].partition("?")
        escaped = "".join(f"%{ord(letter):02X}" for letter in path)
        wide = "".join(f"%u{ord(letter):04x}" for letter in path)
        words = path.upper(), escaped, wide, escaped.replace("%", "%25"), path.replace("/", "/.//")
        spellings = [f"/{word}" for word in words]
        spellings += [each.format(path) for each in SPELLINGS if not (query and "?" in each)]
        for spelling in spellings:
            # sglang-router and llama.cpp's /predict take no prefix, and those words are common.
            if spelling.startswith("/root/") and re.match("workers|wasm|ha/|predict", path):
                continue
            got = await status(front, route.method, spelling + mark + query, {})
            assert got == (400 if ".." in spelling or "%2e" in spelling else 403), (route, spelling)
    assert not engine.seen


@each_engine
async def test_an_opened_route_gets_no_key_and_reaches_a_pool_if_it_acts_on_one(
    serve, engines, name
):
    pool = [await engines("a"), await engines("b")]
    admin = routes(name, "closed", "pool")
    paths = {route.path.partition("?")[0] for route in admin}
    paths = {re.sub(r"^(/api/blobs|/adapters|/workers)/id-1", r"\1", path) for path in paths}
    models = {"big": {"urls": [each.url for each in pool], "key": "engine-key"}}
    front = await serve(models=models, client_keys="client-key", open_routes=sorted(paths))
    for route in admin:
        assert await status(front, route.method, route.path) == 200, route
        seen = [each.seen.pop() for each in pool if each.seen]
        assert len(seen) == (2 if route in routes(name, "pool") else 1), route
        for message in seen:
            assert message.line.decode() == f"{route.method} {route.path} HTTP/1.1"
            assert keys(message) == []


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/v2/next_years_admin_route"),
        ("GET", "/next_years_secrets"),
        ("POST", "/version"),
        ("DELETE", "/api/tags"),
        ("DELETE", "/v1/models/big"),
        ("POST", "/v1/responses/new_subroute"),
        ("POST", "/v2/models/big/infer"),
        ("POST", "/v1/completions/more"),
        ("POST", "/prefix/v1/completions"),
        ("GET", "/_app/immutable/workers/a.js"),
    ],
)
async def test_an_unknown_route_passes_with_the_clients_own_credentials(
    keyed, engine, method, path
):
    front = await keyed()
    own = {"x-api-key": "client-key", "Authorization": "Bearer own"}
    assert [await status(front, method, path, headers) for headers in (CLIENT, own)] == [200, 200]
    assert [keys(seen) for seen in engine.seen] == [[], ["Bearer own"]]


async def test_open_routes_lends_the_key_on_an_unknown_route_and_beneath_it(keyed, engine):
    front = await keyed(open_routes=["/v1/files", "/server_info", "/slots"])
    for path in ("/v1/files", "/v1/files/f1?x=1", "/v1/filesystem", "/server_info"):
        await front.ask(path, headers=CLIENT)
    assert [keys(seen) for seen in engine.seen] == [LENT, LENT, [], []]
    for path in ("/v1/files/flush_cache", "/slots/0"):
        assert (await front.ask(path, {}, CLIENT)).error == CLOSED


async def test_an_opened_admin_route_lends_no_key_beneath_it(keyed, engine):
    front = await keyed(open_routes=["/v1/tokenizers"])
    await front.ask("/v1/tokenizers/x", headers=CLIENT)
    assert keys(engine.seen[0]) == []


async def test_spellings_that_an_engine_takes_for_inference_keep_the_key(keyed, engine):
    front = await keyed()
    for path in ("/v1/completions/", "/v1/%63ompletions", "/v1/models/", "/models?model=reload"):
        await front.ask(path, headers=CLIENT)
        assert keys(engine.seen.pop()) == LENT, path


async def test_a_method_decides_only_where_the_route_also_reads(front, engine):
    preflight = {"Access-Control-Request-Method": "GET"}
    for path in ("/models", "/props", "/load"):
        assert await status(front, "GET", path) == 200
        assert (await front.ask(path, headers=preflight, method="OPTIONS")).status == 200
        for method in ("POST", "PUT", "PATCH", "DELETE"):
            assert await status(front, method, path) == 403
    for query in ("a=1&reload=x", "%72eload=1", "%u0072eload=1"):
        assert (await front.ask(f"/models?{query}")).error == CLOSED


async def test_a_path_has_a_limit_that_an_ordinary_query_does_not(front):
    assert (await front.ask("/a;b" * 1024)).status == 200
    assert (await front.ask("/a;b" * 1025)).error == (400, "invalid_path")
    assert (await front.ask("/generate?" + "a" * 50_000)).status == 200


async def test_no_header_of_any_engine_claims_a_drafts_priority(serve, pair, engine, tail):
    front = await serve(models=pair)
    top, body = DRAFT_PRIORITY, {"model": "small", "priority": 0}
    names = [header for name in ENGINES for header in engine_lists.headers(name, "priority")]
    assert len(names) >= 2
    # Python's int() takes all of these from a header, which it reads as Latin-1.
    claims = (top, -top, f"+{top}", f"-{top:_}", f"\xa0-{top}", f"-000{top}\x85", 1 << 62)
    for header in (*names, "x-next-engine-priority"):
        for claim in claims:
            for lines in ([(header.title(), claim)], [(header, 0), (header, claim), (header, 0)]):
                got = await front.ask(body=body, headers=lines)
                assert got.error == (400, "invalid_priority"), lines
    got = await front.ask(f"/v1/completions?priority={top}", body)
    assert got.error == (400, "invalid_priority")
    assert not tail.seen
    for header in names:
        assert (await front.ask(body=body, headers={header: "high"})).status == 400
        assert (await front.ask(body=body, headers={header: 1 - top})).status == 200
        assert (await front.ask(body={"model": "big"}, headers={header: top})).status == 200
        assert (tail.seen[-1].get(header), engine.seen[-1].get(header)) == (f"{1 - top}", f"{top}")


async def test_every_other_header_reaches_a_tail_unchanged(serve, pair, tail):
    front = await serve(models=pair)
    names = {header for name in ENGINES for header in engine_lists.headers(name, "other")}
    sent = dict.fromkeys(names, str(DRAFT_PRIORITY)) | {"priority": "u=1, i", "x-priority": "high"}
    assert (await front.ask(body={"model": "small"}, headers=sent)).status == 200
    assert {name: tail.seen[0].get(name) for name in sent} == sent
