"""A prefill server and a decode server, with a head and without, against one stock engine."""

import asyncio
import json

import pytest

from benchmarks.harness.servers import until_async
from spectre.engine_patches.sglang_support import unstackable
from spectre.gateway.cli import main
from tests.engine.miniature import families, heads, sabotage, traffic
from tests.engine.miniature.checks import Ahead
from tests.engine.miniature.disaggregated import Pair
from tests.engine.miniature.models import VOCAB_SIZE
from tests.engine.miniature.traffic import CONTEXT, Known
from tests.engine.scripted import KINDS, Scripted
from tests.engine.servers import PLUGIN, STACKED, Engine, Gateway, gpus

pytestmark = pytest.mark.skipif(gpus() > 0, reason="its Mooncake is built without CUDA")

LIMITS = ("--context-length", CONTEXT, "--max-running-requests", 24)
# Too small for the traffic, and admitted to boldly, so that requests are retracted.
CRAMPED = ("--max-total-tokens", 1024, "--num-reserved-decode-tokens", 1)
PLAIN = (), {}
LATE = ("--page-size", 16), sabotage.AS_ON_A_GPU  # which has the overlap scheduler
SAMPLED = {"temperature": 0.9, "top_k": 20, "frequency_penalty": 2.0, "ignore_eos": True}
SEEDED = traffic.request([40, 41, 42], 30, sampling_seed=3, **SAMPLED)
ACCEPTED = "spectre_draft_tokens_accepted_total"


@pytest.fixture(scope="class")
def model(request, llama, tmp_path_factory):
    """The target's folder, and the flags of its speculation."""
    folder = tmp_path_factory.mktemp("model")
    match request.cls.target:
        case "llama":
            return llama / "model", PLUGIN
        case "eagle3":
            return heads.eagle3(llama / "model", folder)
        case "mtp":
            return heads.mtp(folder)
        case family:
            return families.save(family, folder), PLUGIN


@pytest.fixture(scope="class")
def stock(request, model, llama, new_log):
    if model[0] == llama / "model":
        yield request.getfixturevalue("reference")
    else:
        with Engine(model[0], *LIMITS, "--disable-radix-cache", log=new_log("stock")) as stock:
            yield stock


@pytest.fixture(scope="class")
def pair(request, model, stock, new_log, tmp_path_factory):
    (path, speculation), (flags, env) = model, request.cls.device
    flags = *speculation, *LIMITS, "--chunked-prefill-size", 64, *flags
    env = STACKED | env | sabotage.environment(tmp_path_factory.mktemp("plugin"))
    with Pair(path, *flags, decode_flags=CRAMPED, new_log=new_log, env=env) as pair:
        yield pair.wait()


@pytest.fixture(scope="class")
def known(pair, stock):
    known = Known(stock, traffic.mixed(45))
    for answer in known.answers.values():  # timings that come with --enable-metrics
        answer["meta_info"] = {k: v for k, v in answer["meta_info"].items() if "storage_" not in k}
    return known


@pytest.fixture(scope="module")
def seeded(start):
    """Stock SGLang ignores seeds, so this is the answer of one engine with the plugin."""
    with start() as engine:
        return engine.wait().post("/generate", SEEDED)["output_ids"]


def test_standalone_is_refused():
    settings = {"speculative_algorithm": "STANDALONE", "disaggregation_mode": "decode"}
    assert unstackable(settings) == ["--disaggregation-mode with STANDALONE"]
    assert not unstackable(settings | {"disaggregation_mode": "null"})


class Exact:
    async def test_mixed_requests_with_chunks_and_retractions(self, pair, known):
        reasons = set()
        for scripted, kind in (*((Scripted, kind) for kind in KINDS), (Ahead, "right")):
            async with pair.drafter(scripted, kind, known.script) as drafter:
                await known.replay(drafter, list(known.bodies)[: 18 if kind == "wrong" else None])
            reasons.update(drafter.reasons)
            assert sum(drafter.verified.values()) > 20
            assert (sum(drafter.accepted.values()) > 20) == (kind != "wrong")
        assert "retracted" in reasons


class Routed:
    def test_behind_the_router_and_the_gateway(self, pair, stock, known, new_log, capsys):
        """The stock engine is also the tail."""
        bodies = {
            name: body
            for name, body in list(known.bodies.items())[:18]
            if "logit_bias" not in body["sampling_params"]  # which the router drops
        }
        chat = {"model": "model", "messages": [{"role": "user", "content": "Hello"}]}
        chat |= {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
        chat["logit_bias"] = dict.fromkeys(map(str, range(256, VOCAB_SIZE)), -100)  # never drafted
        with (
            pair.router() as router,
            Gateway(router.url, stock.url, mode="ordinary", log=new_log("gateway")) as gateway,
        ):
            engines = gateway.wait_for_drafts().speculation()["engines"]
            assert [engine["url"] for engine in engines] == [pair.decode.url]
            assert main(["check", "--config", str(gateway.config)]) == 0
            assert f"ok    target at {pair.decode.url}" in capsys.readouterr().out
            answers = gateway.post_all("/generate", bodies.values())
            for name, answer in zip(bodies, answers, strict=True):
                # The router gives no content type where it has merged logprobs.
                known.check(name, json.loads(answer) if isinstance(answer, str) else answer)
            accepted = gateway.settled().metric(ACCEPTED, source="drafter")
            with pair.decode.patience.for_all():
                ours = gateway.post("/v1/chat/completions", chat)
            assert ours["choices"] == stock.post("/v1/chat/completions", chat)["choices"]
            assert gateway.settled().metric(ACCEPTED, source="drafter") > accepted


class Seeded:
    async def test_a_seed_gives_one_engines_answer(self, pair, seeded):
        script = {("s", tuple(SEEDED["input_ids"])): [seeded]}
        for kind in KINDS:
            async with pair.drafter(Scripted, kind, script) as drafter:
                assert (await drafter.generate("s", SEEDED))["output_ids"] == seeded


class TestWithoutAHead(Exact, Routed, Seeded):
    target, device = "llama", PLAIN

    async def test_a_prefill_server_announces_nothing(self, pair, known):
        async with (
            Scripted(pair.prefill.url, "silent") as listener,
            pair.drafter(Scripted, "silent") as drafter,
        ):
            drafter.headers = listener.headers
            await known.replay(drafter, ["r1", "r10"])
        assert not listener.open and not listener.reasons

    async def test_a_sequence_is_announced_before_its_prefill(self, pair, known):
        body = pair.addressed(known.bodies["r1"])
        async with pair.drafter(Scripted, "right", known.script) as drafter:
            answer = asyncio.create_task(drafter.decode("r1", body))
            await until_async(lambda: drafter.open)
            assert [followed.output for followed in drafter.open.values()] == [[]]
            await drafter.prefill("r1", body)
            known.check("r1", await answer)
            await drafter.all_closed()
        assert drafter.accepted["r1"] and len(drafter.reasons) == 1

    async def test_an_abort_before_the_prefill_closes_the_sequence(self, pair, known):
        body = pair.addressed(known.bodies["r1"]) | {"rid": "never-prefilled"}
        async with pair.drafter(Scripted, "right", known.script) as drafter:
            answer = asyncio.create_task(drafter.decode("r1", body))
            await until_async(lambda: drafter.open)
            await asyncio.to_thread(pair.decode.post, "/abort_request", {"rid": body["rid"]})
            await asyncio.gather(answer, return_exceptions=True)
            await drafter.all_closed()
        assert drafter.reasons == ["abort"]

    async def test_a_transfer_ends_a_wait_for_drafts(self, pair):
        """A server that is held takes a step only when something ends its wait."""
        long = traffic.request([1, 2, 3], 400, ignore_eos=True)
        body = pair.addressed(traffic.request([4, 5, 6], 2, ignore_eos=True))
        async with pair.drafter(Scripted, "silent") as drafter:

            def answered():
                return {each.name: bool(each.output) for each in drafter.open.values()}

            with pair.decode.patience.holding():
                held = asyncio.create_task(drafter.generate("held", long))
                await until_async(lambda: answered() == {"held": True})
                answer = asyncio.create_task(drafter.decode("new", body))
                await until_async(lambda: answered() == {"held": True, "new": False})
                await drafter.prefill("new", body)
                assert len((await asyncio.wait_for(answer, 60))["output_ids"]) == 2
                assert not held.done()
            await held


class TestEagle3OnALateDevice(Exact, Routed, Seeded):
    target, device = "eagle3", LATE


class TestMtp(Exact):
    target, device = "mtp", PLAIN


class TestRecurrentOnALateDevice(Exact):
    target, device = "qwen3-next", LATE
