"""The chain that is made of a gateway's draft and the engine's own, against its definition."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from spectre.engine_patches.protocol import Draft, Sampling
from spectre.engine_patches.target.draft_table import DraftTable, TrackedRequest
from spectre.engine_patches.target.drafts import Checked, pack
from spectre.engine_patches.verify.stack import stack

SLOTS, WIDEST = 12, 16
VOCABULARY = 50
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def rest_of(draft, known, answer, max_tokens, width):
    """The tokens that a draft offers after `answer`, of which the host had read `known`."""
    if draft is None or draft.position > known:
        return []
    passed = len(answer) - draft.position
    if list(draft.tokens[:passed]) != answer[draft.position :]:
        return []
    most = min(draft.limit_at(len(answer)), width - 1, max(0, max_tokens - len(answer) - 1))
    return list(draft.tokens[passed:][:most])


def definition(remote, overrides, local):
    """The name of the case, the chain's draft, and how many tokens of each draft it starts with."""
    pairs = enumerate(zip(remote, local, strict=False))
    differ = next((at for at, (ours, theirs) in pairs if ours != theirs), None)
    if differ is None:
        name = "longer" if len(remote) > len(local) else "shorter" if remote else "none"
        return name, max(remote, local, key=len), len(remote), len(local)
    if any(overrides[differ : differ + 1]):
        return "wins", remote, len(remote), differ
    return "loses", local, differ, len(local)


def guess(rand, tokens):
    share = rand.choice([1, 1, 0.9, 0.6])
    return [token if rand.random() < share else rand.randrange(VOCABULARY) for token in tokens]


def some_draft(rand, number, text, known):
    position = max(0, known + rand.choice([0, 0, 0, 0, -1, -3, 1]))
    tokens = guess(rand, text[position : position + rand.choice([0, 1, 2, 4, 7, 20, 40])])
    limits = tuple(rand.randint(0, WIDEST) for _ in range(rand.choice([0, 0, 5])))
    overrides = bytes(rand.getrandbits(1) for _ in range(rand.choice([0, 2, 40, 40])))
    limit = rand.choice([1, 3, 9, 99, 99])
    return Draft(number, position, tuple(tokens), limit, limits=limits, overrides=overrides)


def check_a_step(rand, lag, length):
    """Yields the name of each sequence's case."""
    table = DraftTable(SLOTS, WIDEST, local_length=length)
    slots = rand.sample(range(SLOTS), rand.randint(1, SLOTS))
    texts = {slot: rand.choices(range(VOCABULARY), k=80) for slot in slots}
    known = {slot: rand.randint(1, 9) for slot in slots}
    ends = {slot: known[slot] + rand.choice([2, 6, 70, 70, 70]) for slot in slots}
    for slot in slots:
        if rand.random() < 0.9:  # the others are another client's
            table.open(slot, TrackedRequest(f"gateway.{slot}", (7,), [], Sampling(0, ends[slot])))
        tokens, counts = np.array([texts[slot][: known[slot]]]), np.array([known[slot]])
        table.commit(np.array([slot]), tokens, counts, Checked(0 * counts), None, 0.0)

    in_flight = [slot for slot in slots if lag and rand.random() < 0.9]
    if lag:
        table.running(np.array(in_flight, np.int64), lag)
    drafts = {}
    for _ in range(3):  # nothing of a replaced draft may be left
        new = {
            slot: some_draft(rand, request.number, texts[slot], known[slot])
            for slot, request in table.requests.items()
            if rand.random() < 0.5
        }
        if new:
            table.offer("gateway", pack(new.values()))
        drafts |= new
    if (plan := table.plan()) is None:
        return

    answers, last_runs, local = [], [], []
    for slot in slots:
        end = known[slot] + (rand.randint(1, lag) if slot in in_flight else 0)
        answers.append(texts[slot][:end])
        unread = rand.choices(range(VOCABULARY), k=lag)
        last_runs.append([*(answers[-1][known[slot] :] + unread)[:lag], answers[-1][-1]])
        local.append(guess(rand, texts[slot][end : end + length]))
    width = rand.choice([length + 1, 8, WIDEST])
    inputs = [len(answer) for answer in answers], last_runs, local
    tensors = (torch.tensor(each, device=DEVICE) for each in inputs)
    chains, *sources = stack(plan.for_batch(np.array(slots)), width, *tensors)

    assert chains.tokens.shape == (len(slots), width)
    assert (chains.tokens.dtype, chains.lengths.dtype) == (torch.int64, torch.int32)
    assert 0 <= chains.tokens.min() <= chains.tokens.max() < VOCABULARY  # the padding too
    for row, (slot, answer) in enumerate(zip(slots, answers, strict=True)):
        draft = drafts.get(slot)
        remote = rest_of(draft, known[slot], answer, ends[slot], width)
        overrides = draft.overrides[len(answer) - draft.position :] if remote else b""
        name, chain, *lengths = definition(remote, overrides, local[row])
        assert chains.tokens[row, : chains.lengths[row]].tolist() == [answer[-1], *chain]
        assert [source[row].item() for source in sources] == lengths
        yield name


@pytest.mark.parametrize("length", [1, 3, 5])
@pytest.mark.parametrize("lag", [0, 1, 6, WIDEST])
def test_chains_equal_their_definition(lag, length):
    rand = random.Random(100 * lag + length)
    cases = Counter(name for _ in range(150) for name in check_a_step(rand, lag, length))
    assert set(cases) == {"none", "shorter", "longer", "wins", "loses"}
