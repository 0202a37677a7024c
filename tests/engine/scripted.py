"""Drafters that follow a script, on a real link to a real engine."""

import asyncio
import contextlib
import itertools
import random
import secrets
from collections import defaultdict
from dataclasses import dataclass

import aiohttp
import msgspec

from spectre.engine_patches.protocol import (
    MAX_BRANCH_TOKENS,
    MAX_BRANCHES,
    MAX_DRAFT_TOKENS,
    TAG_HEADER,
    Branch,
    Closed,
    Draft,
    Opened,
    Verdict,
)
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.runtime.link import LinkError, connect
from tests.engine import patience

KINDS = ("right", "wrong", "erratic")
ALL = b"\1" * MAX_DRAFT_TOKENS  # every token wins against a local draft's


def corrections(tokens, right, limit):
    """A branch with the right tokens at each of a draft's mistakes."""
    pairs = enumerate(zip(tokens[:MAX_BRANCHES], right, strict=False))
    places = [at for at, (drafted, token) in pairs if drafted != token]
    return tuple(Branch(at, tuple(right[at : at + MAX_BRANCH_TOKENS]), limit) for at in places)


@dataclass
class Followed:
    name: str
    prompt: tuple
    output: list


class Scripted:
    """`answers` maps a request's name and prompt to the answers known for it.

    The kind "silent" drafts nothing and records those answers. "right" replays them, "wrong" is
    off at every token, and "erratic" is right, wrong, late, doubled, reordered and out of range.

    The target waits for a sequence's first draft, and for as long as a later one asks. A subclass
    that sends no first draft, or that tests how long a real target waits, turns `patient` off.
    """

    patient = True

    def __init__(self, url, kind, answers=None, key=None):
        self.kind, self.answers = kind, defaultdict(list) if answers is None else answers
        self.verified, self.accepted = defaultdict(int), defaultdict(int)  # by name
        self.local_accepted = defaultdict(int)  # likewise, of the engine's own drafts
        self.samplings = defaultdict(list)  # by name, as the link announced them
        self.open, self.steps, self.reasons, self.refusals = {}, [], [], []
        self._endpoint, self._id = Endpoint(url, key), secrets.token_hex(8)
        if self.patient and kind != "silent":
            self._id = patience.PATIENT + self._id
        self._random, self._held = random.Random(7), []
        self._linked, self._count = asyncio.Event(), itertools.count()

    def headers(self, name):
        return {TAG_HEADER: f"{self._id}.{name}"}

    async def __aenter__(self):
        self.http = aiohttp.ClientSession(
            self._endpoint.url, connector=aiohttp.TCPConnector(limit=0)
        )
        self._session = aiohttp.ClientSession()
        self._task = asyncio.create_task(self._run())
        await asyncio.wait_for(self._linked.wait(), 30)
        return self

    async def __aexit__(self, *_):
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task
        await self._session.close()
        await self.http.close()

    async def generate(self, name, body):
        async with self.http.post("/generate", json=body, headers=self.headers(name)) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def all_closed(self):
        async with asyncio.timeout(60):
            while self.open:
                await asyncio.sleep(0.05)

    async def _run(self):
        while True:
            try:
                async with connect(self._session, self._endpoint, self._id) as link:
                    self.link, self.hello = link, link.hello
                    self._linked.set()
                    while True:
                        for message in await link.receive():
                            if drafts := self._react(message):
                                link.send(tuple(drafts))
            except LinkError as error:
                self.refusals.append(error)
                self.open.clear()
                self._held.clear()
                await asyncio.sleep(0.05)

    def _react(self, message):
        match message:
            case Opened():
                name = message.tag.partition(".")[2]
                prompt = tuple(msgspec.msgpack.decode(message.prompt))
                self.open[message.sequence] = Followed(name, prompt, list(message.output))
                self.samplings[name].append(message.sampling)
                if self.kind == "erratic":
                    return self._first(message)
                return self._drafts(message.sequence)
            case Closed():
                followed = self.open.pop(message.sequence)
                self.reasons.append(message.reason)
                if self.kind == "silent" and message.reason != "retracted":
                    self.answers[followed.name, followed.prompt].append(followed.output)
            case Verdict():
                self.steps += [message] if message.step else []
                for commit in message.commits:
                    followed = self.open[commit.sequence]
                    assert commit.position == len(followed.output)
                    followed.output += commit.tokens
                    self.verified[followed.name] += commit.verified
                    right = len(commit.tokens) - 1
                    self.accepted[followed.name] += min(right, commit.verified)
                    self.local_accepted[followed.name] += min(right, commit.local_verified)
                return [d for commit in message.commits for d in self._drafts(commit.sequence)]

    def _rest(self, sequence):
        """The next tokens of a known answer that starts as this one has."""
        followed = self.open[sequence]
        at = len(followed.output)
        known = self.answers.get((followed.name, followed.prompt), [])
        return next((each[at : at + 16] for each in known if each[:at] == followed.output), [])

    def _first(self, opened):
        """The erratic kind starts each sequence well, since all its other drafts may be late."""
        right = self._rest(opened.sequence)[:4]
        at = len(opened.output)
        return [Draft(opened.sequence, at, tuple(right), 3, patience.BRIEF, overrides=ALL)]

    def _drafts(self, sequence):
        if self.kind == "silent":
            return []
        rand, size = self._random, self.hello.vocab_size
        at, right = len(self.open[sequence].output), self._rest(sequence)
        if self.kind == "right":
            # Lengths vary, so that an answer's end falls at every place in a run.
            limit = rand.randint(3, 15 if self.hello.local_length else 7)
            return [Draft(sequence, at, tuple(right), limit, 1.0 if right else 0.0, overrides=ALL)]
        if self.kind == "wrong":
            wrong = [(token + 1) % size for token in right or [0]]
            return [Draft(sequence, at, tuple(wrong), rand.randint(1, 2), 1.0, overrides=ALL)]
        tokens = [t if rand.random() < 0.85 else rand.randrange(size) for t in right]
        if next(self._count) % 300 == 150:
            tokens.append(rand.choice([-1, size, 1 << 40]))
        position = max(0, at + rand.choice([0, 0, 0, 0, 0, 0, -1, 1, 1000]))
        limit, wait = rand.randint(0, 9), rand.choice([0, patience.BRIEF])
        overrides = bytes(rand.randint(0, 1) for _ in range(rand.choice([0, 3, 20])))
        branches = corrections(tokens, right, limit)
        draft = Draft(sequence, position, tuple(tokens), limit, wait, (), overrides, branches)
        self._held += [draft] * rand.choice([1, 1, 2])
        rand.shuffle(self._held)
        keep = rand.choice([0, 0, 0, 1, 3])
        now, self._held = self._held[keep:], self._held[:keep]
        return now
