"""How long a draft to ask for, and whether the target waits for it. Pure functions."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import ceil
from operator import mul

from spectre.gateway.speculation.messages import Mode

MARGIN = 1.02  # drafting has to promise this much over plain decoding
ON_TIME = 0.93  # of a step: a call that is expected to take longer often misses it


@dataclass(frozen=True, slots=True)
class Plan:
    length: int  # draft tokens a step; 0 turns drafting off
    wait: bool  # for a fresh draft after a rollback (ordinary), or take one token (parallel)
    ahead: bool  # the drafter goes on from the draft that is being verified
    rate: float = 0.0  # expected tokens a second, for each sequence

    @property
    def mode(self) -> str:
        return "off" if not self.length else "ordinary" if self.wait else "parallel"


@dataclass(frozen=True, slots=True)
class CostModel:
    acceptance: float
    sequences: int  # that we draft for
    batch: int  # all that the engine runs
    step: Callable[[float], float]  # seconds, by mean draft length
    call: Callable[[float, int], float]  # seconds, by sequences and tokens in a draft call
    round_trip: float  # of the link
    padded: bool  # one sequence's draft makes the step as wide for all
    slack: float = 0.0  # seconds that a parallel call should leave of its step


def threshold(tokens: float, ordinary_round: float, parallel_round: float) -> float:
    """r*: parallel mode wins while at most this share of the batch is rolled back.

    A verified draft gives L `tokens`, and a step after a rollback gives one. So parallel mode
    makes ((1 - r) L + r) / T_p tokens a second, and ordinary mode L / T_o. They are equal at

        r* = L (1 - T_p / T_o) / (L - 1).

    With T_o = T_T + k T_D and T_p = T_T this is the paper's k L T_D / ((L - 1) (T_T + k T_D)).
    """
    if tokens <= 1:  # drafts gain nothing, so the shorter round wins
        return 1.0 if parallel_round <= ordinary_round else -1.0
    return tokens * (1 - parallel_round / ordinary_round) / (tokens - 1)


def appraise(cost_model: CostModel, length: int, mode: Mode) -> Plan:
    """The better way to run drafts of this length."""
    right, ours = cost_model.acceptance, cost_model.sequences
    gain = sum(right**depth for depth in range(1, length + 1))
    tokens = 1 + gain * ours / cost_model.batch
    # Drafting ahead holds if the whole draft is accepted and the step's own token was guessed.
    holds = right ** (length + 1)
    step = cost_model.step(length)
    ahead_call = cost_model.call(ours, length + 1)
    # After a rollback, the tokens of the one-token steps that pass during a call have to be
    # guessed to get going again.
    full = cost_model.padded and ours > 1
    beside = ON_TIME * (step if full else cost_model.step(length * (1 - 1 / ours) / 2))
    passing = max(1, ceil((ahead_call + cost_model.round_trip + cost_model.slack) / beside))
    useful = right**passing / (1 - holds + right**passing) if right else 0.0  # share of the calls
    # The target goes on while a slow tail drafts, and uses up the draft's first tokens.
    kept = sum(right**depth for depth in range(1, length + 2 - passing)) / (gain or 1) / passing
    rolled_back = 1 - useful * kept

    # Where it hides behind the step, drafting ahead spares ordinary mode the wait in each round
    # that has no rollback.
    ahead = mode == "auto" and ahead_call <= step
    waiting = max(1.0, ours * (1 - holds)) if ahead else ours
    waited_share = 1 - holds**ours if ahead else 1  # of the rounds
    wait = (cost_model.call(waiting, length) + cost_model.round_trip) * waited_share
    ordinary_round = step + wait
    if ours == 1:
        parallel_round = rolled_back * cost_model.step(0) + (1 - rolled_back) * step
    else:
        parallel_round = step if full else cost_model.step(length * (1 - rolled_back))

    parallel = rolled_back <= threshold(tokens, ordinary_round, parallel_round)
    if mode == "parallel" or (mode != "ordinary" and parallel):
        rate = ((1 - rolled_back) * tokens + rolled_back) / parallel_round
        return Plan(length, wait=False, ahead=True, rate=rate)
    return Plan(length, wait=True, ahead=ahead, rate=tokens / ordinary_round)


def choose(cost_model: CostModel, lengths: Sequence[int], mode: Mode) -> Plan:
    plan = max((appraise(cost_model, n, mode) for n in lengths), key=lambda plan: plan.rate)
    plain = 1 / cost_model.step(0)
    return Plan(0, False, False, plain) if mode == "auto" and plan.rate < MARGIN * plain else plan


def profits(chances: Iterable[float], prices: Sequence[float]) -> list[float]:
    """The accepted tokens to expect beyond their price, if 0, 1, 2, ... of a guess are verified."""
    gains = accumulate(accumulate(chances, mul))
    return [0.0, *(gain - price for gain, price in zip(gains, prices, strict=False))]


def worth_verifying(chances: Iterable[float], prices: Sequence[float]) -> int:
    options = profits(chances, prices)
    return options.index(max(options))


def is_padded(widths: Collection[int]) -> bool:
    """Whether an engine with these widths pads all sequences of a step to one.

    Only one that offers every width can do without, and (1, 2) are also a GPU's widths.
    """
    return len(widths) < max(widths) or len(widths) <= 2
