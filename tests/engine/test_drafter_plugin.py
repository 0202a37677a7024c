"""The drafter plugin on tiny random models in float32, against the same engine's stock route.

An idle SGLang checks its pools and exits if they are not whole, so a leak fails every later test.
"""

import asyncio
import random
import re
from array import array
from types import SimpleNamespace

import aiohttp
import pytest
from msgspec.structs import replace

from spectre.engine_patches import draft_protocol as wire
from spectre.engine_patches.protocol import LINK_KEY_VARIABLE, Sampling
from spectre.engine_patches.sglang_tail.limits import limits_of
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines import sglang
from spectre.gateway.engines.base import DraftRejected
from spectre.gateway.engines.http import Api
from spectre.gateway.engines.sglang_plugin import detect
from spectre.gateway.speculation.drafts import DraftRequest
from tests.engine import tail_probe
from tests.engine.miniature import families, models
from tests.engine.servers import gpus, two_cores
from tests.engine.tails import API_KEY, CHUNK, POOL, SLOTS, Tail, ids, starter, update

LINK_KEY = "key-of-the-link"
ATTEMPTS = 50  # on a busy machine, a native request may be over before a draft call arrives
GRAPH_ROWS = 6  # fewer than the streams that it may keep


@pytest.fixture(scope="module")
def start(tmp_path_factory, new_log):
    return starter(tmp_path_factory, new_log)


@pytest.fixture(scope="module")
def servers(start):
    as_on_gpus = {"SPECTRE_CPU_OVERLAP": "1", tail_probe.GRAPHS: str(GRAPH_ROWS)}
    with (
        start() as plain,
        start("--page-size", 16, env=as_on_gpus | {LINK_KEY_VARIABLE: LINK_KEY}) as paged,
        start("--page-size", 16, env=as_on_gpus, family="gpt-oss") as sliding,
    ):
        yield {"plain": plain.wait(), "overlap-and-pages": paged.wait(), "sliding": sliding.wait()}


@pytest.fixture(params=["plain", "overlap-and-pages", "sliding"])
async def tail(request, servers, monkeypatch):
    monkeypatch.setenv(LINK_KEY_VARIABLE, LINK_KEY)
    server = servers[request.param]
    async with aiohttp.ClientSession() as session:
        if not hasattr(server, "facts"):
            server.facts = (
                await sglang.probe(Api(session, Endpoint(server.url, API_KEY)), "")
            ).facts
        tail = Tail(server, session, server.facts)
        await tail.flush()
        tail.trace()
        yield tail
        await tail.until(lambda load: load["num_running_reqs"] == 0)
    assert server.process.poll() is None, server.output()[-3000:]
    assert request.node.originalname.endswith("fault") or "after a fault" not in server.output()


async def agree(tail, requests):
    ours, theirs = await tail.plugin.draft(requests), await tail.stock.draft(requests)
    assert [guess.tokens for guess in ours] == [guess.tokens for guess in theirs]
    for one, other in zip(ours, theirs, strict=True):
        assert one.confidences == pytest.approx(other.confidences, abs=1e-3)
        seconds = [[chance for _, chance in guess.runners_up] for guess in (one, other)]
        assert seconds[0] == pytest.approx(seconds[1], abs=1e-3) and len(seconds[0]) == len(
            one.tokens
        )
    return ours


def open_both(tail, stream, prompt, salt=None):
    tail.plugin.open(stream, prompt, salt)
    tail.stock.open(stream, prompt, salt)


async def test_drafts_equal_the_stock_routes_through_rollbacks_and_batches(tail):
    rng, streams = random.Random(0), range(SLOTS // 2 + 3)  # more than it may keep
    prompts, answers = {stream: [] for stream in streams}, {}
    for _ in range(30):
        chosen = rng.sample(streams, rng.choice([1, 1, 2, 4, len(streams)]))
        for stream in chosen:
            if stream not in answers or rng.random() < 0.15:
                shared = prompts[rng.choice([stream, 0])][: rng.randrange(120)]
                prompts[stream], answers[stream] = shared + ids(rng, rng.choice([1, 20, 90])), []
                if rng.random() < 0.5:
                    tail.plugin.close(stream)
                open_both(tail, stream, prompts[stream])
        guesses = await agree(
            tail, [DraftRequest.of(s, answers[s], rng.randint(1, 6)) for s in chosen]
        )
        for stream, guess in zip(chosen, guesses, strict=True):
            whole = [*answers[stream], *guess.tokens]
            kept = whole[: max(0, len(whole) - rng.choice([0, 0, 1, 2, 5, 30]))]
            answers[stream] = kept + ids(rng, rng.choice([0, 1, 1, 3, 12]))


@pytest.mark.parametrize("tail", ["overlap-and-pages", "sliding"], indirect=True)
async def test_with_pages_it_makes_no_forks_and_says_so(tail):
    _, reply = await tail.call(update([5, 6, 7], 3, forks=[[1, 9]]))
    assert [(len(each["tokens"]), each.get("branches")) for each in reply["drafts"]] == [(3, None)]
    assert tail.facts.max_rows == 0


async def test_a_right_ngram_draft_saves_passes_and_only_new_tokens_are_read(tail):
    open_both(tail, 0, ids(random.Random(1), 50))
    (first,) = await agree(tail, [DraftRequest.of(0, [7], 12)])
    tail.trace()
    (again,) = await agree(tail, [DraftRequest.of(0, [7], 12)])
    assert again.tokens == first.tokens and again.usage.cached == 50
    assert tail.trace().replace("n", "") == "ddd"


async def test_a_sampled_draft_depends_on_its_key_and_position_but_not_on_its_passes(tail):
    prompt, sampling = ids(random.Random(12), 30), Sampling(1.0, noise_key=-5, top_k=8)
    for stream in range(4):
        open_both(tail, stream, prompt)

    def request(stream, before=(), **changes):
        plain = DraftRequest.of(stream, before, 12 - len(before))
        return replace(plain, **{"sampling": sampling, "position": len(before)} | changes)

    (greedy,) = await agree(tail, [request(0, sampling=None)])
    (alone,) = await tail.plugin.draft([request(0)])
    (again,) = await tail.plugin.draft([request(0)])  # with n-gram drafts, in fewer passes
    (rest,) = await tail.plugin.draft([request(0, alone.tokens[:5])])
    assert again.tokens == alone.tokens and rest.tokens == alone.tokens[5:]
    other_key = replace(sampling, noise_key=6)
    batch = request(0), request(1, sampling=None), request(2, position=1)
    drafts = await tail.plugin.draft([*batch, request(3, sampling=other_key)])
    assert [each.tokens for each in drafts[:2]] == [alone.tokens, greedy.tokens]
    assert drafts[1].confidences == pytest.approx(greedy.confidences, abs=1e-3)
    assert len({each.tokens for each in drafts}) == 4


@pytest.mark.parametrize("sampling", [None, {"temperature": 1, "noise_key": 1}])
@pytest.mark.parametrize("tail", ["overlap-and-pages"], indirect=True)
async def test_a_pass_fits_the_graphs_and_crosses_to_the_device_once_each_way(tail, sampling):
    rng, trace = random.Random(8), ""
    fields = {"cache_salt": tail_probe.WATCHED, "sampling": sampling}
    for _ in range(ATTEMPTS):
        native = asyncio.create_task(tail.generate([1], 20))
        while not native.done():
            updates = [update(ids(rng, n), 9, **fields) for n in [1] * 6 + [3]]
            drafts = (await tail.call(*updates, steps=3))[1]["drafts"]
            assert [len(draft["tokens"]) for draft in drafts] == [9] * 7
        if "nduwrdur" in (trace := trace + tail.trace()):
            break
    assert "nduwrdur" in trace
    # It waits for the device only after a native step.
    assert re.fullmatch("(duwr)?(dur)*(n+duwr(dur)*)*n*", trace)


@pytest.mark.parametrize(
    ("device", "graph_rows", "chunk", "limits"),
    [
        ("cpu", None, 2048, (4096, 4, 8, 256)),
        ("cuda", 256, 8192, (256, 16, 16, 8192)),
        ("cuda", 8, 2048, (8, 8, 8, 2048)),
        ("cuda", None, None, (4096, 16, 16, 16384)),
    ],
)
def test_a_gpu_reads_prompts_in_the_engines_own_chunks(device, graph_rows, chunk, limits):
    scheduler = SimpleNamespace(
        device=device,
        req_to_token_pool=SimpleNamespace(size=4096),
        chunked_prefill_size=chunk,
        max_prefill_tokens=16384,
    )
    assert limits_of(scheduler, graph_rows) == limits


async def test_a_rollback_into_the_shared_prefix_reads_little_again(tail):
    """With a sliding window, that needs the KV of the window before the rollback."""
    rng = random.Random(9)
    open_both(tail, 0, ids(rng, 10 * families.WINDOW))
    unsettled = ids(rng, 20)
    await agree(tail, [DraftRequest.of(0, unsettled, 2)])
    (guess,) = await agree(tail, [DraftRequest.of(0, [unsettled[0] ^ 1], 2)])
    assert guess.usage.cached == 10 * families.WINDOW


async def test_a_system_prompt_is_cached_once_two_streams_have_had_it(tail):
    """The first stream keeps no sliding window at that place, so the second has to."""
    rng = random.Random(11)
    system = ids(rng, 3 * families.WINDOW)
    for stream in range(3):
        open_both(tail, stream, [*system, stream, *ids(rng, 5 * families.WINDOW)])
        (guess,) = await agree(tail, [DraftRequest.of(stream, (), 2)])
    assert guess.usage.cached == len(system)


async def test_a_prefix_is_shared_only_within_its_salt(tail):
    prompt = ids(random.Random(2), 96)

    async def cached(stream, context, salt):
        tail.plugin.open(stream, context, salt)
        return (await tail.plugin.draft([DraftRequest.of(stream, (), 2)]))[0].usage.cached

    assert await cached(0, prompt, "one") == 0
    assert await cached(1, prompt, "one") >= 80
    assert await cached(2, prompt, "other") == 0
    assert await cached(1, prompt, "a third") == 0
    assert (await tail.generate(prompt, 1))["meta_info"]["cached_tokens"] == 0
    await tail.plugin.draft([DraftRequest.of(0, prompt[:32], 2)])
    tail.plugin.close(0)
    assert await cached(3, [*prompt, *prompt[:32], 1, 2, 3], "one") == 128


@pytest.mark.parametrize("steps", [1, 10])
async def test_natives_get_their_turn_and_the_same_answer(tail, steps):
    rng = random.Random(3)
    prompt = ids(rng, 20)
    alone = await tail.generate(prompt, 40)
    tail.plugin = tail.drafter(lambda: steps)
    tail.plugin.open(0, ids(rng, 5 * CHUNK), None)
    between = []
    for _ in range(ATTEMPTS):
        tail.trace()
        native = asyncio.create_task(tail.generate(prompt, 40))
        while not native.done():
            await tail.plugin.draft([DraftRequest.of(0, ids(rng, 2 * CHUNK), 40)])
        assert (await native)["output_ids"] == alone["output_ids"]
        between += tail.trace().strip("dp").split("n")
        if max(map(len, between)) >= steps and any("p" in run for run in between):
            break
    assert max(map(len, between)) == steps
    assert any("p" in run for run in between) and all("p" not in run[:-1] for run in between)


@pytest.mark.parametrize(("natives", "length"), [(1, POOL * 5 // 8), (SLOTS, 8)])
async def test_parked_streams_are_bounded_and_give_way_to_natives(tail, natives, length):
    rng, streams = random.Random(4), range(SLOTS)
    for stream in streams:
        open_both(tail, stream, ids(rng, 120 if natives == 1 else 10))
    requests = [DraftRequest.of(stream, (), 3) for stream in streams]
    before = await tail.plugin.draft(requests)
    assert all(len(guess.tokens) == 3 for guess in before)
    parked = await tail.until(lambda load: load["num_used_tokens"] > 0)
    assert parked["num_used_tokens"] <= POOL // 2 and parked["num_running_reqs"] == 0

    prompts = [ids(rng, length) for _ in range(natives)]
    tail.trace()
    answers = await tail.generate(prompts, 30)
    assert [answer["meta_info"]["num_retractions"] for answer in answers] == [0] * natives
    assert natives == 1 or tail.trace().count("n") < 60  # they ran together, not in two shifts
    assert [guess.tokens for guess in await tail.plugin.draft(requests)] == [
        guess.tokens for guess in before
    ]


async def test_streams_outlive_cancels_flushes_and_weight_updates(tail):
    rng = random.Random(5)
    open_both(tail, 0, ids(rng, 40))
    update_weights = "/update_weights_from_disk", {"model_path": str(tail.server.model)}
    for delay in (0, 0.002, 0.02):
        await agree(tail, [DraftRequest.of(0, ids(rng, 2), 3)])
        tail.trace()
        call = asyncio.create_task(tail.plugin.draft([DraftRequest.of(0, ids(rng, 4), 256)]))
        await asyncio.sleep(delay)
        call.cancel()
    await tail.until(lambda _: not tail.trace())
    await agree(tail, [DraftRequest.of(0, [1, 2], 3)])
    for disturb in (tail.flush, lambda: tail.ask(*update_weights)):
        await disturb()
        assert (await agree(tail, [DraftRequest.of(0, [1, 2], 3)]))[0].usage.cached == 0
    await tail.ask("/pause_generation", {"mode": "in_place"})
    assert (await tail.plugin.draft([DraftRequest.of(0, [1], 3)]))[0].tokens == ()
    await tail.ask("/continue_generation", {})
    await agree(tail, [DraftRequest.of(0, [1], 3)])


async def test_a_caller_who_leaves_stops_the_work(tail):
    slow = update([1, 2, 3], 256, cache_salt=tail_probe.SLOW)
    call = asyncio.create_task(tail.call(slow, steps=10))
    async with asyncio.timeout(60):
        while not tail.trace():
            await asyncio.sleep(0.001)
    call.cancel()
    await tail.generate([1], 30)  # 300 draft steps would fit between these
    assert tail.trace().count("d") < 100


async def test_idle_streams_expire_and_stay_out_of_the_engines_metrics(tail):
    async def counts():
        metrics = (await tail.ask("/metrics"))[1]
        return re.findall(r"sglang:(?:num_requests|\w+_tokens)_total\{.*", metrics)

    await tail.generate([1], 2)
    await tail.until(lambda load: load["num_used_tokens"] == 0)
    before = await counts()
    idle, other = update([1] * 300, cache_salt=tail_probe.MORTAL), update([1, 2])
    await tail.call(idle, other)
    await tail.until(lambda load: 0 < load["num_used_tokens"] <= 16)
    again = {"keep": 1, "checksum": wire.checksum(array("q", [1]), 1), "tokens": [5]}
    drafts = (await tail.call(idle | again, other | again))[1]["drafts"]
    assert ["lost" in draft for draft in drafts] == [True, False]
    assert before and before == await counts()


async def test_bad_calls_are_refused_with_their_cause(tail):
    twice, key = update([1]), tail.server.route_key
    for code, reply in [
        ("token_out_of_range", await tail.call(update([models.VOCAB_SIZE]))),
        ("token_out_of_range", await tail.call(update([-1]))),
        ("malformed", await tail.call(update([]))),
        ("malformed", await tail.call(update([1], count=0))),
        ("malformed", await tail.call(update([1], stream="short"))),
        ("malformed", await tail.call(update([1], sampling={"noise_key": 1 << 63}))),
        ("malformed", await tail.call(update([1]), steps=0)),
        ("malformed", await tail.call(twice, twice)),
        ("malformed", await tail.ask(wire.PATH, key=key, data=b"\xff[")),
        ("version", await tail.call(version=2, close="a new shape")),
        ("too_long", await tail.call(update([1] * (POOL // 2)))),
        ("too_large", await tail.ask(wire.PATH, key=key, data=b" " * (wire.MAX_BODY + 1))),
        ("method_not_allowed", await tail.ask(wire.PATH, key=key)),
        ("unauthorized", await tail.ask(wire.PATH, {}, key=({API_KEY, LINK_KEY} - {key}).pop())),
    ]:
        assert 400 <= reply[0] < 500 and reply[1]["error"]["code"] == code
    tail.plugin.open(0, [1] * POOL, None)
    with pytest.raises(DraftRejected):
        await tail.plugin.draft([DraftRequest.of(0, (), 1)])
    longest = update([1] * (POOL // 2 - 2), newer=True)
    assert len((await tail.call(longest, newer=[]))[1]["drafts"][0]["tokens"]) == 2
    wrong = longest | {"keep": 5, "checksum": 1, "tokens": []}
    assert (await tail.call(wrong))[1]["drafts"] == [{"lost": True}]


async def test_only_the_plugin_is_lost_to_a_fault(tail):
    """The last on these engines, since it stays off."""
    assert await detect(Api(tail.session, tail.endpoint))
    answer = await tail.generate([1, 2], 8)
    await tail.call(update([1] * 30), update([1, 2], cache_salt=tail_probe.FAULT))
    status, reply = await tail.call(update([1]))
    assert status == 501 and "ZeroDivisionError" in reply["error"]["message"]
    assert not await detect(Api(tail.session, tail.endpoint))
    assert (await tail.generate([1, 2], 8))["output_ids"] == answer["output_ids"]
    await tail.until(lambda load: load["num_used_tokens"] == 0)


@pytest.mark.skipif(gpus() == 1, reason="needs two GPUs")
async def test_two_ranks_draft_together_beside_a_native_request(start):
    rng = random.Random(6)
    with start("--tp-size", 2, env=two_cores()) as server:
        async with aiohttp.ClientSession() as session:
            engine = await sglang.probe(Api(session, Endpoint(server.wait().url, API_KEY)), "")
            assert engine.facts.plugin and engine.facts.window < POOL // 2
            tail = Tail(server, session, engine.facts)
            for stream in range(2):
                open_both(tail, stream, ids(rng, 40))
            native = asyncio.create_task(tail.generate([1, 2], 12))
            for kept in ([1, 2, 3], [1, 4]):
                await agree(tail, [DraftRequest.of(0, kept, 4), DraftRequest.of(1, kept[:1], 2)])
            assert (await native)["output_ids"] == (await tail.generate([1, 2], 12))["output_ids"]
            tail.plugin.close(0)
            tail.plugin.close(1)
            await tail.until(lambda load: load["num_used_tokens"] == 0)


async def test_streams_give_way_in_a_small_sliding_window_pool(start):
    rng = random.Random(10)
    with start("--swa-full-tokens-ratio", 0.5, family="gpt-oss") as server:
        async with aiohttp.ClientSession() as session:
            engine = await sglang.probe(Api(session, Endpoint(server.wait().url, API_KEY)), "")
            assert engine.facts.plugin
            tail = Tail(server, session, engine.facts)
            prompts = [ids(rng, 200) for _ in range(3)]  # the full pool has room for these
            alone = await tail.generate(prompts, 40)
            await tail.flush()
            for stream in range(4):  # with their drafts they hold nearly all of that pool
                open_both(tail, stream, ids(rng, 5))
            requests = [DraftRequest.of(stream, (), 245) for stream in range(4)]
            before = await tail.plugin.draft(requests)
            assert [len(guess.tokens) for guess in before] == [245] * 4
            async with asyncio.timeout(60):
                beside = await tail.generate(prompts, 40)
            assert [each["output_ids"] for each in beside] == [a["output_ids"] for a in alone]
            assert not any(each["meta_info"]["num_retractions"] for each in beside)
            await agree(tail, [DraftRequest.of(s, before[s].tokens[:100], 4) for s in range(4)])
    assert "after a fault" not in server.output()


@pytest.mark.parametrize(
    ("family", "flags", "reason"),
    [
        (None, ("--max-running-requests", 1), "--max-running-requests 1"),
        ("gpt-oss", ("--swa-full-tokens-ratio", 0.3), "a sliding-window KV pool under half"),
        ("qwen3-next", (), "recurrent state"),
    ],
)
async def test_it_stays_off_where_it_cannot_work(start, family, flags, reason):
    with start(*flags, family=family) as server:
        async with aiohttp.ClientSession() as session:
            engine = await sglang.probe(Api(session, Endpoint(server.wait().url, API_KEY)), "")
            drafter = engine.drafter()
            drafter.open(0, [1, 2], None)
            (guess,) = await drafter.draft([DraftRequest.of(0, (), 2)])
    assert not engine.facts.plugin and guess.usage.generated == 2
    assert f"does not work with {reason}" in server.output()
