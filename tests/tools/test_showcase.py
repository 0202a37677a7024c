import pytest

from spectre.gateway.tools.demo.showcase import mark, split, summary
from spectre.gateway.tools.stream import Answer, Arrival
from spectre.gateway.tools.terminal import printable


def answer(*steps, ids=(1, 2, 3, 4, 5)):
    return Answer(tuple(Arrival(*step) for step in steps), 7, stepwise=True, ids=ids)


FAST = answer((1, 1, "Water"), (2, 4, " them well and"), (3, 5, " go"))
PLAIN = answer((1, 1, "Water"), (5, 5, " them well and go"))


def test_all_of_a_step_but_its_last_token_is_marked():
    pieces = split(FAST, [0, len("Water them well"), len("Water them well and")])
    assert mark(pieces, colour=False) == "Water [them well] and go"
    assert mark(pieces, colour=True) == "Water \x1b[4;32mthem well\x1b[0m and go"


@pytest.mark.parametrize("hostile", ["\x1b]0;x\x07", "\x9b2J", "\r", "\b", "\u202e", "\ud800"])
def test_model_text_cannot_drive_the_terminal(hostile):
    shown = mark([(hostile, True), (hostile, False)], colour=False)
    assert shown.isascii() and shown.isprintable()


def test_ordinary_text_is_left_alone():
    text = "Grüße,\n\t你好 👩\u200d🎨"
    assert printable(text, keep="\n\t") == text


def test_the_summary_gives_both_speeds_and_their_ratio():
    words = " ".join(summary(PLAIN, FAST, exact=False).split())
    assert "Without drafts 1.00 tokens/s" in words and "With drafts 2.00 tokens/s" in words
    assert "Speed-up 2.00x Drafted 2 of 5 tokens, 2.00 tokens a step The answers are equal" in words


@pytest.mark.parametrize(("exact", "cause"), [(False, "rounding"), (True, "please report")])
def test_the_summary_admits_a_difference(exact, cause):
    other = answer((1, 1, "Water"), (2, 5, " them less and go"), ids=(1, 2, 9, 4, 5))
    text = summary(PLAIN, other, exact=exact)
    assert "part after 2 tokens" in text and cause in text


def test_an_answer_of_one_token_has_no_ratio():
    short = answer((1, 1, "No"), ids=(1,))
    assert "Speed-up" not in summary(short, short, exact=False)


def test_under_the_interpreter_there_is_no_time_and_the_summary_says_why():
    text = summary(PLAIN, FAST, exact=True, timed=False)
    assert "2.00 tokens a step" in text and "are equal" in text and "Triton's interpreter" in text
    assert "Speed-up" not in text and "tokens/s" not in text
