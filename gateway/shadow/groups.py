"""Replayed answers in sums: all of them, by prompt length and by adapter."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from spectre.gateway.shadow.baseline import BaselineCounts
from spectre.gateway.shadow.tokens import Sample

# By the least number of prompt tokens.
PROMPT_LENGTHS = {0: "under 1k", 1 << 10: "1k to 8k", 1 << 13: "8k to 32k", 1 << 15: "32k and up"}
MAX_ADAPTERS = 8  # with a group each: the first that are seen
NO_ADAPTER, OTHER_ADAPTERS = "(none)", "(others)"


class Group(NamedTuple):
    by: Literal["prompt_tokens", "adapter"]
    name: str


@dataclass
class Tally:
    answers: int = 0
    tokens: int = 0
    accepted: int = 0  # that the tail had right
    copied: int = 0  # that prompt lookup would have
    local: BaselineCounts = field(default_factory=BaselineCounts)

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.tokens if self.tokens else None

    def add(self, sample: Sample, accepted: int) -> None:
        tokens = len(sample.output) - 1  # the first comes out of the prefill
        self.answers += 1
        self.tokens += tokens
        self.accepted += accepted
        self.copied += sample.copied
        if sample.baseline:
            self.local.add(sample.baseline, tokens)


class Groups:
    def __init__(self) -> None:
        self._lengths = {name: Tally() for name in PROMPT_LENGTHS.values()}
        self._adapters = {NO_ADAPTER: Tally()}

    def add(self, sample: Sample, accepted: int) -> None:
        least = max(least for least in PROMPT_LENGTHS if least <= len(sample.prompt))
        self._lengths[PROMPT_LENGTHS[least]].add(sample, accepted)
        name = sample.adapter or NO_ADAPTER
        if name not in self._adapters and len(self._adapters) > MAX_ADAPTERS:
            name = OTHER_ADAPTERS
        self._adapters.setdefault(name, Tally()).add(sample, accepted)

    def tallies(self) -> dict[Group, Tally]:
        """Those that have answers. Adapters are left out until one has been used."""
        found = {Group("prompt_tokens", name): each for name, each in self._lengths.items()}
        if len(self._adapters) > 1:
            found |= {Group("adapter", name): each for name, each in self._adapters.items()}
        return {group: each for group, each in found.items() if each.answers}
