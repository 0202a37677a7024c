"""However a context grows and is rolled back, the tail is given exactly that context."""

import json
import random
from array import array

import pytest

from spectre.engine_patches.draft_protocol import checksum
from spectre.gateway.engines.json_context import JsonContext
from spectre.gateway.engines.sglang_plugin import _Stream
from spectre.gateway.speculation.drafts import DraftRequest

SIZE = 90  # the target has ids up to 99


def requests(rand):
    answer = []
    for _ in range(30):
        answer += rand.choices(range(100), k=rand.randrange(4))
        tokens = answer + rand.choices(range(100), k=rand.randrange(4))
        settled = rand.choice([len(answer)] * 5 + [0])
        yield DraftRequest.of(1, rand.choice([tuple(tokens), array("q", tokens)]), 4, settled)


def whole(prompt, request):
    return [token for token in (*prompt, *request.continuation) if token < SIZE] or [0]


@pytest.mark.parametrize("seed", range(20))
def test_as_json(seed):
    rand = random.Random(seed)
    prompt = rand.choices(range(100), k=seed % 4)
    context = JsonContext(prompt, None, SIZE)
    for request in requests(rand):
        assert json.loads(b"".join(context.pieces(request))) == whole(prompt, request)


@pytest.mark.parametrize("seed", range(20))
def test_as_updates_some_of_which_are_lost(seed):
    rand, held = random.Random(seed), array("q")
    stream = _Stream(array("I", rand.choices(range(SIZE), k=seed % 4)), "salt")
    for request in requests(rand):
        if rand.random() < 0.1:  # as when a further slice of the prompt is read
            stream.prompt, stream.settled = stream.prompt[:2] + array("I", [7, 8]), None
        update = stream.update(request, SIZE)
        if rand.random() < 0.1:
            continue  # cancelled before it arrived
        if update.keep > len(held) or checksum(held, update.keep) != update.checksum:
            stream.reset()
            update = stream.update(request, SIZE)
        held = held[: update.keep] + array("q", update.tokens)
        assert held.tolist() == whole(stream.prompt, request)
        assert bool(update.cache_salt) == (update.keep == 0)


def test_an_update_holds_only_what_is_new():
    stream = _Stream(array("I", range(50)), "salt")
    stream.update(DraftRequest.of(1, (1, 2, 3), 4, 2), SIZE)
    update = stream.update(DraftRequest.of(1, (1, 2, 5, 6), 4, 3), SIZE)
    assert (update.keep, update.tokens) == (52, [5, 6])
    assert update.checksum == checksum(array("q", [*range(50), 1, 2]), 52)
