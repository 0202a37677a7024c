"""Templates, special tokens, and the window of a tail that takes only text."""

import random
from itertools import pairwise

import pytest

from spectre.gateway.drafters.by_text import ByText
from spectre.gateway.drafters.translated import Translated
from spectre.gateway.engines.base import DraftRejected
from spectre.gateway.speculation.drafts import DraftResult
from tests.vocabulary.doubles import Completions, Recorder, Script, text
from tests.vocabulary.test_translation import guess

TURNS = {"system": "Be brief.", "user": "What is 🙂?\n\nTell me.", "assistant": "A face."}
MESSAGES = [{"role": r, "content": c} for r, c in [*TURNS.items(), ("user", "Whose?")]]
TRANSCRIPT = (
    "Be brief.\n\nQuestion: What is 🙂?\n\nTell me.\n\nAnswer:\nA face.\n\n"
    "Question: Whose?\n\nAnswer:\n"
)


async def shown(target, tail, prompt, continuation=""):
    recorder = Recorder()
    drafter = Translated(recorder, target, tail)
    drafter.open(0, await target.tokenize(prompt), None)
    await guess(drafter, await target.encode(continuation))
    return b"".join(await tail.look_up(recorder.shown[-1])).decode()


@pytest.mark.parametrize(("ours", "theirs"), [("smol", "spm"), ("smol/routes", "spm/lazy")])
async def test_a_tail_gets_the_conversation_in_its_own_template(ours, theirs, vocabularies):
    target, tail = vocabularies[ours], vocabularies[theirs]
    seen = await shown(target, tail, await target.render(MESSAGES) + "It is", " mine<|im_end|>")
    first = {"role": "user", "content": f"{TURNS['system']}\n\n{TURNS['user']}"}
    expected = await tail.render([first, *MESSAGES[2:]]) + "It is mine</s>"
    # This tokenizer puts a space after each special token.
    assert seen == expected.replace("s>[", "s> [")


async def test_messages_are_found_in_a_sentencepiece_prompt(vocabularies):
    target, tail = vocabularies["spm"], vocabularies["smol"]
    assert await shown(target, tail, await target.render(MESSAGES[1:])) == await tail.render(
        MESSAGES[1:]
    )


async def test_a_tail_without_a_template_gets_a_transcript(vocabularies):
    target, tail = vocabularies["smol"], vocabularies["gpt2"]
    prompt = await target.render(MESSAGES)
    assert await shown(target, tail, prompt, "Mine") == TRANSCRIPT + "Mine"
    # Compression may cut a frame in two.
    torn = prompt.replace("assistant\nA face.<|im_end|>\n<|im_start|>user\n", "")
    seen = await shown(target, tail, torn, "Mine")
    assert "<|" not in seen and "Tell me.\nWhose?" in seen


async def test_other_prompts_pass_as_text_without_unknown_special_tokens(vocabularies):
    seen = await shown(vocabularies["smol"], vocabularies["gpt2"], "<repo_name>a\ndef f", "(x)")
    assert seen == "a\ndef f(x)"


async def test_a_draft_ends_the_targets_turn_and_stops_at_unknown_special_tokens(vocabularies):
    target, tail, recorder = vocabularies["smol"], vocabularies["spm"], Recorder()
    drafter = Translated(recorder, target, tail)
    drafter.open(0, await target.encode("That is all"), None)
    for theirs, ours in {".</s>": ".<|im_end|>", ".<s>.": "."}.items():
        reply = DraftResult(tuple(await tail.encode(theirs)))
        recorder.reply = lambda *_, reply=reply: reply
        assert list((await guess(drafter, ())).tokens) == await target.encode(ours)


async def test_a_text_tail_that_knows_the_targets_markers_gets_them(vocabularies, tokenizers):
    target = vocabularies["smol"]
    prompt = await target.render(MESSAGES)
    for name, expected in {"smol": prompt, "gpt2": TRANSCRIPT}.items():
        engine = Completions(tokenizers[name], Script(await target.encode(prompt + "Mine.")))
        drafter = ByText(engine, target)
        drafter.open(0, await target.encode(prompt), None)
        given = await guess(drafter, await target.encode("Mine"))
        assert engine.shown[-1] == expected + "Mine"
        assert target.spell(given.tokens) == [b".", b"<|im_end|>"] * (name == "smol")


@pytest.mark.parametrize("name", ["gpt2", "smol"])
async def test_text_stays_inside_the_window_and_is_seldom_cut(name, vocabularies, tokenizers):
    target, engine = vocabularies["smol"], Completions(tokenizers[name], window=512)
    sample = text(random.Random(7), 900)
    ids, drafter = await target.encode(sample), ByText(engine, target)
    drafter.open(0, ids[:2000], None)
    places = range(2000, 2600, 4)
    assert not any([(await guess(drafter, ids[2000:at])).prefilling for at in places])
    texts = engine.shown[-len(places) :]
    assert all(seen.startswith(sample[:20]) and len(seen) > 150 for seen in texts)
    assert 0 < sum(not b.startswith(a[:-8]) for a, b in pairwise(texts)) <= len(texts) / 8


async def test_a_refusal_shrinks_the_text_but_not_for_ever(vocabularies, tokenizers):
    target, engine = vocabularies["smol"], Completions(tokenizers["gpt2"], window=2048, limit=300)
    drafter = ByText(engine, target)
    drafter.open(0, await target.encode("Many words follow here. " * 1000), None)
    reading = [(await guess(drafter, ())).prefilling for _ in range(5)]
    assert reading[0] and not reading[-1] and engine.shown[-1].endswith("follow here.")
    engine.limit = 1
    with pytest.raises(DraftRejected):
        for _ in range(9):
            await guess(drafter, ())


async def test_passing_refusals_do_not_shrink_a_text_that_was_taken(vocabularies, tokenizers):
    target, engine = vocabularies["smol"], Completions(tokenizers["gpt2"], window=2048)
    drafter = ByText(engine, target)
    drafter.open(0, await target.encode("Many words follow here. " * 20), None)
    await guess(drafter, ())
    engine.limit = 1
    for _ in range(4):
        with pytest.raises(DraftRejected):
            await guess(drafter, ())
    engine.limit = 2048
    await guess(drafter, ())
    assert engine.shown[-1] == engine.shown[-2]
