"""A tail's forks, against calls for the same contexts.

An idle SGLang checks its pools and exits if they are not whole, so a leak fails every later test.
"""

import asyncio
import random

import aiohttp
import pytest
from msgspec.structs import replace

from benchmarks.harness.servers import until_async
from spectre.engine_patches.protocol import Sampling
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines import sglang
from spectre.gateway.engines.http import Api
from spectre.gateway.speculation.drafts import DraftRequest
from tests.engine import tail_probe
from tests.engine.miniature.models import VOCAB_SIZE
from tests.engine.tails import API_KEY, SLOTS, Tail, ids, starter, update

ROWS = SLOTS // 2


@pytest.fixture(scope="module", params=["plain", "overlap-and-graphs"])
def server(request, tmp_path_factory, new_log):
    as_on_gpus = {"SPECTRE_CPU_OVERLAP": "1", tail_probe.GRAPHS: str(SLOTS)}
    with starter(tmp_path_factory, new_log)(
        env=as_on_gpus if "graphs" in request.param else {}
    ) as engine:
        yield engine.wait()


@pytest.fixture
async def tail(server):
    async with aiohttp.ClientSession() as session:
        facts = (await sglang.probe(Api(session, Endpoint(server.url, API_KEY)), "")).facts
        tail = Tail(server, session, facts)
        await tail.flush()
        yield tail
    assert server.process.poll() is None, server.output()[-3000:]
    assert "after a fault" not in server.output()


def forked(request, result):
    """A plain request for each of its forks."""
    for back, token in request.forks:
        kept = request.draft[: len(request.draft) - back]
        draft = [*kept, result.runners_up[0][0] if token is None else token]
        position = request.position - back + 1
        yield replace(request, draft=draft, count=request.count - 1, position=position, forks=())


async def test_forks_equal_the_stock_routes_drafts_and_leave_their_stream_as_it_was(tail):
    rng, answers, branches = random.Random(0), {0: [], 1: []}, 0
    for stream in answers:
        prompt = ids(rng, rng.choice([3, 90]))
        tail.plugin.open(stream, prompt, None)
        tail.stock.open(stream, prompt, None)
    for _ in range(12):
        requests = []
        for stream, answer in answers.items():
            backs = rng.sample(range(1, 1 + len(answer))[:6], min(len(answer), 2))
            forks = (0, None), *((back, rng.randrange(256)) for back in backs)
            requests.append(
                replace(DraftRequest.of(stream, answer, rng.randint(2, 6)), forks=forks)
            )
        for request, result in zip(requests, await tail.plugin.draft(requests), strict=True):
            plain = [replace(request, forks=()), *forked(request, result)]
            for each, ours in zip(plain, (result, *result.branches), strict=True):
                (theirs,) = await tail.stock.draft([each])
                assert ours.tokens == theirs.tokens
                assert ours.confidences == pytest.approx(theirs.confidences, abs=1e-3)
            branches += len(result.branches)
            taken = rng.choice(list(zip(plain, (result, *result.branches), strict=True)))
            answers[request.sequence] = [*taken[0].draft, *taken[1].tokens]
    assert branches == 2 + 11 * 6


async def test_forks_take_no_further_passes_and_read_no_context_again(tail):
    tail.plugin.open(0, list(range(100, 160)), None)
    request = DraftRequest.of(0, [1, 2, 3], 5)
    await tail.plugin.draft([replace(request, count=1)])
    tail.trace()
    forks = (0, None), (1, 9), (2, 9), (3, 9)
    (result,) = await tail.plugin.draft([replace(request, forks=forks)])
    assert [len(branch.tokens) for branch in result.branches] == [4] * 4
    assert tail.trace().replace("n", "") == "ddddd"


async def test_a_sampled_fork_draws_with_the_noise_of_its_own_positions(tail):
    tail.plugin.open(0, ids(random.Random(1), 30), None)
    request = replace(
        DraftRequest.of(0, [1, 2, 3], 8),
        sampling=Sampling(1.0, noise_key=7, top_k=8),
        position=3,
        forks=((0, None), (2, 9)),
    )
    (result,) = await tail.plugin.draft([request])
    for each, ours in zip(forked(request, result), result.branches, strict=True):
        assert ours.tokens == (await tail.plugin.draft([each]))[0].tokens


async def test_where_rows_are_short_every_stream_gets_its_first_forks(tail):
    assert tail.facts.max_rows == ROWS
    forks = [[1, token] for token in range(16)]
    _, reply = await tail.call(*(update([5, 6, 7], 3, forks=forks) for _ in range(3)))
    assert [len(draft["branches"]) for draft in reply["drafts"]] == [2, 2, 1]


async def test_cancelled_calls_and_native_requests_get_the_forks_memory_back(tail):
    rng, forks = random.Random(2), [[1, token] for token in range(4)]

    async def forked_call():
        tail.trace()
        call = asyncio.create_task(tail.call(update(ids(rng, 20), 250, forks=forks)))
        await until_async(lambda: tail.server.trace.read_text().count("d") > 2)
        return call

    call = await forked_call()
    await asyncio.gather(*(tail.generate(ids(rng, 100), 10) for _ in range(SLOTS)))
    assert len((await call)[1]["drafts"][0]["branches"]) == len(forks)
    (await forked_call()).cancel()
    await tail.generate([1], 10)
    await tail.flush()
    _, reply = await tail.call(update([5], 150, forks=[[0, None]] * 16))
    assert len(reply["drafts"][0]["branches"]) == ROWS - 1


@pytest.mark.parametrize(
    ("fork", "code"),
    [([3, 1], "malformed"), ([1, None], "malformed"), ([1, VOCAB_SIZE], "token_out_of_range")],
)
async def test_a_fork_outside_the_context_or_the_vocabulary_is_refused(tail, fork, code):
    status, reply = await tail.call(update([5, 6], forks=[fork]))
    assert (status, reply["error"]["code"]) == (400, code)
