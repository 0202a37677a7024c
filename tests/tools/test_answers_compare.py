"""What `spectre check --answers` takes for rounding, and what for a wrong answer."""

from dataclasses import replace

import pytest

from spectre.gateway.tools.check.answers import compare
from spectre.gateway.tools.check.answers.reply import Reply, Score, Seen

SURE, TIE = {1: -0.1, 2: -3.0, 3: -5.0}, {1: -0.7, 2: -0.8, 3: -5.0}
ALLOWED = 0.4


def reply(*steps, streamed=False, **seen):
    """Each step is the chosen id and the logprobs of the candidates."""
    ids = tuple(token for token, _ in steps)
    ranked = [dict(sorted(top.items(), key=lambda item: -item[1])) for _, top in steps]
    scores = [
        Score(str(token), top[token], tuple(top.values()))
        for token, top in zip(ids, ranked, strict=True)
    ]
    whole = Seen("".join(map(str, ids)), "", [], "length", None, len(ids))._replace(**seen)
    return Reply(whole, (0,), ids, streamed, scores, [] if streamed else ranked)


PLAIN = reply((1, SURE), (1, TIE), (1, SURE))


def outcome(drafted, twin=PLAIN):
    return compare.compare(drafted, PLAIN, twin, ALLOWED)


def test_rounding_may_move_logprobs_and_turn_a_near_tie():
    assert outcome(reply((1, {1: -0.12, 2: -2.8}), (1, TIE), (1, SURE))) == (None, 3, False)
    assert outcome(reply((1, SURE), (2, {2: -0.7, 1: -0.8}), (3, {3: 0.0}))) == (None, 1, True)


@pytest.mark.parametrize(
    ("drafted", "said"),
    [
        (replace(reply((2, SURE)), scores=None), "token 0 is id 2, not 1, which is no near tie"),
        (reply((9, {9: 0.0})), "at least 4.90 lower"),
        (reply((1, {1: -0.3, 2: -1.7}), (1, TIE), (1, SURE)), "token 0 are off by 1.50"),
        (reply((1, SURE), (2, {2: -0.4, 1: -1.0})), "token 1 are off by 0.70"),
        (reply((1, SURE), (2, TIE)), "its own logprobs do not rank first"),
        (reply((1, SURE), (1, TIE)), "it has 2 tokens, not 3"),
        (reply((1, SURE), (1, TIE), (1, SURE), (1, SURE)), "it has 4 tokens, not 3"),
        (replace(PLAIN, seen=PLAIN.seen._replace(text="11")), "its text is '11', not '111'"),
        (replace(PLAIN, seen=PLAIN.seen._replace(tool_calls=[("f", "")])), "its tool_calls"),
        (replace(PLAIN, seen=PLAIN.seen._replace(completion_tokens=5)), "its completion_tokens"),
        (replace(PLAIN, streamed=True, scores=PLAIN.scores[:2]), "token 2 has no logprob"),
        (reply((1, SURE), (1, SURE), (1, SURE), streamed=True), "token 1 is off by 0.60"),
    ],
)
def test_all_else_is_a_difference(drafted, said):
    assert said in outcome(drafted).difference


def test_a_stream_may_be_laid_out_as_the_plain_stream_or_as_the_whole_reply():
    twin = replace(PLAIN, streamed=True, seen=PLAIN.seen._replace(text="111\n"))
    assert outcome(twin, twin).difference is None
    assert outcome(replace(PLAIN, streamed=True), twin).difference is None


def test_raw_logprobs_do_not_rank_a_penalized_choice_but_still_have_to_agree():
    def unranked(drafted):
        return compare.compare(drafted, PLAIN, PLAIN, ALLOWED, ranked=False)

    assert unranked(reply((2, SURE))) == (None, 0, True)
    assert "off by" in unranked(reply((2, {1: -0.3, 2: -1.7}))).difference


def test_the_tolerance_follows_the_measured_rounding_between_bounds():
    single, half = {"dtype": "float32"}, {"dtype": "auto"}
    assert compare.tolerance(1e-5, [single, single]) == 0.01
    assert compare.tolerance(0, [single, half]) == 0.4
    assert compare.tolerance(0.2, [half]) == pytest.approx(0.6)
    assert compare.tolerance(30, [half]) == 1


def test_a_count_is_beyond_chance_by_the_binomial_tail():
    assert not compare.beyond_chance(0, 0, 0.05)
    assert not compare.beyond_chance(3, 40, 0.05)
    assert compare.beyond_chance(8, 12, 0.125)
