"""Questions with long answers, and a check of answers against those made without drafts."""

from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp

from benchmarks.harness import rig
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench import counters
from spectre.gateway.tools.bench.prompts import Prompt

QUESTIONS = (
    "Explain in detail why the seasons change.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Write a long letter to a friend about moving to a new city.",
)
PROMPTS = [Prompt(text, "prose", [{"role": "user", "content": text}]) for text in QUESTIONS]


@dataclass
class Asker:
    session: aiohttp.ClientSession
    tokens: int
    plain: dict[str, str] = field(default_factory=dict)  # by prompt: the first without drafts

    async def ask(
        self,
        server: Endpoint,
        prompt: Prompt,
        *,
        drafts: bool,
        show: Callable[[str], None] | None = None,
    ) -> stream.Answer:
        body = rig.body(prompt.messages, self.tokens)
        answer = await stream.ask(self.session, server, body, drafts=drafts, show=show)
        if not drafts:
            self.plain.setdefault(prompt.place, answer.text)
        return answer

    async def prefill(self, server: Endpoint) -> None:
        for prompt in PROMPTS:
            await Asker(self.session, 1).ask(server, prompt, drafts=False)

    def is_plain(self, prompt: Prompt, answer: stream.Answer) -> bool:
        return answer.text == self.plain[prompt.place]


def labelled(read: counters.Counters, short: str, label: str) -> float:
    """The sum of one counter's series that have this among their labels' values."""
    chosen = {series: n for series, n in read.items() if label in dict(series[1]).values()}
    return counters.total(chosen, short)


def accepted(read: counters.Counters) -> float:
    """Of the tail's tokens, not the lookup's."""
    return labelled(read, "draft_tokens_accepted", "drafter")
