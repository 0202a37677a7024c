"""Pairs of model families: thinking modes, tool results, special tokens and BOS."""

import random
import re
from itertools import permutations

import pytest

from spectre.gateway.drafters.by_text import ByText
from spectre.gateway.drafters.mapped import Mapped
from spectre.gateway.drafters.translated import Translated
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.vocabulary.id_map import difference
from tests.vocabulary.doubles import Completions, Recorder, text
from tests.vocabulary.families import FAMILIES
from tests.vocabulary.test_conversations import MESSAGES
from tests.vocabulary.test_translation import guess

QWEN = [name for name, family in FAMILIES.items() if family.size == FAMILIES["qwen2"].size]
ASKED, CLOSED = "Whose?<|im_end|>\n<|im_start|>assistant\n", "<think>\n\n</think>\n\n"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
WAYS = ["", "/routes", "/lazy"]


def drafter_for(families, ours, theirs, recorder):
    """As the gateway pairs them."""
    target, tail = families[ours], families[theirs]
    if len({FAMILIES[name.partition("/")[0]].size for name in (ours, theirs)}) > 1:
        return Translated(recorder, target, tail)
    return Mapped(recorder, target, tail) if difference(target, tail) else recorder


async def shown(families, ours, theirs, messages=MESSAGES, thinking=None, answer=""):
    target, recorder = families[ours], Recorder()
    drafter = drafter_for(families, ours, theirs, recorder)
    drafter.open(0, await target.tokenize(await target.render(messages, thinking)), None)
    ids = await target.encode(answer)
    for at in range(len(ids) + 1):  # a token at a time, since markers may have several
        await drafter.draft([DraftRequest.of(0, ids[:at], 4, settled=max(0, at - 2))])
    return b"".join(await families[theirs].look_up(recorder.shown[-1])).decode()


@pytest.mark.parametrize(("ours", "theirs"), list(permutations(FAMILIES, 2)))
async def test_every_tail_gets_the_messages_as_its_own_template_writes_them(ours, theirs, families):
    seen, own = await shown(families, ours, theirs), await families[theirs].render(MESSAGES)
    if (
        "<|User|>" in FAMILIES[ours].template
    ):  # a tail of its own family gets its messages as they are
        seen, own = (re.sub("</?think>", "", each) for each in (seen, own))
    assert seen.partition("Whose?")[:2] == own.partition("Whose?")[:2]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("ours", "thinking", "answer", "expected"),
    [
        ("llama3", None, "", CLOSED),
        ("llama3", None, "Mine", CLOSED + "Mine"),
        ("qwen2", None, "Mine", CLOSED + "Mine"),
        ("qwen3-instruct", None, "", CLOSED),
        ("qwen3-instruct", None, "Mine", CLOSED + "Mine"),
        ("qwen3-instruct", None, "<think>\nHm", "<think>\nHm"),
        *[(name, False, "Mine", CLOSED + "Mine") for name in ("v3.1", "v4")],
        *[(name, True, "", "<think>\n") for name in ("v3.1", "v4", "r1-distill")],
        *[(n, True, "Hm</think>So", "<think>\nHm</think>So") for n in ("v3.1", "v4", "r1-distill")],
        ("gpt-oss", None, ANALYSIS + "Hm", "<think>\nHm"),
        ("gpt-oss", None, FINAL + "So", CLOSED + "So"),
        (
            "gpt-oss",
            None,
            f"{ANALYSIS}Hm<|end|><|start|>assistant{FINAL}So",
            "<think>\nHm\n</think>\n\nSo",
        ),
    ],
)
async def test_a_tail_thinks_when_its_target_does(ours, thinking, answer, expected, way, families):
    ours += way and "/routes"
    seen = await shown(families, ours, "qwen3" + way, thinking=thinking, answer=answer)
    assert seen.endswith(ASKED + expected)
    assert seen.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhat is")
    assert "assistant\nA face.<|im_end|>" in seen


@pytest.mark.parametrize(
    ("theirs", "thinks", "answers"),
    [
        ("v3.1", "<|Assistant|><think>\nHm", "<|Assistant|><think></think>So"),
        ("v4", "<|Assistant|><think>\nHm", "<|Assistant|></think>So"),
        ("r1-distill", "<|Assistant|><think>\nHm", "<|Assistant|><think>\n\n</think>\n\nSo"),
        ("gpt-oss", f"assistant{ANALYSIS}\nHm", f"<|start|>assistant{FINAL}So"),
        ("llama3", "<|end_header_id|>\n\n<think>\nHm", "<|end_header_id|>\n\nSo"),
        ("qwen2", ASKED + "<think>\nHm", ASKED + "So"),
    ],
)
async def test_each_tail_gets_its_own_markers_for_either_mode(theirs, thinks, answers, families):
    on = await shown(families, "qwen3", theirs, thinking=True, answer="<think>\nHm")
    off = await shown(families, "qwen3", theirs, thinking=False, answer="So")
    assert on.endswith(thinks) and off.endswith(answers) and off.count("Whose?") == 1


async def test_a_tail_that_cannot_think_sees_the_targets_reasoning_as_text(families):
    seen = await shown(families, "r1-distill", "qwen2", answer="Hm</think>So")
    assert seen.endswith(ASKED + "<think>\nHm</think>So")


@pytest.mark.parametrize("theirs", ["qwen3", "llama3"])
@pytest.mark.parametrize("ours", ["gpt-oss", "llama3", "v3.1", "v4", "r1-distill", "qwen2"])
async def test_a_tools_result_is_never_the_assistants(ours, theirs, families):
    function = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    result = {"role": "tool", "name": "get_weather", "content": "Sleet"}
    messages = [MESSAGES[1], call, result, result, *MESSAGES[2:], call, result]
    seen = await shown(families, ours, theirs, messages, answer="Cold")
    start = "<|im_start|>" if theirs == "qwen3" else "<|start_header_id|>"
    turns = [turn for turn in seen.split(start)[1:] if not turn.startswith("system")]
    for word, role, count in [
        ("Sleet", "ipython" if ours == theirs else "user", 3),
        ("Oslo", "assistant", 2),
        ("A face", "assistant", 1),
        ("Cold", "assistant", 1),
    ]:
        assert seen.count(word) == count
        assert all(turn.startswith(role) for turn in turns if word in turn)


@pytest.mark.parametrize("way", WAYS)
def test_only_pairs_that_differ_are_mapped(way, families):
    def why(ours, theirs):
        return difference(families[ours], families[theirs + way])

    assert [why(name, name) for name in FAMILIES] == [None] * len(FAMILIES)
    assert why("qwen3", "qwen3-instruct") is None or way == "/lazy"
    assert "thinking mode" in why("qwen2", "qwen3")
    assert "'<think>' in the target" in why("qwen3", "qwen2")
    assert all(why("r1-distill", name) and why(name, "r1-distill") for name in QWEN[:3])


@pytest.mark.parametrize("way", WAYS)
async def test_special_tokens_are_mapped_both_ways_and_text_keeps_its_ids(way, families):
    target, tail, recorder = families["r1-distill"], families["qwen3"], Recorder()
    drafter = drafter_for(families, "r1-distill", "qwen3" + way, recorder)
    letters = [token for letter in " the harbour" for token in await target.encode(letter)]
    assert letters != await target.encode(" the harbour")
    before, after = [await target.encode(t) for t in ("<s><|User|>So", "<|Assistant|><think>\n")]
    drafter.open(0, [*before, *letters, *after], None)
    cases = {"</think>So<|im_end|>": "</think>So</s>", "So the<|im_start|>user": "So the"}
    for theirs, ours in cases.items():
        tokens = tuple(await tail.encode(theirs))
        seconds = [(token, 0.25) for token in await tail.encode("<|im_start|><|im_end|>")]
        reply = DraftResult(tokens, (0.5,) * len(tokens), runners_up=tuple(seconds))
        recorder.reply = lambda *_, reply=reply: reply
        given = await guess(drafter, [*letters, *await target.encode("</think></s>")], 16)
        assert list(given.tokens) == await target.encode(ours)
        assert len(given.confidences) == len(given.tokens)
        assert given.runners_up == ((given.tokens[0], 0), (*await target.encode("</s>"), 0.25))
    frames = "<|im_start|>user\nSo", "<|im_end|>\n<|im_start|>assistant\n<think>\n"
    before, after, end = [await tail.encode(t) for t in (*frames, "</think><|im_end|>")]
    assert recorder.shown[-1] == [*before, *letters, *after, *letters, *end]


@pytest.mark.parametrize("ours", ["r1-distill", "qwen3-instruct", "gpt-oss", "llama3"])
async def test_what_a_tail_is_told_is_settled_never_changes(ours, families):
    target, recorder, rng = families[ours], Recorder(), random.Random(8)
    drafter = drafter_for(families, ours, "qwen3", recorder)
    drafter.open(0, await target.tokenize(await target.render(MESSAGES)), None)
    pool = [*target.marked, *await target.encode(text(rng, 400))]
    answer, fixed = [], []
    for _ in range(200):
        guessed = rng.choices(pool, k=rng.randrange(6))
        await drafter.draft([DraftRequest.of(0, answer + guessed, 4, settled=len(answer))])
        request = recorder.requests[-1]
        assert list(request.continuation[: len(fixed)]) == fixed
        assert len(fixed) <= request.settled <= len(request.continuation)
        fixed = list(request.continuation[: request.settled])
        answer += rng.choices(pool, k=rng.randrange(5))
    assert len(fixed) > len(request.continuation) / 2


@pytest.mark.parametrize("named", [False, True], ids=["bare", "with-tokenizer"])
@pytest.mark.parametrize("adds", [True, False], ids=["adds-bos", "adds-none"])
@pytest.mark.parametrize("ours", ["llama3", "llama3/routes", "qwen2", "v4"])
async def test_a_text_tail_reads_one_bos(ours, adds, named, families, family_files):
    target, tail, tokenizer = families[ours], families["llama3"], family_files["llama3"][1]
    if not adds:
        tokenizer = tokenizer.from_str(tokenizer.to_str())
        tokenizer.post_processor = None
    engine = Completions(tokenizer, render=tail.render)
    drafter = ByText(engine, target, tail if named else None)
    drafter.open(0, await target.tokenize(await target.render(MESSAGES)), None)
    await guess(drafter, await target.encode("So"))
    expected = await tail.tokenize(await tail.render(MESSAGES) + "So")
    assert tokenizer.encode(engine.shown[-1]).ids == expected
