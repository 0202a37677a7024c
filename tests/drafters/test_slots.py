"""How draft calls share a llama.cpp server's slots."""

import random

import pytest

from spectre.gateway.engines.llama_slots import IDLE_SECONDS, OBSERVATION_SECONDS, SlotAllocator
from spectre.gateway.speculation.drafts import DraftRequest
from tests.drafters.tail import Tail


@pytest.mark.parametrize("slots", [1, 2, 3, 4, 9])
def test_streams_never_share_a_slot_nor_hold_over_half(slots):
    rng, allocator, held, taken = random.Random(slots), SlotAllocator(slots), {}, set()
    for _ in range(2000):
        stream, event = rng.randrange(8), rng.random()
        if event < 0.2:
            allocator.release(stream)
            held.pop(stream, None)
        elif event < 0.3:
            taken = {slot for slot in range(slots) if rng.random() < 0.3}
            allocator.observe_native(taken, 0)
        elif lease := allocator.find(stream, [stream], "", 0):
            assert lease.slot not in taken
            assert held.get(stream, lease.slot) in {lease.slot, *taken}
            held[stream] = lease.slot
        assert len(set(held.values())) == len(held) <= max(1, slots // 2)


def test_a_stream_without_a_slot_gets_one_that_is_closed_or_idle():
    allocator = SlotAllocator(2)
    lease = allocator.find("a", [1], "", 0)
    assert allocator.find("b", [2], "", IDLE_SECONDS) is None
    assert allocator.find("b", [2], "", IDLE_SECONDS + 1) is lease
    assert allocator.find("a", [1], "", IDLE_SECONDS + 1) is None
    allocator.release("b")
    assert allocator.find("a", [1], "", IDLE_SECONDS + 1) is lease


def test_an_old_look_at_the_slots_bars_nothing():
    allocator = SlotAllocator(1)
    allocator.observe_native({0}, 0)
    assert allocator.find("a", [1], "", 0) is None
    assert allocator.find("a", [1], "", OBSERVATION_SECONDS + 1).slot == 0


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
        guesses = [
            (await drafter.draft([DraftRequest.of(1, [], 1)]))[0] for drafter in drafters * 2
        ]
    assert [bool(guess.tokens) for guess in guesses] == [True, True, False] * 2
    assert [body["id_slot"] for body in tail.calls] == [3, 2, 3, 2]


def test_two_gateways_that_meet_in_one_slot_part():
    random.seed(0)
    gateways = SlotAllocator(4), SlotAllocator(4)
    leases = [each.find("stream", [1], "", 0) for each in gateways]
    assert leases[0].slot == leases[1].slot
    for _ in range(12):
        slots = [lease.slot for lease in leases]
        for each, theirs in zip(gateways, reversed(slots), strict=True):
            each.observe_other_gateways({theirs})
    assert {lease.slot for lease in leases} == {2, 3}
