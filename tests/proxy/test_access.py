import gzip
import ssl

import pytest
import trustme

from spectre.gateway.engines.base import DRAFT_PRIORITY
from tests.proxy.scripted import answer, until

CLIENT = {"Authorization": "Bearer client-key"}
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}


def keys(message):
    return message.all("authorization") + message.all("x-api-key")


@pytest.fixture
async def guarded(serve, pair):
    pair["big"]["key"] = "engine-key"
    return await serve(models=pair, client_keys=["other", "client-key"], open_routes="/flush_cache")


async def test_no_route_skips_authentication(guarded, engine):
    paths = ["/v1/chat/completions", "/v1/models", "/v1/responses/r", "/health", "/metrics", "/"]
    paths += ["/flush_cache", "/spectre/status", "/spectre/metrics", "/spectre/live/../status"]
    wrong = [
        "Bearer client-ke",
        "Bearer engine-key",
        "Basic client-key",
        "client-key",
        "Bearer \xe9",
    ]
    for path in paths:
        for headers in [{}, UPGRADE, *({"Authorization": value} for value in wrong)]:
            assert (await guarded.ask(path, headers=headers)).error == (401, "invalid_api_key")
        assert (await guarded.ask(path, method="OPTIONS")).status == 401
    assert not engine.seen
    for path in ("/spectre/live", "/spectre/ready"):
        assert (await guarded.ask(path)).status == 200
    assert (await guarded.ask("/spectre/status", headers=CLIENT)).status == 200


@pytest.mark.parametrize("headers", [CLIENT, {"x-api-key": "client-key"}])
async def test_the_clients_key_reaches_no_engine(guarded, engine, tail, headers):
    for model in ("big", "small"):
        assert (await guarded.ask(body={"model": model}, headers=headers)).status == 200
    assert (keys(engine.seen[0]), keys(tail.seen[0])) == (["Bearer engine-key"], [])


async def test_without_client_keys_the_engine_decides(serve, engine):
    def check(seen):
        return answer(b'{"data": []}', 200 if keys(seen) == ["Bearer engine-key"] else 401)

    engine.reply = engine.routes["/v1/models"] = check
    front = await serve(models={"big": {"urls": engine.url, "key": "engine-key"}})
    for path in ("/generate", "/v1/models"):
        for key, status in ((None, 401), ("wrong", 401), ("engine-key", 200)):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            assert (await front.ask(path, headers=headers)).status == status


async def test_the_engines_key_is_not_lent_where_it_would_open_or_show_more(guarded, engine):
    await guarded.ask("/flush_cache", b"", CLIENT)
    await guarded.ask("/server_info", headers=CLIENT)
    await guarded.ask("/get_server%5Finfo", headers=CLIENT)
    await guarded.ask("/", method="TRACE", headers=CLIENT)
    await guarded.ask(method="OPTIONS", headers={"Access-Control-Request-Method": "POST"})
    await guarded.ask("/flush_cache", b"", {"x-api-key": "client-key", "Authorization": "Bearer a"})
    assert [keys(seen) for seen in engine.seen] == [[], [], [], [], [], ["Bearer a"]]
    assert (await guarded.ask("/start_profile", b"", CLIENT)).error == (403, "route_closed")


SPELLINGS = [
    *("/{}", "/{}/", "//{}", "/./{}", "/v1/../{}", "/v1/%2e%2e/{}", "/{}?x=1", "/{};x", "/{}#x"),
    *("/{}%0A", "/{}%00", "/{}%20", "/%2F{}", "/\\{}", "/root/{}", "http://front/{}"),
    *("/v1/models/../../{}", "/v1/responses/..%2f..%2f{}"),
]


@pytest.mark.parametrize("name", ["verify_tokens", "flush_cache"])
async def test_closed_routes_stay_closed_however_they_are_spelt(front, engine, name):
    once = "".join(f"%{ord(letter):02x}" for letter in name)
    for word in (
        name,
        name.upper(),
        once,
        once.replace("%", "%25"),
        once.replace("%", "%25252525"),
    ):
        for spelling in SPELLINGS:
            for options in ({"body": {}}, {"headers": UPGRADE}):
                got = await front.ask(spelling.format(word), **options)
                assert got.error in [(403, "route_closed"), (400, "invalid_path")]
    assert not engine.seen


async def test_a_client_cannot_forge_a_tag(serve, pair, engine):
    front = await serve(models=pair)
    forged = [("X-Spectre-Tag", "gateway.7"), ("x-spectre-tag", "gateway.8")]
    forged += [("X-Request-Id-Spectre", "gateway.9"), ("X-Request-Id", "mine")]
    await front.ask(body={}, headers=[*forged, ("Connection", "x-spectre-tag")])
    await front.ask(body={}, headers=[*forged, ("x-spectre", "off")])
    for name in ("x-spectre-tag", "x-request-id-spectre"):
        assert [seen.all(name) for seen in engine.seen] == [["gateway.1"], []]
    assert [seen.all("x-request-id") for seen in engine.seen] == [["mine"], ["mine"]]


async def test_a_client_cannot_claim_a_drafts_priority_on_a_tail(serve, pair, engine, tail):
    front = await serve(models=pair)
    top = DRAFT_PRIORITY
    claims = [
        f'"priority": {value}' for value in (top, -top, "1e30", "Infinity", f'" {top:_}"', [top])
    ]
    claims += [f'"priority": "{"0" * 5000}{top}"', f'"prio\\u0072ity": {top}']
    claims += [f'"priority": 0, "priority": {top}', f'"a": NaN, "priority": {top}']
    claims += [
        f'"parameters": {{"priority": {top}}}',
        f'"parameters": {{"priority": {top}, "a": NaN}}',
    ]
    path = "/generate?model=small"
    for claim in claims:
        for encoding in ("utf-8", "utf-8-sig", "utf-16-le", "utf-32"):
            for padding in ("", " " * 5000):
                body = f"{padding}{{{claim}}}".encode(encoding)
                assert (await front.ask(path, body)).status == 400, claim
    claim = f'{{"priority": {top}}}'.encode()
    for body, headers in [
        (b"{}", [("X-Override-Priority", top), ("x-override-priority", 1)]),
        (b"packed", {"x-body-compressed": "zstd"}),
        (gzip.compress(claim), {"Content-Encoding": "gzip"}),
        (claim, {"Content-Encoding": "br"}),
        (claim, {"Content-Type": "multipart/form-data; boundary=X"}),
        (claim[:-1] + b', "a": NaN, "b": "%b"}' % (b"x" * (5 << 20)), {}),
    ]:
        assert (await front.ask(path, body, headers)).status == 400
    assert (await front.ask(path, claim)).error == (400, "invalid_priority")
    assert not tail.seen
    assert (await front.ask(path, {"priority": top - 1})).status == 200
    assert (await front.ask(body={"model": "big", "priority": top})).status == 200


async def test_status_and_metrics_can_move_to_their_own_listener(serve, engine):
    front = await serve(models={"big": {"urls": engine.url}}, status_listen=9, client_keys="k")
    for path in ("/spectre/status", "/spectre/metrics"):
        assert (await front.ask(path, headers={"x-api-key": "k"})).status == 404
        assert (await front.status.ask(path)).status == 200
    assert (await front.ask("/spectre/ready")).status == 200
    assert (await front.status.ask("/v1/models")).status == 404
    assert (await front.status.ask("/spectre/live", {})).error == (405, "method_not_allowed")


async def test_tls_to_an_engine_checks_its_authority_and_name(serve, engines, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    engine = await engines(ssl=context)
    named = f"https://localhost:{engine.port}"
    models = {
        "trusted": {"urls": named, "ca_file": "ca.pem"},
        "untrusted": {"urls": named},
        "misnamed": {"urls": engine.url, "ca_file": "ca.pem"},
    }
    front = await serve(wait=False, models=models)
    assert [(await front.ask(body={"model": name})).status for name in models] == [200, 503, 503]
    assert "certificate is refused" in front.replicas("untrusted")[0].problem
    [trusted] = front.replicas("trusted")
    await until(lambda: trusted.healthy)
    await front.reload(models=models)
    assert front.replicas("trusted") == [trusted]


async def test_tls_on_the_listener_and_a_renewed_certificate(serve, engine, tmp_path):
    def renew():
        authority, context = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(context)
        pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        pem.write_to_path(tmp_path / "both.pem")
        return context

    old = renew()
    tls = {"cert_file": "both.pem", "key_file": "both.pem"}
    settings = {"models": {"big": {"urls": engine.url}}, "tls": tls}
    front = await serve(**settings)
    front.ssl = old
    engine.reply = answer(bytes(4 << 20))
    assert len((await front.ask(body={})).body) == 4 << 20
    assert engine.seen[0].get("x-forwarded-proto") == "https"
    new = renew()
    await front.reload(**settings)
    with pytest.raises(ssl.SSLCertVerificationError):
        await front.ask()
    front.ssl = new
    assert (await front.ask()).status == 200
