"""Made-up answers, which a drafter and a lookup guess as often as a profile says."""

import random
from collections.abc import Sequence

from ..speculation.messages import Reply

VOCAB_SIZE = 50_000
WRONG = VOCAB_SIZE - 1  # in no answer, and nor is the one before it
PROMPT_TOKENS = 256
SECOND_CHOICE = 0.4  # of the first one's misses, as for SmolLM2-135M against 1.7B
# Of the drafter's chances over the tokens of an answer, as the sum of a beta law's parameters.
# It gives the variance that the same pair shows.
CONCENTRATION = 1.6


class Answer:
    def __init__(self, length: int, acceptance: float, copied: float, rand: random.Random) -> None:
        self.prompt = tuple(rand.sample(range(VOCAB_SIZE - 2), PROMPT_TOKENS))
        self.tokens: list[int] = []
        self._firsts: list[tuple[int, float]] = []
        self._seconds: list[tuple[int, float]] = []
        # A drafter misses a copied token a quarter as often as any other, as far as that can be.
        other = min(1.0, (1 - acceptance) / (1 - 0.75 * copied))
        misses = other, (1 - acceptance - other * (1 - copied)) / copied if copied else 0.0
        # A copy of n tokens goes on with the chance n / (n + frailty).
        frailty = min(2.0, 1 / max(copied, 1e-9))
        begins = copied * (frailty - 1) / max(1 - copied, 1e-9) if copied < 1 else 1.0
        run = at = 0
        for _ in range(length):
            goes_on = rand.random() < run / (run + frailty) or (run > 0 and copied == 1)
            if goes_on:
                run, at = run + 1, (at + 1) % PROMPT_TOKENS
            else:
                run, at = int(rand.random() < begins), rand.randrange(PROMPT_TOKENS // 2)
            self._add(self.prompt[at] if run else rand.randrange(WRONG - 1), misses[goes_on], rand)

    def _add(self, token: int, miss: float, rand: random.Random) -> None:
        chance = rand.betavariate(1e-9 + CONCENTRATION * (1 - miss), 1e-9 + CONCENTRATION * miss)
        second, draw = SECOND_CHOICE * (1 - chance), rand.random()
        self.tokens.append(token)
        self._firsts.append((token if draw < chance else WRONG, chance))
        self._seconds.append((token if chance <= draw < chance + second else WRONG - 1, second))

    def draft(self, continuation: Sequence[int], count: int, confides: bool) -> Reply:
        """After a mistake a drafter is as sure as ever, and wrong."""
        start = len(continuation)
        firsts, seconds = self._firsts[start : start + count], self._seconds[start : start + count]
        lost = list(continuation[-32:]) != self.tokens[max(0, start - 32) : start]
        tokens = []
        for at, (token, _) in enumerate(firsts):
            if lost:
                seconds[at] = WRONG - 1, seconds[at][1]
            lost |= token == WRONG
            tokens.append(WRONG if lost else token)
        if not confides:
            return Reply(tuple(tokens))
        return Reply(tuple(tokens), tuple(chance for _, chance in firsts), tuple(seconds))
