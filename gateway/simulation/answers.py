"""Made-up answers, which a drafter and a lookup predict as often as a profile says."""

import random
from collections.abc import Iterator, Sequence
from copy import copy
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple, Self

from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.profile import Profile

VOCAB_SIZE = 50_000
WRONG = VOCAB_SIZE - 1  # in no answer, and nor is the one before it
PROMPT_TOKENS = 256
ANSWER_TOKENS = 256
DISTINCT_ANSWERS = 64  # a simulation that needs more takes these again
SECOND_CHOICE = 0.4  # of the first one's misses, as for SmolLM2-135M against 1.7B
# Of the drafter's chances over the tokens of an answer, as the sum of a beta law's parameters.
# It gives the variance that the same pair shows.
CONCENTRATION = 1.6
GOLDEN_RATIO = (1 + 5**0.5) / 2
STRATA = 256  # tokens in which the drafter is right exactly as often as it should be


class _Outcome(NamedTuple):
    confidence: float
    rank: int  # of the right token among the drafter's choices: 0, 1, or 2 for any lower


class Answer:
    def __init__(
        self, prompt: tuple[int, ...], tokens: list[int], outcomes: list[_Outcome]
    ) -> None:
        self.prompt: Sequence[int] = prompt
        self.tokens = tokens
        self.local_hits: Sequence[bool] = ()
        pairs = list(zip(tokens, outcomes, strict=True))
        self._firsts = tuple(token if outcome.rank == 0 else WRONG for token, outcome in pairs)
        self._confidences = tuple(outcome.confidence for outcome in outcomes)
        self._seconds = tuple(
            (token if outcome.rank == 1 else WRONG - 1, SECOND_CHOICE * (1 - outcome.confidence))
            for token, outcome in pairs
        )
        self._lost_seconds = tuple((WRONG - 1, chance) for _, chance in self._seconds)

    def beside_a_local_drafter(self, if_right: Iterator[bool], if_wrong: Iterator[bool]) -> Self:
        """Takes whether that drafter has each token, for those that the tail has and has not."""
        answer = copy(self)
        answer.local_hits = [next(if_wrong if at == WRONG else if_right) for at in self._firsts]
        return answer

    def draft(self, request: DraftRequest) -> DraftResult:
        """After a mistake a drafter is as sure as ever, and wrong."""
        start = request.length
        end = start + request.count
        firsts = self._firsts[start:end]
        if list(request.draft) != self.tokens[request.settled : start]:
            kept = 0
        else:
            kept = firsts.index(WRONG) + 1 if WRONG in firsts else len(firsts)
        tokens = firsts[:kept] + (WRONG,) * (len(firsts) - kept)
        if request.brief:
            return DraftResult(tokens)
        seconds = self._seconds[start : start + kept] + self._lost_seconds[start + kept : end]
        return DraftResult(tokens, self._confidences[start:end], seconds)


@lru_cache(maxsize=1)
def answers(acceptance: float, copied: float, seed: int) -> tuple[Answer, ...]:
    """All simulations of a sweep share them, so that they differ only by what is swept."""
    rand = random.Random(seed)
    # A drafter misses a copied token a quarter as often as any other, as far as that can be.
    other = min(1.0, (1 - acceptance) / (1 - 0.75 * copied))
    misses = other, (1 - acceptance - other * (1 - copied)) / copied if copied else 0.0
    outcomes = [_outcomes(miss, rand) for miss in misses]
    # Copies have a long tail. Taken at evenly spread quantiles, any first few answers are typical.
    count = 8 * DISTINCT_ANSWERS if copied else 1
    patterns = sorted((_copy_runs(copied, rand) for _ in range(count)), key=_copied_tokens)
    quantiles = ((0.5 + number * GOLDEN_RATIO) % 1 for number in range(DISTINCT_ANSWERS))
    return tuple(_answer(patterns[int(each * count)], outcomes, rand) for each in quantiles)


def answers_for(profile: Profile, seed: int) -> Sequence[Answer]:
    tail, local = profile.acceptance, profile.local_acceptance
    plain = answers(tail, profile.copied, seed)
    if not profile.local_length:
        return plain
    least, most = max(0.0, 1 - (1 - local) / (tail or 1)), min(1.0, local / (tail or 1))
    # Unmeasured, the two are taken to be half way from independent to as alike as they can be.
    shared = (local + most) / 2 if profile.local_agreement is None else profile.local_agreement
    shared = min(max(shared, least), most)
    rand, rescued = random.Random(seed), (local - tail * shared) / ((1 - tail) or 1)
    hits = _hits(shared, rand), _hits(rescued, rand)
    return [answer.beside_a_local_drafter(*hits) for answer in plain]


def _hits(chance: float, rand: random.Random) -> Iterator[bool]:
    """Stratified, as `_outcomes` are."""
    while True:
        offset = rand.random()
        yield from rand.sample([at + offset < chance * STRATA for at in range(STRATA)], STRATA)


def _copy_runs(copied: float, rand: random.Random) -> list[int]:
    """For each token, its place in a copy from the prompt, from 1. Other tokens have 0."""
    # A copy of n tokens goes on with the chance n / (n + frailty).
    frailty = min(2.0, 1 / max(copied, 1e-9))
    begins = copied * (frailty - 1) / max(1 - copied, 1e-9) if copied < 1 else 1.0
    runs, run = [], 0
    for _ in range(ANSWER_TOKENS):
        goes_on = run and (copied == 1 or rand.random() < run / (run + frailty))
        run = run + 1 if goes_on else int(rand.random() < begins)
        runs.append(run)
    return runs


def _copied_tokens(runs: list[int]) -> int:
    return len(runs) - runs.count(0) - runs.count(1)


def _answer(runs: list[int], outcomes: list[Iterator[_Outcome]], rand: random.Random) -> Answer:
    """`outcomes`: for other tokens, and for those that go on with a copy."""
    prompt = tuple(rand.sample(range(VOCAB_SIZE - 2), PROMPT_TOKENS))
    tokens, at = [], 0
    for run in runs:
        if run:
            at = (at + 1) % PROMPT_TOKENS if run > 1 else rand.randrange(PROMPT_TOKENS // 2)
        tokens.append(prompt[at] if run else rand.randrange(WRONG - 1))
    return Answer(prompt, tokens, [next(outcomes[run > 1]) for run in runs])


def _outcomes(miss: float, rand: random.Random) -> Iterator[_Outcome]:
    """A stratified sample, shuffled: luck in acceptance would be most of a short run's noise."""
    shape = 1e-9 + CONCENTRATION * (1 - miss), 1e-9 + CONCENTRATION * miss
    drawn = sorted(rand.betavariate(*shape) for _ in range(32 * STRATA))
    confidences = [fmean(drawn[at : at + 32]) for at in range(0, len(drawn), 32)]
    correction = (1 - miss) / (fmean(confidences) or 1)
    first_due, second_due = rand.random(), rand.random()  # hits that the chances so far add up to
    while True:
        outcomes = []
        for confidence in confidences:
            first_due += confidence * correction
            if first_due >= 1:
                first_due -= 1
                outcomes.append(_Outcome(confidence, 0))
            else:
                second, second_due = divmod(second_due + SECOND_CHOICE, 1)
                outcomes.append(_Outcome(confidence, 1 if second else 2))
        rand.shuffle(outcomes)
        yield from outcomes
