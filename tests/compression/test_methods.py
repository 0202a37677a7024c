import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from spectre.compression.head_tail import head_and_tail
from spectre.compression.shorten import Lexicon, shorten, shorten_text
from tests.compression.prompts import (
    ANSWER,
    LEXICON,
    QUESTION,
    TABLE,
    TEMPLATES,
    chat,
    decode,
    encode,
    haystack,
    is_subsequence,
    prose,
)

METHODS = ("auto", "head_tail", "query")
seeded = settings(derandomize=True, deadline=None, max_examples=25)


def test_head_and_tail():
    assert head_and_tail(range(100), 8) == [0, 1, 94, 95, 96, 97, 98, 99]
    assert head_and_tail("abc", 3) == ["a", "b", "c"]
    assert head_and_tail("abc", 0) == []
    with pytest.raises(ValueError, match="negative"):
        head_and_tail("abc", -1)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="negative"):
        shorten([1], -1, LEXICON)
    with pytest.raises(ValueError, match="head_tail, query, not 'best'"):
        shorten([1], 1, LEXICON, "best")


@pytest.mark.parametrize("method", METHODS)
@settings(seeded, max_examples=80)
@given(st.lists(st.integers(-1, 20) | st.integers(0, len(TABLE) + 9), max_size=300), st.data())
def test_any_ids_give_a_subsequence_within_the_budget(method, ids, data):
    budget = data.draw(st.integers(0, len(ids) + 1))
    short = list(shorten(ids, budget, LEXICON, method))
    assert len(short) <= budget and is_subsequence(short, ids)
    assert short == ids or budget < len(ids)
    assert short[-1:] == ids[-1:] or budget == 0


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("method", METHODS)
@settings(seeded, max_examples=15)
@given(st.lists(st.integers(1, 30), min_size=3, max_size=40), st.integers(256, 900))
def test_the_result_is_a_conversation_with_its_start_and_question(method, template, sizes, budget):
    bodies = [prose(size, seed) for seed, size in enumerate(sizes[: len(sizes) // 2 * 2])]
    bodies[-1] += QUESTION
    text = decode(shorten(chat(*bodies, template=template), budget, LEXICON, method))

    def message(role):
        opening, closing = TEMPLATES[template](role)
        return re.escape(opening).replace(r"w1\ w2\ w3\ w4\ w5\ w6\ w7", "[^<]*"), re.escape(
            closing
        )

    system, user, assistant = ("[^<]*".join(message(r)) for r in ("system", "user", "assistant"))
    assert re.fullmatch(f"{system}{user}({assistant}{user})*{message('assistant')[0]}", text)
    assert bodies[0][:20] in text and QUESTION in text


@pytest.mark.parametrize("method", ["head_tail", "query"])
@seeded
@given(st.integers(256, 2000))
def test_cuts_fall_between_sentences_and_use_most_of_the_budget(method, budget):
    whole = haystack()
    short = shorten(whole, budget, LEXICON, method)
    sentences = [set(re.findall(r" [\w ]+[.?]", decode(ids))) for ids in (short, whole)]
    assert sentences[0] < sentences[1]
    assert len(short) > budget * (0.95 if method == "query" else 0.55)


@pytest.mark.parametrize("method", ["auto", "head_tail"])
@pytest.mark.parametrize("budget", [lambda n: 2048, lambda n: n // 2], ids=["fixed", "share"])
def test_most_turns_of_a_conversation_only_add_to_the_result(method, budget):
    bodies = [prose(300)] + [prose(3, seed) + QUESTION for seed in range(1, 160)]
    turns = [chat(*bodies[:end]) for end in range(40, 160, 2)]
    results = [shorten(turn, budget(len(turn)), LEXICON, method) for turn in turns]
    assert all(len(short) < len(turn) for short, turn in zip(results, turns, strict=True))
    misses = sum(new[: len(old)] != old for old, new in pairwise(results))
    assert misses <= len(turns) // 4


@pytest.mark.parametrize("question_first", [False, True])
def test_query_finds_the_passage_that_head_and_tail_drops(question_first):
    prompt = haystack(question_first=question_first)
    texts = {method: decode(shorten(prompt, 300, LEXICON, method)) for method in METHODS}
    assert [ANSWER in texts[method] for method in METHODS] == [True, False, True]
    assert all(QUESTION in text for text in texts.values())


def test_query_needs_no_question_mark_and_keeps_the_next_sentence():
    answer = " The vault. it opens with 7 4 2."
    prompt = encode(prose(150, 1) + answer + prose(150, 2) + " Find the vault.")
    assert answer in decode(shorten(prompt, 400, LEXICON, "query"))


def test_among_weak_matches_query_keeps_the_start_but_a_late_answer_still_wins():
    # Every sentence matches one word of the question, and the later ones a little better.
    early, late = " the w1 w2 w3 w4 w5.", " the w6 w7 w8 w9."
    edge = " it." * 40  # the words at both ends count as a part of the question
    prompt = encode(edge + early * 200 + late * 200 + ANSWER + edge + QUESTION)
    text = decode(shorten(prompt, 600, LEXICON, "query"))
    assert text.count(early) > 5 * text.count(late) and ANSWER in text


def test_the_order_of_words_counts():
    decoys = "".join(prose(10, seed) + " 2 w1 4 w2 7." for seed in range(20))
    prompt = encode(decoys + " 7 4 2 opens the vault with it." + decoys + " What is 7 4 2?")
    assert "opens the vault" in decode(shorten(prompt, 200, LEXICON, "query"))


@pytest.mark.parametrize("method", METHODS)
def test_no_character_is_split_in_a_text_with_no_spaces_or_stops(method):
    data = "".join(chr(0x4E00 + n * 7 % 997) for n in range(2000)).encode()
    short = shorten(list(data), 601, Lexicon([bytes([n]) for n in range(256)]), method)
    assert 100 < len(bytes(short.tolist()).decode()) <= 200


@pytest.mark.parametrize("model", [None, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_text_in_and_text_out(model):
    tokenizer = model and Tokenizer.from_pretrained(model)
    filler = "".join(f"Lot {n} holds {n * 7} crates of tea. " for n in range(200))
    fact, closing = (
        "Zoë 🦊 hid the key in 東京.",
        "Where is the key?<|im_end|>\n<|im_start|>assistant\n",
    )
    text = f"<|im_start|>user\n{filler}{fact} {filler}{closing}"
    short = shorten_text(text, 200, tokenizer=tokenizer)
    assert short.startswith("<|im_start|>user\nLot 0") and short.endswith(closing)
    assert fact in short and len(short) < len(text) // 10
    assert shorten_text(text, len(text), tokenizer=tokenizer) == text
    assert shorten_text("", 0, tokenizer=tokenizer) == ""
