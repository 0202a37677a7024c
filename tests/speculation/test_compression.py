import asyncio
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre.compression.head_tail import head_and_tail
from spectre.gateway.drafters.base import Request
from spectre.gateway.drafters.compressed import Compressed


class Recorder:
    """A drafter that notes the contexts that it is shown."""

    def __init__(self):
        self.prompts, self.calls = {}, []

    def open(self, stream, prompt, cache_salt):
        self.prompts[stream] = list(prompt)

    def close(self, stream):
        del self.prompts[stream]

    async def draft(self, requests):
        self.calls += [([*self.prompts[r.stream], *r.continuation], r.count) for r in requests]
        return [[] for _ in requests]


def test_head_and_tail():
    assert head_and_tail(range(100), 8) == [0, 1, 94, 95, 96, 97, 98, 99]
    assert head_and_tail("abc", 3) == ["a", "b", "c"]
    assert head_and_tail("abc", 0) == []
    with pytest.raises(ValueError, match="negative"):
        head_and_tail("abc", -1)


@pytest.mark.parametrize(("length", "kept"), [(2000, 2000), (9000, 2048), (50_000, 5000)])
def test_a_long_prompt_is_cut_to_a_tenth(length, kept):
    inner = Recorder()
    Compressed(inner, window=1 << 20).open(1, range(length), None)
    assert len(inner.prompts[1]) == kept
    assert (inner.prompts[1][0], inner.prompts[1][-1]) == (0, length - 1)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(32, 300), st.integers(1, 600))
def test_a_growing_answer_always_fits_the_window_and_mostly_keeps_its_prefix(window, length):
    inner = Recorder()
    drafter = Compressed(inner, window)
    drafter.open(1, range(length), None)

    async def answer():
        for end in range(length, length + 400):
            await drafter.draft([Request(1, range(length, end), 4)])

    asyncio.run(answer())
    contexts = [context for context, _ in inner.calls]
    assert all(len(context) + count < window for context, count in inner.calls)
    assert [context[-1] for context in contexts] == list(range(length - 1, length + 399))
    cuts = sum(new[:-1] != old for old, new in pairwise(contexts))
    assert cuts <= 1 + 400 / (window // 20)
    drafter.close(1)
    assert not inner.prompts
