import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre.engine_patches.protocol import Closed, Commit, Opened, Verdict
from spectre.gateway.speculation import history
from spectre.gateway.speculation.lookup import MAX_SOUGHT, OUTPUT, Lookup
from spectre.gateway.speculation.messages import Owned, Predicted, Send, Settings
from spectre.gateway.speculation.planner import Planner
from tests.speculation.test_controller import Listing
from tests.speculation.world import Script, World

# Among them, the halves of a surrogate pair.
tokens = st.lists(st.sampled_from([1, 2, 0xD800, 0xDC00, 150_000]), max_size=40)


def next_token(lookup):
    return lookup.match and lookup.continuation(lookup.match, (), 1)[0]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(tokens, st.lists(tokens.filter(bool), max_size=5), st.booleans())
def test_a_match_stays_real_however_the_tokens_are_committed(prompt, runs, every_token):
    lookup, output = Lookup(prompt, []), []
    for run in runs:
        lookup.commit(run, every_token=every_token)
        output += run
        if match := lookup.match:
            text = output if match.text == OUTPUT else prompt
            assert text[match.at - match.length : match.at] == (prompt + output)[-match.length :]
            assert next_token(lookup) == text[match.at]


def test_an_answer_that_loops_is_continued_past_its_own_end():
    lookup = Lookup([9], [1, 2, 1, 2])
    assert lookup.continuation(lookup.match, (), 5) == (1, 2, 1, 2, 1)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(tokens, tokens)
def test_a_match_is_real_and_a_fresh_search_finds_the_longest(prompt, output):
    lookup, context = Lookup(prompt, output), prompt + output
    occurrences = [
        (length, text[at])
        for text in (prompt, output)
        for at in range(1, len(text))
        for length in range(1, min(at, MAX_SOUGHT) + 1)
        if text[at - length : at] == context[-length:]
    ]
    if match := lookup.match:
        assert (match.length, next_token(lookup)) in occurrences
        assert match.length == max(occurrences)[0]
    else:
        assert not occurrences


def test_an_id_that_is_no_character_breaks_nothing():
    lookup = Lookup([5, 1 << 40, 6, 7], [6])
    assert next_token(lookup) == 7
    lookup.commit([1 << 40])


def test_after_an_edit_it_goes_on_where_the_copy_broke():
    text = [*range(100, 120), 7, 8, 41, 42, *range(200, 220), 7, 8, 51, 52]
    lookup = Lookup(text, [])
    for token in [*range(100, 120), 9, 8]:
        lookup.commit([token])
    assert next_token(lookup) == 41


def copying(length=400, every=60):
    """The answer is the prompt with a token changed now and then."""
    script = Script(length, acceptance=0.7)
    script.prompt = [50_000 + at if at % every == 0 else t for at, t in enumerate(script.tokens)]
    return script


def cpu(rows):
    return max(0.15, 0.025 * rows)


@pytest.mark.parametrize("tails", [(), ("tail",)])
@pytest.mark.parametrize("widths", [range(1, 9), (1, 3, 5, 8)], ids=["ragged", "padded"])
def test_a_copied_text_runs_at_nearly_full_width_with_or_without_a_tail(tails, widths):
    world = World("auto", step=cpu, call=lambda n: 0.012 * n, tails=tails, widths=widths)
    made, seconds = world.run([copying()])
    assert made * cpu(1) / seconds > 4
    assert world.accepted["lookup"] > 0.8 * world.accepted.total()


def test_it_also_works_in_a_padded_batch():
    world = World(
        "auto", step=lambda rows: 0.03 + 1e-4 * rows, call=None, tails=(), widths=(1, 3, 8)
    )
    made, seconds = world.run([copying(300, every) for every in range(40, 48)])
    assert made * 0.031 / seconds > 3.5


def test_rows_that_were_timed_in_a_slow_period_come_back_into_use():
    world = World("auto", step=lambda rows: 0.1, call=None, tails=())
    for rows, seconds in [(4, 0.1), *[(5, 0.2)] * 20, (4, 0.1)]:
        world.planner.step_time.observe(rows, seconds)
    for _ in range(2):
        made, seconds = world.run([copying(600, every) for every in range(40, 44)])
    assert made * 0.1 / seconds > 3


def test_matches_that_mislead_cost_next_to_nothing():
    script, rand = Script(600, 0.7), random.Random(0)
    script.prompt, script.tokens = ([rand.randint(1, 30) for _ in range(600)] for _ in range(2))
    world = World("auto", step=lambda rows: 0.1 + 0.03 * rows, call=None, tails=())
    made, seconds = world.run([script])
    assert made * 0.13 / seconds > 0.98


def drafts(controller, *events):
    commands = controller.handle(*events)
    return [draft.tokens for c in commands if isinstance(c, Send) for draft in c.drafts]


def opened(sequence, salt=None):
    return Opened(tag="g.1", sequence=sequence, prompt=(99,), cache_salt=salt)


ANSWER = tuple(range(1, 30))


def test_a_prediction_is_drafted_from_its_first_token():
    controller = Listing(Planner(Settings()), vocab_size=100)
    controller.handle(opened(1))
    (draft,) = drafts(controller, Predicted(1, ANSWER))
    assert draft[:4] == ANSWER[:4]


@pytest.mark.parametrize("unknown", [100, 1 << 20, 1 << 30, 1 << 40])
def test_a_lookup_ends_before_an_id_that_the_target_lacks(unknown):
    text = (*ANSWER[:14], unknown, *ANSWER[14:])
    controller = Listing(Planner(Settings()), vocab_size=100)
    controller.handle(Opened(tag="g.1", sequence=1, prompt=text), opened(2))
    assert drafts(controller, Predicted(2, text[12:])) == [ANSWER[12:14]]
    assert drafts(controller, Verdict(commits=(Commit(1, 0, ANSWER[:12]),))) == [ANSWER[12:14]]


@pytest.mark.parametrize(
    ("owner", "salt", "found"),
    [(b"one", "s", True), (b"two", "s", False), (b"one", "t", False), (None, "s", False)],
)
def test_earlier_answers_are_drafted_for_the_same_tenant_alone(owner, salt, found):
    controller = Listing(Planner(Settings()), vocab_size=100)
    controller.handle(Owned(1, b"one"), opened(1, "s"), Verdict(commits=(Commit(1, 0, ANSWER),)))
    controller.handle(
        Closed(sequence=1, reason="stop"), *[Owned(2, owner)] * bool(owner), opened(2, salt)
    )
    sent = drafts(controller, Verdict(commits=(Commit(2, 0, ANSWER[:12]),)))
    assert [draft[:3] for draft in sent] == [ANSWER[12:15]] * found


def test_the_history_is_bounded_for_each_tenant_and_in_all(monkeypatch):
    monkeypatch.setattr(history, "TENANT_TOKENS", 100)
    monkeypatch.setattr(history, "TOTAL_TOKENS", 1000)
    kept = history.History()
    for tenant in range(50):
        for letter in "abc":
            kept.add(tenant, letter * 60)
    assert kept.of(49) == "b" * 40 + "c" * 60
    assert sum(bool(kept.of(tenant)) for tenant in range(50)) == 4
