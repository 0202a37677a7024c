"""A whole gateway in shadow mode. tests/engine/test_shadow.py has real engines."""

import asyncio
import json
import logging
import socket
from pathlib import Path

import aiohttp
import msgspec
import pytest

from spectre.engine_patches.protocol import PATH, TAG_HEADER
from spectre.gateway.config import loader
from spectre.gateway.config.schema import ConfigError
from spectre.gateway.engines.base import DrafterError
from spectre.gateway.server import app
from spectre.gateway.server.listeners import Listeners
from spectre.gateway.shadow import forecast, tokens
from spectre.gateway.shadow.limits import MAX_BYTES
from spectre.gateway.speculation.profile import Profile
from tests.proxy.scripted import until
from tests.shadow import wires
from tests.shadow.servers import RIGHT, TOKENS

SECRET = "A private matter"
CHAT = "/v1/chat/completions"
BODIES = {
    CHAT: {"messages": [{"role": "user", "content": SECRET}]},
    "/v1/completions": {"prompt": SECRET},
    "/generate": {"text": SECRET},
}


def load(models):
    return loader.load(Path("spectre.yaml"), lambda _: json.dumps({"models": models}).encode())


class Front:
    def __init__(self, target, tail, session):
        self.target, self.tail, self.session = target, tail, session
        self.gateway = app.Gateway(self.config())

    def config(self, big=(), small=(), **more):
        big = {"urls": self.target.url, "drafters": ["small", *more], "shadow": 1, **dict(big)}
        return load({"big": big, "small": {"urls": self.tail.url, **dict(small)}, **more})

    async def reload(self, **settings):
        await self.gateway.apply(self.config(**settings))

    async def ask(self, path=CHAT, headers=None, **body):
        body = BODIES.get(path, {}) | body
        async with self.session.post(self.url + path, json=body, headers=headers) as response:
            return await response.read()

    def pair(self, at=0):
        return self.gateway.shadows.models["big"].status()[at]

    async def replayed(self, answers, at=0):
        await until(lambda: self.pair(at)["answers"] == answers)
        return self.pair(at)

    def metric(self, name, **labels):
        name, labels = f"spectre_shadow_{name}_total", {"model": "big", **labels}
        return self.gateway.metrics.registry.get_sample_value(name, labels) or 0


@pytest.fixture
async def front(target, tail, caplog):
    caplog.set_level(logging.DEBUG, "spectre")
    sock = socket.create_server(("127.0.0.1", 0))
    async with aiohttp.ClientSession() as session:
        front = Front(target, tail, session)
        front.url = f"http://127.0.0.1:{sock.getsockname()[1]}"
        await front.gateway.start(Listeners(sock, None))
        try:
            await until(lambda: not front.pair()["problem"])
            yield front
        finally:
            await front.gateway.close()
    records = caplog.get_records("call")
    assert not [r for r in records if r.levelno >= logging.ERROR or SECRET in str(vars(r))]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", BODIES)
async def test_an_answer_passes_untouched_and_each_token_is_judged_once(
    front, target, tail, caplog, path, stream
):
    assert await front.ask(path, stream=stream) == b"".join(target.body(path, stream))
    pair = await front.replayed(1)
    assert (pair["tokens"], pair["acceptance"]) == (TOKENS, RIGHT / TOKENS)
    assert front.metric("tokens_right", source="small") == RIGHT
    prompt = f"user: {SECRET}\nassistant: " if path == CHAT else SECRET
    assert tail.text(tail.drafts[0]["input_ids"][0]) == prompt + "a"

    profile = msgspec.convert(pair["profile"], Profile, str_keys=True)
    assert list(profile.step_ms) == list(profile.call_ms) == [1]
    assert profile.copied >= 2 / TOKENS  # the second "bc"
    assert stream != any("No answer was streamed" in each for each in profile.assumptions)
    assert TAG_HEADER not in target.seen[0] and PATH not in target.paths
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", wires.PATHS)
async def test_an_agents_tool_call_is_replayed(front, target, tail, path, stream):
    target.reply = wires.reply(path, stream, calls=[("f", "{}")])
    assert await front.ask(path, **wires.request(path, SECRET), stream=stream) == target.reply
    written = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    pair = await front.replayed(1)
    assert pair["tokens"] == len(written) - 1 and pair["profile"]
    assert tail.text(tail.drafts[-1]["input_ids"][0]).endswith(f"assistant: {written[:-1]}")


async def test_a_large_request_is_parsed_in_another_process(front, tail, monkeypatch):
    """Which ends with the gateway, and is replaced if it dies."""
    monkeypatch.setattr("spectre.gateway.shadow.prompt.json", None)
    shadowed = front.gateway.shadows.models["big"]
    await front.ask(padding=[[]] * 100_000)
    await front.replayed(1)
    shadowed._parser._child.kill()
    await front.ask(padding=[[]] * 100_000)
    await front.replayed(2)
    assert tail.text(tail.drafts[-1]["input_ids"][0]).startswith(f"user: {SECRET}")
    await front.ask(padding=[[]] * 100_000, image_data="a")
    await front.ask(padding="a" * MAX_BYTES)
    await until(lambda: shadowed.skipped == {"media": 1, "too_large": 1})
    child = shadowed._parser._child
    await front.reload(big={"shadow": 0})
    await until(lambda: child.returncode is not None)


async def test_enough_answers_give_a_prediction(front):
    await asyncio.gather(*(front.ask(stream=True) for _ in range(12)))
    pair = await front.replayed(12)
    assert pair["acceptance"] == RIGHT / TOKENS
    assert max(len(call["input_ids"]) for call in front.tail.drafts) > 1
    assert max(map(int, pair["profile"]["step_ms"])) > 1
    async with asyncio.timeout(120):
        while front.pair()["predicted_speed_up"] is None:
            await asyncio.sleep(0.05)
    assert 0.5 < front.pair()["predicted_speed_up"] < 8


async def test_only_the_share_is_sampled_and_the_header_opts_out(front, monkeypatch):
    await front.reload(big={"shadow": "30%", "speculate": 0})
    for draw, switch, text in ((0.31, "on", "no"), (0.0, "off", "no"), (0.29, "on", "yes")):
        monkeypatch.setattr("random.random", lambda draw=draw: draw)
        await front.ask("/generate", {"x-spectre": switch}, text=text)
    await front.replayed(1)
    assert {front.tail.text(call["input_ids"][0][:3]) for call in front.tail.drafts} == {"yes"}


async def test_what_cannot_be_replayed_is_counted(front, target):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]
    await front.ask("/api/generate")
    await front.ask("/v1/responses", input=SECRET, background=True)
    await front.ask(messages=picture)
    await front.ask(messages=7)
    await front.ask("/v1/completions", prompt=["a", "b"])
    target.answer = "a"
    await front.ask("/generate")
    target.status = 400
    await front.ask()
    reasons = "route", "stored", "media", "unreadable", "batch", "too_short", "failed"
    await until(lambda: all(front.metric("skipped", reason=each) == 1 for each in reasons))
    assert not front.tail.drafts
    assert front.gateway.routes.status()["models"]["big"]["shadow_skipped"] == dict.fromkeys(
        reasons, 1
    )


async def test_tools_reach_the_template_and_tenants_keep_their_own_cache(front, tail):
    for done, salt in enumerate(("one", "two"), 1):
        await front.ask(cache_salt=salt, tools=[{"type": "function"}])
        await front.replayed(done)
    salts = {call["cache_salt"][0] for call in tail.drafts}
    assert len(salts) == 2 and not salts & {"one", "two"}
    assert tail.text(tail.drafts[0]["input_ids"][0]).startswith("tools\n")


async def test_a_tails_own_user_comes_first_and_the_queue_is_bounded(front, tail, monkeypatch):
    monkeypatch.setattr("spectre.gateway.shadow.model.MAX_QUEUED", 2)
    monkeypatch.setattr("spectre.gateway.speculation.lending.slowdown_budget.MAX_DEBT", 1e9)
    await front.reload(small={"max_slowdown": 0})
    tail.open.clear()
    native = asyncio.create_task(front.ask(model="small"))
    await until(lambda: tail.seen)
    for _ in range(6):
        await front.ask(stream=True)
    await until(lambda: front.metric("skipped", reason="backlog") == 3)
    assert not tail.drafts
    tail.open.set()
    await native
    await front.replayed(3)


async def test_a_reload_keeps_what_was_learned_of_unchanged_pairs(front, servers):
    await front.ask()
    await front.replayed(1)
    other = await servers(shift=5)
    await front.reload(big={"shadow": "100%"}, small={"draft_steps": 2}, other={"urls": other.url})
    await until(lambda: not front.pair(1)["problem"])
    await front.ask()
    await front.replayed(2)
    translated = await front.replayed(1, at=1)
    assert other.text(other.drafts[0]["input_ids"][0]).startswith(f"user: {SECRET}")
    assert translated["acceptance"] == pytest.approx(RIGHT / TOKENS, abs=0.1)

    await front.reload(small={"lend": "off"})
    await front.ask()
    assert (front.pair()["problem"], front.pair()["answers"]) == ("lend is off", 2)
    assert front.metric("skipped", reason="no_drafter") == 1

    await front.reload(big={"shadow": 0})
    await front.ask()
    assert front.gateway.shadows.models == {} and TAG_HEADER in front.target.seen[-1]


@pytest.mark.parametrize("status", [400, 500])
async def test_a_tail_that_fails_spoils_no_figure(front, tail, status):
    tail.draft_status = status
    await front.ask()
    await until(lambda: front.metric("skipped", reason="interrupted") == 1)
    assert front.pair()["acceptance"] is None
    tail.draft_status = 200
    await until(lambda: not front.pair()["problem"])
    await front.ask()
    assert (await front.replayed(1))["tokens"] == TOKENS


@pytest.mark.parametrize("status", [400, 429, 500])
async def test_an_answer_outlasts_a_passing_fault_of_the_tail(front, tail, status):
    tail.faults = {"/generate": [200, 200, status]}
    await front.ask()
    assert (await front.replayed(1))["acceptance"] == RIGHT / TOKENS
    assert not tail.faults["/generate"] and not front.gateway.shadows.models["big"].skipped


async def test_a_refused_batch_costs_none_of_its_answers(front, tail):
    tail.largest_batch = 1
    await asyncio.gather(*(front.ask() for _ in range(8)))
    assert (await front.replayed(8))["acceptance"] == RIGHT / TOKENS
    assert tail.refused


async def test_no_answer_waits_for_a_tail_that_stays_down(front, tail, monkeypatch):
    monkeypatch.setattr("spectre.gateway.shadow.model.FAILED_TAIL_SECONDS", 0.05)
    await tail.stop()
    await front.ask()
    await until(lambda: front.gateway.shadows.models["big"].skipped)
    assert not front.gateway.shadows.models["big"].pending


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_an_answer_outlasts_a_passing_fault_of_the_tokenizer(front, monkeypatch, status):
    monkeypatch.setattr(tokens, "RETRY_SECONDS", (0, 0))
    front.target.faults = {"/tokenize": [status, 200, status]}
    await front.ask()
    assert (await front.replayed(1))["tokens"] == TOKENS
    assert not front.target.faults["/tokenize"]


async def test_a_failed_simulation_is_run_again(monkeypatch):
    results = [{}, {None: 1.5}]

    async def predict(*_):
        return results.pop(0)

    monkeypatch.setattr(forecast, "predict", predict)
    monkeypatch.setattr(forecast, "RETRY_SECONDS", (0, 0))
    made = forecast.Forecast(asyncio.Lock())
    made.renew(None, 1, 100)
    await made.task
    assert made.speed_ups == {None: 1.5}


async def test_a_target_that_comes_back_with_another_vocabulary_starts_anew(front, monkeypatch):
    await front.ask()
    await front.replayed(1)
    monkeypatch.setattr("spectre.gateway.shadow.tokens.RECHECK_SECONDS", 0)
    front.target.shift = 5
    await front.ask()
    await until(lambda: not front.pair()["answers"] and not front.pair()["problem"])
    assert front.metric("skipped", reason="untokenized") == 1
    await front.ask()
    assert (await front.replayed(1))["acceptance"] > 0.7


def test_a_shadow_needs_drafters():
    with pytest.raises(ConfigError, match=r"models\.big\.shadow: needs `drafters`"):
        load({"big": {"urls": 1, "shadow": "5%"}})


async def test_an_answer_waits_for_a_tail_that_fails_while_it_is_tokenized(front, monkeypatch):
    shadowed = front.gateway.shadows.models["big"]
    sample = shadowed.tokens.sample

    async def fail_meanwhile(*arguments):
        found = await sample(*arguments)
        for candidate in shadowed.candidates.values():
            candidate.replica.failed(DrafterError("it answered 503"))
        assert not shadowed.backlog
        return found

    monkeypatch.setattr(shadowed.tokens, "sample", fail_meanwhile)
    await front.ask()
    await front.replayed(1)
    assert not shadowed.skipped
