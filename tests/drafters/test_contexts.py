"""What a tail is shown of a long prompt, and of an answer that outgrows its window."""

import asyncio
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre.gateway.drafters.chunked_prefill import OPENED_AT_ONCE, ChunkedPrefill, PrefillStats
from spectre.gateway.drafters.windowed import Windowed
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult


class Recorder:
    """A drafter that notes the contexts that it is shown."""

    def __init__(self):
        self.prompts, self.calls = {}, []

    def open(self, stream, prompt, cache_salt):
        self.prompts[stream] = list(prompt)

    def close(self, stream):
        del self.prompts[stream]

    async def draft(self, requests):
        self.calls += [([*self.prompts[r.sequence], *r.continuation], r.count) for r in requests]
        return [DraftResult((7,) * r.count) for r in requests]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(32, 300), st.integers(1, 600))
def test_a_growing_answer_always_fits_the_window_and_mostly_keeps_its_prefix(window, length):
    inner = Recorder()
    drafter = Windowed(inner, window)
    drafter.open(1, range(length), None)

    async def answer():
        for end in range(length, length + 400):
            await drafter.draft([DraftRequest.of(1, range(length, end), 4)])

    asyncio.run(answer())
    contexts = [context for context, _ in inner.calls]
    assert all(len(context) + count < window for context, count in inner.calls)
    assert [context[-1] for context in contexts] == list(range(length - 1, length + 399))
    cuts = sum(new[:-1] != old for old, new in pairwise(contexts))
    assert cuts <= 1 + 400 / (window // 20)
    drafter.close(1)
    assert not inner.prompts


def sliced(step=1, ranks=1):
    inner, stats = Recorder(), PrefillStats(cache_tokens=None, step=step, ranks=ranks)
    stats.observe(tokens=1000, seconds=1)
    return inner, ChunkedPrefill(inner, stats, seconds=lambda: 0.1)


async def read(drafter, inner, stream, prompt, salt=None):
    """The length of each context until the first draft."""
    inner.calls.clear()
    drafter.open(stream, prompt, salt)
    while (guess := (await drafter.draft([DraftRequest.of(stream, [5], 3)]))[0]).prefilling:
        assert not guess.tokens
    assert (guess.tokens, inner.calls[-1][0]) == ((7, 7, 7), [*prompt, 5])
    return [len(context) for context, _ in inner.calls]


async def test_a_long_prompt_is_read_in_slices_and_its_next_turn_from_where_it_ended():
    inner, drafter = sliced()
    assert await read(drafter, inner, 1, range(350)) == [100, 200, 300, 351]
    assert await read(drafter, inner, 2, range(500)) == [420, 501]
    assert await read(drafter, inner, 3, range(150), salt="another tenant") == [100, 151]


@pytest.mark.parametrize(
    ("step", "first", "second"),
    [(64, [64, 128, 192, 256, 351], [384, 448, 501]), (256, [256, 351], [501])],
)
async def test_slices_end_where_the_tail_can_cache(step, first, second):
    inner, drafter = sliced(step)
    assert await read(drafter, inner, 1, range(350)) == first
    assert await read(drafter, inner, 2, range(500)) == second


async def test_new_prompts_share_one_slice_and_hold_up_no_draft():
    inner, drafter = sliced()
    await read(drafter, inner, 1, range(10))
    for stream in (2, 3):
        drafter.open(stream, range(stream, 300), None)
    inner.calls.clear()
    guesses = await drafter.draft([DraftRequest.of(stream, [], 2) for stream in (2, 3, 1)])
    assert [guess.prefilling for guess in guesses] == [True, True, False]
    assert [len(context) for context, _ in inner.calls] == [100, 10]


async def test_further_samples_of_a_prompt_are_not_read_again_nor_all_opened_at_once():
    _, drafter = sliced()
    for stream in range(4):
        drafter.open(stream, range(OPENED_AT_ONCE // 2), None)
    unread = []
    while unread[-1:] != [0]:
        guesses = await drafter.draft([DraftRequest.of(stream, [], 2) for stream in range(4)])
        unread.append(sum(guess.prefilling for guess in guesses))
    assert unread[-4:] == [4, 3, 1, 0]


async def test_on_a_data_parallel_tail_every_sample_is_read_in_slices():
    inner, drafter = sliced(ranks=2)
    first, second = [await read(drafter, inner, stream, list(range(1000))) for stream in range(2)]
    assert first == second and len(second) >= 10
