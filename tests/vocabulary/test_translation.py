"""Properties of the way there and back, on text with emoji, CJK, code and runs of spaces."""

import asyncio
import random
from dataclasses import replace

import pytest

from spectre.gateway.drafters.by_text import ByText
from spectre.gateway.drafters.translated import Translated
from spectre.gateway.engines.base import DrafterError
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult, Usage
from spectre.gateway.speculation.lookup import common_length
from tests.vocabulary.doubles import Completions, Recorder, Script, encode, text

PAIRS = [
    *[("smol", "gpt2"), ("gpt2", "smol"), ("smol", "spm"), ("spm", "smol"), ("smol", "tiktoken")],
    *[("tiktoken", "spm"), ("smol/routes", "spm/lazy"), ("spm/routes", "gpt2/lazy")],
]


async def guess(drafter, continuation, count=4, stream=0):
    return (await drafter.draft([DraftRequest.of(stream, tuple(continuation), count)]))[0]


async def share_right(drafter, ids):
    """Of all places in the text, those where the draft starts with the true token."""
    drafter.open(0, ids[:3], None)
    right = 0
    for at in range(3, len(ids)):
        given = await guess(drafter, ids[3:at])
        assert len(given.tokens) <= 4 and len(given.confidences) in (0, len(given.tokens))
        right += common_length(given.tokens, ids[at:]) > 0
    return right / (len(ids) - 3)


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
async def test_the_tail_sees_the_text_through_any_rollback(ours, theirs, vocabularies, tokenizers):
    target, tail, rng = vocabularies[ours], vocabularies[theirs], random.Random(3)
    recorder, source = Recorder(), await target.encode(text(rng, 400))
    drafter = Translated(recorder, target, tail)
    prompt, continuation, cached = source[:50], [], []
    drafter.open(0, prompt, None)
    for _ in range(150):
        kept = len(continuation) - min(len(continuation), rng.choice([0, 0, 1, 2, 9]))
        wrong = await target.encode(text(rng, 1)[2:])
        true = source[50 : 50 + kept + rng.randrange(12)]
        stayed = common_length(continuation, true)
        rolled_back = sum(map(len, target.spell(continuation[stayed:])))
        continuation = true
        if b"".join(target.spell(true[-1:])).isascii():
            continuation = true + wrong[: rng.randrange(3)]
        await guess(drafter, continuation)
        ids, whole = recorder.shown[-1], b"".join(target.spell(prompt + continuation))
        shown = b"".join(await tail.look_up(ids))
        assert whole.startswith(shown) and len(whole) - len(shown) <= 4
        lost = await tail.look_up(cached[common_length(cached, ids) :])
        assert sum(map(len, lost)) <= rolled_back + 32  # the rest stays in the tail's cache
        cached = ids


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
async def test_what_a_tail_drafts_comes_back_as_that_text(ours, theirs, vocabularies):
    target, tail, rng = vocabularies[ours], vocabularies[theirs], random.Random(4)
    sample = text(rng, 80).encode()
    ids, recorder = await target.encode(sample.decode()), Recorder()
    drafter, drafted = Translated(recorder, target, tail), 0
    drafter.open(0, ids[:3], None)
    for at in range(3, len(ids)):
        recorder.reply = lambda *_: DraftResult(())
        await guess(drafter, ids[3:at])
        rest = sample[len(b"".join(await tail.look_up(recorder.shown[-1]))) :]
        tokens = tuple(await tail.encode(rest.decode()))
        recorder.reply = lambda *_, tokens=tokens: DraftResult(tokens)
        given = (await guess(drafter, ids[3:at], 48)).tokens
        assert sample.startswith(b"".join(target.spell([*ids[:at], *given])))
        drafted += common_length(given, ids[at:]) > 0
    assert drafted == len(ids) - 3


@pytest.mark.parametrize("name", ["smol", "gpt2"])
async def test_a_tail_with_the_same_tokens_loses_almost_nothing(name, vocabularies, tokenizers):
    vocabulary = vocabularies[name]
    ids = encode(tokenizers[name], text(random.Random(5), 150))
    assert await share_right(Translated(Recorder(Script(ids)), vocabulary, vocabulary), ids) > 0.93
    engine = Completions(tokenizers[name], Script(ids))
    assert await share_right(ByText(engine, vocabulary), ids) > 0.93


async def test_a_number_is_healed_for_a_tail_that_joins_digits(vocabularies, tokenizers):
    sample = "It was in 1999, or 250 days and 12 hours later.\n\nThen it cost 75 cents"
    ids, script = (encode(tokenizers[name], sample) for name in ("smol", "gpt2"))
    target, tail = vocabularies["smol"], vocabularies["gpt2"]
    assert await share_right(Translated(Recorder(Script(script)), target, tail), ids) == 1
    engine = Completions(tokenizers["gpt2"], Script(script))
    assert await share_right(ByText(engine, target), ids) == 1


async def test_confidences_usage_and_reading_are_carried_over(vocabularies):
    target, tail = vocabularies["smol"], vocabularies["gpt2"]
    tokens, usage = await tail.encode(" 25\n    x"), Usage(9, 8, 7)
    assert tail.spell(tokens) == [b" 25", b"\n", b" ", b" ", b" ", b" x"]
    reply = DraftResult(tuple(tokens), (0.25, 0.5, 0.5, 1, 1, 0.75), prefilling=True, usage=usage)
    drafter = Translated(Recorder(lambda *_: reply), target, tail)
    drafter.open(0, await target.encode("We have"), None)
    given = await guess(drafter, (), 6)
    assert target.spell(given.tokens) == [b" ", b"2", b"5", b"\n   ", b" x"]
    assert given.confidences == (0.25, 1, 1, 0.25, 0.75)
    assert (given.prefilling, given.usage) == (True, usage)


@pytest.mark.parametrize("unit", [" one two", "鬱", " "])
async def test_a_call_tokenizes_only_the_end_of_a_long_context(unit, vocabularies):
    sizes = []

    async def tokenize(text):
        sizes.append(len(text.encode()))
        return await vocabularies["gpt2"].tokenize(text)

    target, recorder = vocabularies["smol"], Recorder()
    tail = replace(vocabularies["gpt2"], tokenize=tokenize)
    drafter, ids = Translated(recorder, target, tail), await target.encode(unit * 12000)
    drafter.open(0, ids, None)
    await guess(drafter, ids[:-30])
    assert max(sizes) <= 16384
    sizes.clear()
    await guess(drafter, ids)
    assert sum(sizes) < 2000
    assert b"".join(tail.spell(recorder.shown[-1])) == (unit * 24000).encode()


async def test_garbage_from_a_tail_is_at_worst_a_wrong_draft(vocabularies):
    target, tail, rng = vocabularies["smol"], vocabularies["gpt2"], random.Random(6)

    def garbage(ids, count):
        pool = [-1, 10**9, 50256, *range(94, 256)]
        return DraftResult(tuple(rng.choices(pool, k=rng.choice([0, 3, 5000]))), (0.5,))

    drafter = Translated(Recorder(garbage), target, tail)
    drafter.open(0, [], None)
    for _ in range(200):
        given = await guess(drafter, rng.choices(range(50000), k=rng.randrange(9)))
        assert len(given.tokens) <= 4 and all(0 <= t < len(target.pieces) for t in given.tokens)


async def test_a_stream_may_be_closed_or_opened_anew_during_a_call(vocabularies):
    target, tail, recorder = vocabularies["smol"], vocabularies["gpt2"], Recorder()
    drafter, old = Translated(recorder, target, tail), await target.encode("old " * 5000)
    for stream in (0, 1):
        drafter.open(stream, old, None)
    call = asyncio.create_task(
        drafter.draft([DraftRequest.of(0, (), 4), DraftRequest.of(1, (), 4)])
    )
    for _ in range(2):
        await asyncio.sleep(0)
    drafter.close(0)
    drafter.open(1, await target.encode("a new prompt"), None)
    assert await call == [DraftResult(()), DraftResult(())] and recorder.prompts == {}
    await guess(drafter, (), stream=1)
    assert [b"".join(tail.spell(ids)) for ids in recorder.shown] == [b"a new prompt"]


async def test_the_targets_failing_route_is_not_held_against_the_tail(vocabularies):
    down = False

    async def tokenize(text):
        if down:
            raise DrafterError("/tokenize answered 503")
        return await vocabularies["smol"].tokenize(text)

    target = replace(vocabularies["smol"], tokenize=tokenize)
    drafter = Translated(Recorder(lambda *_: DraftResult((262,))), target, vocabularies["gpt2"])
    drafter.open(0, await target.encode("This is"), None)
    assert target.spell((await guess(drafter, ())).tokens) == [b" the"]
    down = True
    assert await guess(drafter, ()) == DraftResult(())
