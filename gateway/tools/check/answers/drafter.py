"""Drafts from a known answer, over a link of our own, so that no tail's timing matters.

A link hears only of the requests that carry its own tag, so a gateway's link is not touched.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from spectre.engine_patches.protocol import TAG_HEADER, Closed, Commit, Draft, Opened, Verdict
from spectre.gateway.runtime.link import Link

WAIT_SECONDS = 1.0  # for each next draft; the engine has a cap of its own


@dataclass
class Script:
    """The drafts for one request, and what became of them."""

    answer: Sequence[int]
    mistakes: Sequence[int] = ()  # by position. With them, each draft holds one wrong token
    opened: bool = False  # False: the engine takes no drafts for such a request
    verified: int = 0
    accepted: int = 0
    added: int = 0  # accepted tokens that the engine's own drafter did not have
    # Only while the answer is the script's, since no other token is known to be wrong.
    mistakes_verified: int = 0
    mistakes_accepted: int = 0


@dataclass
class _Sequence:
    script: Script
    output: list[int]
    steps: Iterator[int] = field(default_factory=itertools.count)
    mistake_at: int = -1  # in the last draft


class ScriptedDrafter:
    def __init__(self, link: Link, gateway: str) -> None:
        self.local_length = link.hello.local_length  # of the engine's own drafts
        self._link = link
        self._gateway = gateway
        self._lengths = sorted(
            (width - 1 for width in link.hello.widths if width > 1), reverse=True
        )
        self._scripts: dict[str, Script] = {}  # by tag
        self._sequences: dict[int, _Sequence] = {}

    def tag(self, script: Script) -> dict[str, str]:
        """The header that gets a request these drafts."""
        tag = f"{self._gateway}.{len(self._scripts)}"
        self._scripts[tag] = script
        return {TAG_HEADER: tag}

    async def run(self) -> None:
        """Until cancelled, or until the link fails."""
        while True:
            moved: set[int] = set()
            for message in await self._link.receive():
                moved.update(self._hear(message))
            if running := moved & self._sequences.keys():
                self._link.send(tuple(map(self._draft, running)))

    def _hear(self, message: Opened | Verdict | Closed) -> Iterator[int]:
        """Yields the sequences that need a new draft."""
        match message:
            case Opened() if script := self._scripts.get(message.tag):
                script.opened = True
                self._sequences[message.sequence] = _Sequence(script, list(message.output))
                yield message.sequence
            case Closed():
                self._sequences.pop(message.sequence, None)
            case Verdict():
                for commit in message.commits:
                    if sequence := self._sequences.get(commit.sequence):
                        _commit(sequence, commit)
                        yield commit.sequence

    def _draft(self, number: int) -> Draft:
        """Drafts take each of the engine's widths in turn, and a mistake each place in them."""
        sequence = self._sequences[number]
        script = sequence.script
        at = len(sequence.output)
        step = next(sequence.steps) if at else 0
        length = self._lengths[step % len(self._lengths)] if self._lengths else 0
        tokens = list(script.answer[at : at + length])
        sequence.mistake_at = -1
        if tokens and at + (place := step % len(tokens)) < len(script.mistakes):
            tokens[place] = script.mistakes[at + place]
            sequence.mistake_at = at + place
        # An id out of range would end the link, and a reference's model may have more of them.
        tokens = [token % self._link.hello.vocab_size for token in tokens]
        # Or the engine's own drafter would win wherever the two differ, and no mistake be verified.
        overrides = b"\1" * len(tokens) if self.local_length else b""
        wait = WAIT_SECONDS if tokens else 0.0
        return Draft(number, at, tuple(tokens), length, wait, overrides=overrides)


def _commit(sequence: _Sequence, commit: Commit) -> None:
    script = sequence.script
    output = sequence.output
    output += commit.tokens
    script.verified += commit.verified
    accepted = min(commit.verified, len(commit.tokens) - 1)
    script.accepted += accepted
    script.added += max(0, accepted - commit.local_right)
    at = sequence.mistake_at
    reached = commit.position <= at < commit.position + min(commit.verified, len(commit.tokens))
    if reached and output[:at] == list(script.answer[:at]):
        script.mistakes_verified += 1
        script.mistakes_accepted += output[at] == script.mistakes[at]
