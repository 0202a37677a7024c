"""Which rank of a data-parallel tail each draft call goes to."""

from collections import Counter

import pytest

from spectre.gateway.speculation.drafts import DraftRequest
from tests.drafters.tail import Tail

TWO_RANKS = {"internal_states": [{}, {}]}  # the vLLM double always has two


def placed(tail):
    """The rank of each context since the last look, by the context's first id."""
    found = [
        (context[0], int(rank))
        for body, rank in zip(tail.calls, tail.ranks, strict=True)
        for context in body.get("input_ids") or [body["prompt"]]
    ]
    tail.calls.clear()
    tail.ranks.clear()
    return found


@pytest.fixture(params=["sglang", "vllm"])
async def tail(request):
    async with Tail(request.param, **TWO_RANKS) as tail:
        yield tail


async def test_streams_spread_evenly_and_each_stays_on_its_rank(tail):
    engine = await tail.engine()
    drafters = engine.drafter(), engine.drafter()  # of two targets
    seen = set()
    for length in (1, 20, 50):  # as when a prompt is read in slices
        for number, drafter in enumerate(drafters):
            streams = range(3)
            for stream in streams:
                drafter.open(stream, [10 * number + stream] * length, None)
            guesses = await drafter.draft(
                [DraftRequest.of(s, [1] * length, s) for s in streams][::-1]
            )
            assert [guess.tokens for guess in guesses] == [(7,), (7,), ()]
            await drafter.draft([DraftRequest.of(0, [], 1)])
        seen.update(placed(tail))
    assert len(seen) == 6 and Counter(rank for _, rank in seen) == {0: 3, 1: 3}


async def test_a_conversations_next_turn_goes_to_the_rank_that_has_its_last(tail):
    drafter = (await tail.engine()).drafter()
    for length in (20, 30, 50):
        for stream in range(12):
            drafter.open(stream, [stream] * length, None)
            await drafter.draft([DraftRequest.of(stream, [], 1)])
            drafter.close(stream)
    assert len(set(placed(tail))) == 12


async def test_samples_of_one_prompt_do_not_crowd_one_rank(tail):
    drafter = (await tail.engine()).drafter()
    for stream in range(16):
        drafter.open(stream, [5] * 40, None)
    await drafter.draft([DraftRequest.of(stream, [], 1) for stream in range(16)])
    counts = Counter(rank for _, rank in placed(tail))
    assert min(counts[0], counts[1]) >= 7


async def test_a_growing_text_stays_on_its_rank(tail):
    engine = await tail.engine("openai")
    for length in range(10, 300, 9):
        await engine.complete(("some words " * 30)[:length], 1, None)
    assert len(set(tail.ranks)) == 1 and tail.ranks[0] is not None


@pytest.mark.parametrize("settings", [{}, TWO_RANKS | {"elastic_ep_backend": "mooncake"}])
async def test_no_rank_is_named_where_there_is_one_or_where_one_may_leave(settings):
    async with Tail("sglang", **settings) as tail:
        await (await tail.engine()).complete("b", 1, None)
        assert tail.ranks == [None]


async def test_vllm_with_fewer_ranks_is_probed_again():
    async with Tail("vllm") as tail:
        engine = await tail.engine()
        tail.routes["/metrics"] = 'vllm:num_requests_running{engine="0"} 2.0\n'
        assert not await engine.unchanged()
