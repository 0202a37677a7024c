"""The work and the memory that long prompts take on a link are bounded."""

import asyncio
import random
import tracemalloc
from types import SimpleNamespace

import msgspec
import pytest

from spectre.engine_patches import protocol
from spectre.engine_patches.protocol import Closed, Commit, Opened, Step, Verdict
from spectre.gateway.proxy.hooks import RequestHints
from spectre.gateway.runtime import backlog, prompt_decoding, prompt_store, sequences
from spectre.gateway.runtime.link import Link
from spectre.gateway.runtime.link_metrics import LinkMeter
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.runtime.prompt_decoding import SLICE
from spectre.gateway.runtime.prompt_store import PromptStore
from spectre.gateway.runtime.request_hints import TaggedRequests
from spectre.gateway.runtime.session import COUNT_EVERY, LinkSession
from spectre.gateway.speculation import search_budget
from spectre.gateway.speculation.lookup import MAX_SOUGHT, Lookup, as_text
from spectre.gateway.speculation.messages import Settings
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.search_budget import SearchBudget
from tests.speculation.test_lookup import next_token

VOCAB_SIZE = 150_000


class Target:
    """A real link and session, with the frames of a scripted engine in place of a socket."""

    def __init__(self, store=None, vocabulary=None):
        self.frames, self.drafts, self.notes = asyncio.Queue(), [], TaggedRequests()
        self.link = Link("g")
        self.link.hello = protocol.EngineHello(
            versions=(1,), fingerprint="", vocab_size=VOCAB_SIZE, widths=(1, 8)
        )
        content = SimpleNamespace(readany=self._read)
        self.link._response = SimpleNamespace(content=content, close=self._close)
        self.link.send = self.drafts.extend
        self.planner, self.store = Planner(Settings()), store or PromptStore()
        meter = LinkMeter("m", DraftMetrics(None), self.planner.step, lambda: "ordinary")
        meter.begin_link()
        self.link_session = LinkSession(
            meter,
            self.link,
            self.planner,
            DraftMetrics(None),
            self.notes,
            self.store,
            lambda: vocabulary,
        )
        self._reading = asyncio.Event()
        self.task = asyncio.create_task(self.link_session.run())

    async def _read(self):
        if self.frames.empty():
            self._reading.set()
        return await self.frames.get()

    def _close(self):
        self.frames.put_nowait(b"")

    async def says(self, *messages):
        await self.sends(b"".join(map(protocol.frame, messages)))

    async def sends(self, data):
        await self._reading.wait()
        self._reading.clear()
        self.frames.put_nowait(data)
        await self._reading.wait()

    async def end(self):
        self.task.cancel()
        await asyncio.wait([self.task])


def prompt(length, seed=0):
    return tuple(random.Random(seed).choices(range(VOCAB_SIZE), k=length))


def opened(sequence, tokens, tag="g.1"):
    return Opened(tag=tag, sequence=sequence, prompt=tokens)


def step(position, tokens):
    commits = tuple(Commit(number, position, (token,)) for number, token in tokens.items())
    return Verdict(commits=commits, step=Step(0.02, len(commits), 1, len(commits)))


async def test_the_samples_of_a_request_share_its_prompt():
    target, tokens = Target(), prompt(32_000)
    frames = [protocol.frame(opened(sample, tokens)) for sample in range(64)]
    await target.sends(frames[0])
    tracemalloc.start()
    for frame in frames[1:]:
        await target.sends(frame)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert target.link_session.sequences == 64
    assert held < 4 * len(tokens) * 4  # four copies of it, where each sample had two
    await target.end()
    assert target.store.room == prompt_store.MAX_TOKENS


@pytest.mark.parametrize("length", [0, 15, 16, SLICE, SLICE + 1, 2 * SLICE, 70_000])
async def test_a_prompt_is_decoded_in_slices(length):
    rand, turns = random.Random(length), 0
    ids = [rand.randrange(1 << rand.choice([4, 8, 16, 17, 32])) for _ in range(length)]
    decoding = asyncio.create_task(prompt_decoding.decode(memoryview(msgspec.msgpack.encode(ids))))
    while not decoding.done():
        turns += 1
        await asyncio.sleep(0)
    assert (list(decoding.result()), decoding.result().text) == (ids, as_text(ids))
    assert turns >= length // SLICE


@pytest.mark.parametrize("bad", [None, "text", [-1], [1, "a"], [1.5] * (SLICE + 1), [1 << 60]])
async def test_a_malformed_prompt_is_a_protocol_error(bad):
    with pytest.raises(protocol.ProtocolError, match="malformed frame"):
        await PromptStore().acquire(msgspec.Raw(msgspec.msgpack.encode(bad)))


async def test_the_samples_of_a_request_share_its_prediction():
    asked = []

    async def encode(text):
        asked.append(text)
        return list(range(1, 30))

    target = Target(vocabulary=SimpleNamespace(encode=encode))
    target.notes.add("g.1", RequestHints("the answer"))
    await target.says(opened(1, (99,)), opened(2, (99,)))
    await target.says(opened(3, (99,)))
    await target.says(opened(4, (99,)))
    assert asked == ["the answer"]
    assert {d.sequence for d in target.drafts if d.tokens[:3] == (1, 2, 3)} == {1, 2, 3, 4}
    assert not target.notes.unannounced
    await target.end()


async def test_past_each_limit_a_sequence_gets_no_drafts_and_the_status_says_why(monkeypatch):
    monkeypatch.setattr(prompt_store, "MAX_TOKENS", 1000)
    monkeypatch.setattr(prompt_store, "MAX_PROMPT_TOKENS", 70_000)
    monkeypatch.setattr(sequences, "MAX_SEQUENCES", 3)
    first = Target()
    second = Target(first.store)
    await first.says(opened(1, prompt(600)), opened(2, prompt(70_001)))
    await second.says(opened(1, prompt(600, seed=1)), opened(2, prompt(600)))
    await first.says(*(opened(number, prompt(10)) for number in (3, 4, 5)))
    assert first.link_session.without_drafts() == {
        "no_match": 3,
        "prompt_too_long": 1,
        "sequence_limit": 1,
    }
    assert second.link_session.without_drafts() == {"no_match": 1, "memory_limit": 1}

    await first.end()
    await second.says(*(Closed(sequence=number, reason="stop") for number in (1, 2)))
    await second.says(opened(3, prompt(1000)))
    assert second.link_session.without_drafts() == {"no_match": 1}
    await second.end()


async def test_answers_that_outgrow_the_limit_cost_the_newest_sequences_their_drafts(monkeypatch):
    monkeypatch.setattr(prompt_store, "MAX_TOKENS", 2 * COUNT_EVERY + 40)
    target = Target()
    await target.says(*(opened(number, prompt(10, number)) for number in range(4)))
    for position in range(COUNT_EVERY + 4):
        await target.says(step(position, dict.fromkeys(range(4), position)))
    assert target.link_session.without_drafts()["memory_limit"] == 2
    assert list(target.link_session._controller.sequences) == [0, 1]
    await target.end()
    assert target.store.room == prompt_store.MAX_TOKENS


async def test_a_backlog_is_handled_in_parts_and_only_its_last_step_gets_drafts():
    target, tokens, turns = Target(), prompt(3000), 0
    await target.says(*(opened(number, tokens) for number in range(64)))

    async def innocent():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    other = asyncio.create_task(innocent())
    await target.says(*(step(at, dict.fromkeys(range(64), tokens[at])) for at in range(200)))
    other.cancel()
    assert turns >= 200 * 64 // backlog.PART_COMMITS
    assert {(d.position, d.tokens[:2]) for d in target.drafts} == {(200, tokens[200:202])}
    assert len(target.drafts) == 64
    await target.end()


def test_a_sequence_that_ends_is_handled_with_its_last_step():
    wide, closed = step(0, dict.fromkeys(range(1000), 1)), Closed(sequence=1, reason="stop")
    parts = list(backlog.parts([wide, closed, wide, closed]))
    assert parts == [([wide, closed], True), ([wide, closed], False)]


def test_searches_keep_to_a_budget_for_each_step_and_every_sequence_gets_its_turn(monkeypatch):
    length, budget = 20_000, SearchBudget()
    monkeypatch.setattr(search_budget, "STEP_COST", 5 * length)
    tokens = tuple(range(length))
    lookups, found = [Lookup(tokens, [], budget=budget) for _ in range(32)], set()
    for _ in range(16):
        budget.refill()
        for number, lookup in enumerate(lookups):
            lookup.commit([7 * budget.step])  # far from the prompt's end
            if next_token(lookup) == 7 * budget.step + 1:
                found.add(number)
        assert -MAX_SOUGHT * length <= budget.left
        assert len(found) <= 5 * budget.step
    assert found == set(range(32))


async def test_a_fault_in_the_controller_ends_the_link_so_that_a_new_one_starts_anew():
    async def encode(text):
        target.planner.proposer.look_up = None
        return [1, 2, 3]

    target = Target(vocabulary=SimpleNamespace(encode=encode))
    target.notes.add("g.1", RequestHints("the answer"))
    await target.says(opened(1, (99,)))
    with pytest.raises(Exception, match="closed the link"):
        await target.task
    assert target.store.room == prompt_store.MAX_TOKENS
