"""How draft calls share a llama.cpp server's slots."""

import random

import pytest

from spectre.gateway.engines.llama_slots import IDLE_SECONDS, TAKEN_SECONDS, Lanes
from spectre.gateway.speculation.drafts import DraftRequest
from tests.drafters.tail import Tail


@pytest.mark.parametrize("slots", [1, 2, 3, 4, 9])
def test_streams_never_share_a_slot_nor_hold_over_half(slots):
    rng, lanes, held, taken = random.Random(slots), Lanes(slots), {}, set()
    for _ in range(2000):
        stream, event = rng.randrange(8), rng.random()
        if event < 0.2:
            lanes.release(stream)
            held.pop(stream, None)
        elif event < 0.3:
            taken = {slot for slot in range(slots) if rng.random() < 0.3}
            lanes.saw_taken(taken, 0)
        elif lane := lanes.find(stream, [stream], "", 0):
            assert lane.slot not in taken
            assert held.get(stream, lane.slot) in {lane.slot, *taken}
            held[stream] = lane.slot
        assert len(set(held.values())) == len(held) <= max(1, slots // 2)


def test_a_stream_without_a_slot_gets_one_that_is_closed_or_idle():
    lanes = Lanes(2)
    lane = lanes.find("a", [1], "", 0)
    assert lanes.find("b", [2], "", IDLE_SECONDS) is None
    assert lanes.find("b", [2], "", IDLE_SECONDS + 1) is lane
    assert lanes.find("a", [1], "", IDLE_SECONDS + 1) is None
    lanes.release("b")
    assert lanes.find("a", [1], "", IDLE_SECONDS + 1) is lane


def test_an_old_look_at_the_slots_bars_nothing():
    lanes = Lanes(1)
    lanes.saw_taken({0}, 0)
    assert lanes.find("a", [1], "", 0) is None
    assert lanes.find("a", [1], "", TAKEN_SECONDS + 1).slot == 0


async def test_a_text_goes_where_it_has_been():
    async with Tail("llama.cpp") as tail:
        engine = await tail.engine()
        for text in ("one two", "red green", "red green blue", "one two three"):
            await engine.complete(text, 1, None)
    assert [body["id_slot"] for body in tail.calls] == [3, 2, 2, 3]


async def test_two_targets_streams_of_one_number_get_two_slots():
    async with Tail("llama.cpp") as tail:
        engine = await tail.engine()
        drafters = [engine.drafter() for _ in range(3)]
        for drafter in drafters:
            drafter.open(1, [5], None)
        guesses = [(await drafter.draft([DraftRequest(1, [], 1)]))[0] for drafter in drafters * 2]
    assert [bool(guess.tokens) for guess in guesses] == [True, True, False] * 2
    assert [body["id_slot"] for body in tail.calls] == [3, 2, 3, 2]


def test_two_gateways_that_meet_in_one_slot_part():
    random.seed(0)
    gateways = Lanes(4), Lanes(4)
    lanes = [each.find("stream", [1], "", 0) for each in gateways]
    assert lanes[0].slot == lanes[1].slot
    for _ in range(12):
        slots = [lane.slot for lane in lanes]
        for each, theirs in zip(gateways, reversed(slots), strict=True):
            each.saw_borrowed({theirs})
    assert {lane.slot for lane in lanes} == {2, 3}
