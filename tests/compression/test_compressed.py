import asyncio
import subprocess
import sys
from dataclasses import replace

import pytest

from spectre.compression import query, shorten
from spectre.gateway.config.schema import Compression
from spectre.gateway.drafters import compressor as compressor_module
from spectre.gateway.drafters.compressed import SHOWN_TOKENS, Compressed
from spectre.gateway.drafters.compressor import Compressor
from spectre.gateway.drafters.prompt_budget import Throughputs, prompt_budget
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from tests.compression.prompts import ANSWER, LEXICON, VOCABULARY, decode, haystack
from tests.compression.test_lingua import cued

WIDE = 1 << 20
# Drafts cost next to nothing, and the tail reads ten times as fast as the target.
FAST = Throughputs(tail_prefill=1e5, target_prefill=1e4, target_step=0.03, tail_token=1e-5)


class Recorder:
    """A drafter that notes each version of a prompt, and guesses the stream's number."""

    def __init__(self):
        self.versions = {}

    def open(self, stream, prompt, cache_salt):
        self.versions.setdefault(stream, []).append(list(prompt))

    def close(self, stream):
        self.versions.pop(stream, None)

    async def draft(self, requests):
        assert all(request.sequence in self.versions for request in requests)
        return [DraftResult((request.sequence,)) for request in requests]


@pytest.fixture
async def stack():
    compressors = []

    def build(vocabulary=VOCABULARY, throughputs=Throughputs, **settings):
        compressors.append(Compressor(Compression(**settings)))
        inner = Recorder()
        return Compressed(inner, compressors[-1], vocabulary, WIDE, throughputs), inner.versions

    yield build
    for compressor in compressors:
        await compressor.close()


async def settled():
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


@pytest.mark.parametrize(
    ("length", "settings", "window", "throughputs", "kept"),
    [
        (3000, {}, WIDE, Throughputs(), 3000),
        (9000, {}, WIDE, Throughputs(), 4096),
        (90_000, {}, WIDE, Throughputs(), 9000),
        (90_000, {}, WIDE, FAST, 90_000),
        (90_000, {}, 8192, FAST, 7168),
        (90_000, {}, WIDE, replace(FAST, cache_tokens=5000), 5000),
        (3000, {"keep": 0.1}, WIDE, FAST, 300),
        (256, {"keep": 0.1}, WIDE, FAST, 256),
        (3000, {"keep": 0.5}, 1024, FAST, 768),
        (90_000, {"method": "none"}, WIDE, Throughputs(cache_tokens=5000), 90_000),
        (90_000, {"method": "none"}, 1024, Throughputs(), 768),
    ],
)
def test_prompt_budget(length, settings, window, throughputs, kept):
    assert prompt_budget(length, Compression(**settings), window, throughputs) == kept


def test_a_slow_reader_gets_about_what_hides_behind_the_targets_prefill():
    throughputs = replace(FAST, tail_prefill=1000)
    assert 6000 <= prompt_budget(90_000, Compression(), WIDE, throughputs) <= 9000


def test_costly_drafts_shorten_a_prompt_less_where_they_were_measured_at_its_length():
    throughputs = replace(FAST, tail_token=0.002)
    short, long = (
        prompt_budget(30_000, Compression(), WIDE, throughputs, at) for at in (200, 30_000)
    )
    assert 4 * short <= long < 30_000


def test_more_is_kept_where_no_lookup_makes_up_for_the_cut():
    throughputs = Throughputs(150, 40, 0.3, 0.04)
    with_lookup, without = (
        prompt_budget(3000, Compression(), WIDE, replace(throughputs, lookup=lookup), 700)
        for lookup in (True, False)
    )
    assert 2 * with_lookup <= without


def test_the_length_kept_does_not_follow_every_change_of_pace():
    def kept(token, last=0):
        return prompt_budget(3000, Compression(), WIDE, Throughputs(150, 40, 0.3, token), 700, last)

    assert kept(0.03) != kept(0.04)
    assert kept(0.04, last=kept(0.03)) == kept(0.03)
    assert kept(0.12, last=2048) < 2048


async def test_a_prompt_that_is_being_shortened_holds_up_no_other(stack):
    drafter, versions = stack(keep=0.1)
    drafter.open(1, haystack(), None)
    drafter.open(2, [5, 6], None)
    both = [DraftRequest.of(1, (), 4), DraftRequest.of(2, (), 4)]
    assert await drafter.draft(both) == [DraftResult((), prefilling=True), DraftResult((2,))]
    await drafter.draft(both[:1])
    assert await drafter.draft(both) == [DraftResult((1,)), DraftResult((2,))]
    assert ANSWER in decode(versions[1][0]) and len(versions[1][0]) <= len(haystack()) // 10
    assert versions[2] == [[5, 6]]


async def test_a_stream_may_be_closed_or_replaced_meanwhile(stack):
    drafter, versions = stack(keep=0.1)
    for stream in (1, 2):
        drafter.open(stream, haystack(), None)
    waiting = asyncio.create_task(drafter.draft([DraftRequest.of(1, (), 4)]))
    await asyncio.sleep(0)
    drafter.close(1)
    drafter.open(2, [5], None)
    assert (await waiting)[0].tokens == ()
    await settled()
    assert versions == {2: [[5]]}
    assert await drafter.draft([DraftRequest.of(1, (), 4)]) == [DraftResult(())]


async def test_with_no_vocabulary_the_cut_is_by_position(stack):
    drafter, versions = stack(None, keep=0.1, method="query")
    drafter.open(1, range(1000), None)
    assert versions[1] == [[*range(25), *range(925, 1000)]]


async def test_a_failing_method_falls_back_with_one_warning(stack, monkeypatch, caplog):
    monkeypatch.setattr(query, "_scores", lambda *_: int("a secret"))
    drafter, versions = stack(keep=0.1, method="query")
    prompt = haystack()
    for stream in (1, 2):
        drafter.open(stream, prompt, None)
    await settled()
    expected = list(shorten.shorten(prompt, len(prompt) // 10, LEXICON, "head_tail"))
    assert versions == {1: [expected], 2: [expected]}
    assert caplog.messages == ["compression by query failed, so head and tail is used: ValueError"]


async def test_llmlingua_replaces_head_and_tail_and_is_cached_by_salt(stack, calls):
    drafter, versions = stack(keep=0.25, method="llmlingua", model=str(calls))
    prompt = haystack()
    for stream, salt in enumerate(["a", "a", "b"]):
        drafter.open(stream, prompt, salt)
        await settled()
    first, better = versions[0]
    assert first == list(shorten.shorten(prompt, len(prompt) // 4, LEXICON, "head_tail")) != better
    assert versions[1] == [better] and versions[2] == [first, better]
    assert len(calls.read_text().split()) == 2


async def test_llmlinguas_queue_and_cache_are_bounded(stack, calls, monkeypatch):
    monkeypatch.setattr(compressor_module, "MAX_WAITING", 1)
    monkeypatch.setattr(compressor_module, "CACHED_RESULTS", 1)
    drafter, versions = stack(keep=0.25, method="llmlingua", model=str(calls))
    for stream, salt in enumerate("aba"):
        drafter.open(stream, haystack(), salt)
        await settled()
    assert len(calls.read_text().split()) == 3
    for stream in (3, 4, 5):  # the worker never answers the first
        drafter.open(stream, cued(4), None)
    others = asyncio.all_tasks() - {asyncio.current_task()}
    done, waiting = await asyncio.wait(others, return_when=asyncio.FIRST_COMPLETED)
    assert (len(done), len(waiting)) == (1, 2) and len(versions[5]) == 1
    for stream in (3, 4):
        drafter.close(stream)


@pytest.mark.parametrize(("model", "cause"), [("missing", "no such model"), (None, "ValueError")])
async def test_llmlinguas_failure_leaves_head_and_tail(stack, calls, caplog, model, cause):
    drafter, versions = stack(keep=0.5, method="llmlingua", model=model or str(calls))
    for stream in (1, 2):
        drafter.open(stream, cued(2), None)
    await settled()
    assert [len(versions[stream]) for stream in (1, 2)] == [1, 1]
    assert len(caplog.messages) == 1 and caplog.messages[0].endswith(cause)


def test_importing_it_loads_nothing_heavy():
    code = "import sys, spectre.gateway.drafters.compressed; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "spectre.gateway.drafters.compressor" in loaded and "numpy" not in loaded


async def test_all_streams_together_are_shown_a_bounded_number_of_tokens(stack):
    drafter, versions = stack(vocabulary=None, method="none")
    prompt = range(100_000)
    for stream in range(64):
        drafter.open(stream, range(stream, stream + len(prompt)), None)
    lengths = [len(versions[stream][0]) for stream in range(64)]
    assert (lengths[0], lengths[-1]) == (len(prompt), 256)
    assert sum(lengths) <= SHOWN_TOKENS + 64 * 256
    for stream in range(64):
        drafter.close(stream)
    drafter.open(64, prompt, None)
    assert len(versions[64][0]) == len(prompt)


async def test_many_samples_leave_another_request_its_whole_prompt(stack):
    drafter, versions = stack(vocabulary=None, method="none")
    prompt = range(100_000)
    for stream in range(128):
        drafter.open(stream, prompt, None)
    drafter.open(128, range(30_000), None)
    assert len(versions[128][0]) == 30_000


async def test_the_samples_of_a_request_share_its_shortened_prompt():
    compressor, prompt = Compressor(Compression()), list(range(100)) * 30
    first, second, other = [
        await anext(compressor.versions(prompt, 500, VOCABULARY, salt)) for salt in "aab"
    ]
    assert first is second and first is not other and 0 < len(first) <= 500
    await compressor.close()
