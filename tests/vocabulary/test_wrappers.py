"""What every wrapper of a drafter owes: all fields passed on, one copy of a prompt, and turns."""

import asyncio
import gc
import importlib
import inspect
import pkgutil
import random
import weakref
from array import array

import pytest

from spectre.engine_patches.protocol import Sampling
from spectre.gateway import drafters
from spectre.gateway.config import schema
from spectre.gateway.drafters.by_text import ByText
from spectre.gateway.drafters.chunked_prefill import ChunkedPrefill, PrefillStats
from spectre.gateway.drafters.compressed import Compressed
from spectre.gateway.drafters.compressor import Compressor
from spectre.gateway.drafters.mapped import Mapped
from spectre.gateway.drafters.prompt_budget import Throughputs
from spectre.gateway.drafters.translated import Translated
from spectre.gateway.drafters.windowed import Windowed
from spectre.gateway.engines.base import Engine, EngineFacts
from spectre.gateway.engines.probe import TextOnly
from spectre.gateway.engines.vllm import VllmEngine
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult, Usage
from spectre.gateway.vocabulary.bridge import SLICE
from tests.vocabulary.doubles import Completions, Recorder, text
from tests.vocabulary.test_translation import guess

# The tail's family, for an R1-like target, and the wrapper around that tail.
WRAPPERS = {
    Compressed: (
        "r1-distill",
        lambda inner, *_: Compressed(
            inner, Compressor(schema.Compression()), None, 4096, Throughputs
        ),
    ),
    ChunkedPrefill: (
        "r1-distill",
        lambda inner, *_: ChunkedPrefill(inner, PrefillStats(None), lambda: 1),
    ),
    Windowed: ("r1-distill", lambda inner, *_: Windowed(inner, 256)),
    Mapped: ("qwen3", Mapped),
    Translated: ("v4", Translated),
}


def test_every_wrapper_is_listed_here():
    names = (f"{drafters.__name__}.{m.name}" for m in pkgutil.iter_modules(drafters.__path__))
    classes = {c for name in names for c in vars(importlib.import_module(name)).values()
               if inspect.isclass(c) and hasattr(c, "draft")}  # fmt: skip
    assert {c for c in classes if "drafter" in inspect.signature(c).parameters} == set(WRAPPERS)


@pytest.mark.parametrize("wrapper", WRAPPERS, ids=lambda wrapper: wrapper.__name__)
async def test_a_wrapper_passes_on_every_field_in_the_right_vocabulary(wrapper, families):
    """A field that is added to the request or the result fails here until it has a value below."""
    theirs, build = WRAPPERS[wrapper]
    target, tail = families["r1-distill"], families[theirs]

    same_ids = wrapper not in (Mapped, Translated)

    async def reply_of(vocabulary):
        tokens = tuple(await vocabulary.encode("</think><think>"))
        runners_up = tuple(zip(reversed(tokens), (0.25, 0.125), strict=True))
        return {
            "tokens": tokens,
            "confidences": (0.5, 0.75),
            "prefilling": True,
            "usage": Usage(3, 2, 1),
            "runners_up": runners_up,
            "branches": (DraftResult(tokens),) if same_ids else (),
        }

    reply, expected = DraftResult(**await reply_of(tail)), await reply_of(target)
    assert set(expected) == set(DraftResult.__struct_fields__)
    answer = await target.encode(" the harbour isn't" * 100)
    asked = {
        "sequence": 7,
        "answer": answer,
        "draft": (),
        "count": 4,
        "settled": len(answer),
        "brief": True,
        "sampling": Sampling(1.0, noise_key=5),
        "position": len(answer),
        "forks": ((0, None),),
    }
    assert set(asked) == set(DraftRequest.__struct_fields__)

    recorder = Recorder(lambda *_: reply)
    drafter = build(recorder, target, tail)
    drafter.open(7, array("I", await target.encode("So")), None)
    (given,) = await drafter.draft([DraftRequest(**asked)])
    assert {name: getattr(given, name) for name in expected} == expected
    (passed,) = recorder.requests
    assert (passed.sequence, passed.brief) == (7, True) and passed.count >= 4
    assert passed.forks == (asked["forks"] if same_ids else ())
    if wrapper is Translated:  # the noise is by token id, so it means nothing to other ids
        assert passed.sampling is None
    else:
        assert (passed.sampling, passed.position) == (asked["sampling"], len(answer))
    assert b"".join(tail.spell(recorder.shown[-1])).endswith(b" the harbour isn't" * 3)
    assert len(passed.continuation) - 16 <= passed.settled <= len(passed.continuation)


def test_an_engine_that_is_made_to_draft_by_text_keeps_every_method():
    engine = VllmEngine(None, EngineFacts("abc", 8, 64, {}))
    wrapper = TextOnly(engine)
    for name, method in inspect.getmembers(Engine, inspect.isfunction):
        if not name.startswith("_"):
            bound = method.__get__(wrapper)
            assert inspect.signature(getattr(wrapper, name)) == inspect.signature(bound)


async def test_second_choices_count_only_where_the_target_has_a_token_for_them(vocabularies):
    target, tail = vocabularies["smol"], vocabularies["gpt2"]
    tokens, seconds = await tail.encode(" 25 old cats"), await tail.encode(" many 1999 dogs")
    reply = DraftResult(tuple(tokens), runners_up=tuple(zip(seconds, (0.1, 0.2, 0.3), strict=True)))
    drafter = Translated(Recorder(lambda *_: reply), target, tail)
    drafter.open(0, await target.encode("We have"), None)
    given = await guess(drafter, (), 8)
    assert target.spell(given.tokens) == [b" ", b"2", b"5", b" old", b" cats"]
    others = {at: (*target.spell([t]), p) for at, (t, p) in enumerate(given.runners_up) if p}
    assert others == {0: (b" many", 0.1), 4: (b" dogs", 0.3)}
    # The tail has to write the space before a number again.
    seconds = [*await tail.encode(" 7"), *seconds[:1]]
    reply = DraftResult(tuple(tokens), runners_up=tuple((token, 0.5) for token in seconds))
    given = await guess(drafter, await target.encode(" "), 8)
    assert target.spell(token for token, _ in given.runners_up)[:3] == [b"7", b"5", b" many"]


class Watched(array):
    """Counts the tokens that are read from it."""

    read = 0

    def __getitem__(self, index):
        part = super().__getitem__(index)
        Watched.read += len(part) if isinstance(index, slice) else 1
        return part


@pytest.fixture
async def long_prompt(families):
    target, rng = families["r1-distill"], random.Random(9)
    roles = ["user", "assistant"] * 150 + ["user"]
    messages = [{"role": role, "content": text(rng, rng.choice([1, 60]))} for role in roles]
    messages[100]["content"] = text(rng, 8000)
    return Watched("I", await target.tokenize(await target.render(messages))), messages


def build(way, families, family_files, recorder):
    target = families["r1-distill"]
    if way == "text":
        engine = Completions(family_files["qwen3"][1], window=1 << 20)
        return ByText(engine, target, families["qwen3"])
    return {"mapped": Mapped, "translated": Translated}[way](recorder, target, families["qwen3"])


@pytest.mark.parametrize("way", ["mapped", "translated", "text"])
async def test_long_prompts_are_read_a_slice_at_a_time_and_samples_share_one(
    way, long_prompt, families, family_files
):
    (prompt, messages), recorder = long_prompt, Recorder()
    drafter = build(way, families, family_files, recorder)
    for stream in range(12):  # three requests with four samples
        drafter.open(stream, prompt, f"tenant {stream % 3}")
    Watched.read, most = 0, 0
    call = asyncio.create_task(
        drafter.draft([DraftRequest.of(stream, (), 4) for stream in range(12)])
    )
    while not call.done():
        before = Watched.read
        await asyncio.sleep(0)
        most = max(most, Watched.read - before)
    await call
    assert most <= 3 * SLICE < len(prompt) / 2
    assert 3 * len(prompt) < Watched.read < 7 * len(prompt)  # to find the messages, and to map them
    if way != "text":
        tail = families["qwen3"]
        assert recorder.shown[-1] == await tail.tokenize(await tail.render(messages) + "<think>\n")


@pytest.mark.parametrize("way", ["mapped", "translated", "text"])
async def test_a_prompt_is_shared_only_with_its_equals_and_ends_with_them(
    way, families, family_files
):
    target, recorder = families["r1-distill"], Recorder()
    drafter = build(way, families, family_files, recorder)
    ids = await target.encode(" the harbour" * 200)
    prompts = [array("I", [ids[0], token, *ids]) for token in await target.encode("ab")]
    for stream, prompt in enumerate(prompts):
        drafter.open(stream, prompt, None)
    await drafter.draft([DraftRequest.of(0, (), 4), DraftRequest.of(1, (), 4)])
    one, other = drafter._engine.shown[-2:] if way == "text" else recorder.shown
    assert one != other
    references = list(map(weakref.ref, prompts))
    del prompts, prompt
    for stream in (0, 1):
        drafter.close(stream)
    await asyncio.sleep(0)
    gc.collect()
    assert [reference() for reference in references] == [None, None]
