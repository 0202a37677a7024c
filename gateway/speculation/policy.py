"""How long a draft to ask for, and whether the target waits for it. Pure functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, floor
from typing import NamedTuple

import numpy as np

from spectre.engine_patches.protocol import MAX_BRANCHES
from spectre.gateway.speculation.agreement import Floats
from spectre.gateway.speculation.messages import Mode

MARGIN = 1.02  # drafting has to promise this much over what the target does alone
ON_TIME = 0.97  # of a step: a draft that is expected later often misses it
LEAST_SAVING = 0.1  # of the target's wait, for which a second call each round is worth making


@dataclass(frozen=True, slots=True)
class Plan:
    length: int  # draft tokens a step; 0 turns drafting off
    wait: bool  # for a fresh draft after a rollback (ordinary), or take one token (parallel)
    ahead: bool  # the drafter goes on from the draft that is being verified
    rate: float = 0.0  # expected tokens a second, for each sequence
    lead: int = 1  # tokens that a draft made ahead needs for the running step, if that has none
    branches: float = 0.0  # for each sequence, on average, in the call that drafts ahead
    seconds: float = 0.0  # of a round

    @property
    def mode(self) -> str:
        return "off" if not self.length else "ordinary" if self.wait else "parallel"


@dataclass(frozen=True, slots=True)
class Floor:
    """The steps of a target that runs its own drafter, and what a tail adds to them."""

    tokens: float  # that such a step commits
    gains: Sequence[float]  # the tokens that a tail's draft adds, by its length
    p_outlast: float  # that the tail has all tokens of such a step right
    lead: int  # how many those then are, on average


@dataclass(frozen=True, slots=True)
class Branching:
    """What a tail's branches cost and bring."""

    most: float  # for each sequence
    token_seconds: float  # that a call takes longer, if each sequence has one more branch token
    own_seconds: float  # that the gateway takes longer, if each has one more branch
    second_choice: float  # how often it is right where the first is wrong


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
    floor: Floor | None = None  # None: the target has no drafter of its own
    may_wait: bool = True  # whether the engine ever does
    branching: Branching | None = None  # None: the engine holds no branches, or a tail drafts none

    @property
    def plain_tokens(self) -> float:
        """Of a step without our drafts."""
        return self.floor.tokens if self.floor else 1.0

    def gain(self, length: int) -> float:
        """The tokens that a draft of this length adds to a step."""
        if self.floor:
            return self.floor.gains[max(0, length)]
        return sum([self.acceptance**depth for depth in range(1, length + 1)])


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


class FanOut(NamedTuple):
    branches: float = 0.0  # for each sequence
    p_rollback: float = 0.0  # that a draft has a rollback with a branch
    p_own_token: float = 0.0  # that a branch starts with the token of a step that has no draft


def fan_out(costs: CostModel, length: int, spare: float) -> FanOut:
    """As many branches as fit into the spare seconds, taken to be at the drafts' first tokens."""
    if (branching := costs.branching) is None:
        return FanOut()
    acceptance, second_choice, ours = costs.acceptance, branching.second_choice, costs.sequences
    seconds = length * branching.token_seconds + branching.own_seconds
    branches = floor(ours * min(branching.most, spare / (seconds or 1e-9))) / ours
    if branches < 1:
        return FanOut()
    # A sequence with no draft takes only one. A lone one's call has to fit when it has a draft.
    p_own_token = second_choice * (1 - acceptance)
    p_restart = acceptance + p_own_token
    p_lost = (1 - second_choice) * (1 - acceptance ** (length + 1))
    drafted = p_restart / (p_lost + p_restart) if ours > 1 and p_restart else 1.0
    places = min(length + 1, MAX_BRANCHES, 1 + (branches - 1) / drafted)
    return FanOut(1 + drafted * (places - 1), second_choice * (1 - acceptance**places), p_own_token)


def plan_for_length(costs: CostModel, length: int, mode: Mode) -> Plan:
    """The better way to run drafts of this length."""
    acceptance, ours = costs.acceptance, costs.sequences
    p_outlast, lead = (costs.floor.p_outlast, costs.floor.lead) if costs.floor else (acceptance, 1)
    accepted, plain = costs.gain(length), costs.plain_tokens
    tokens = 1 + accepted / plain * ours / costs.batch  # the acceptance length, over the plain one
    step = costs.step(length)
    # A draft made ahead holds if this one is accepted and the step's own token was drafted too.
    p_full_accept = acceptance ** max(length + 1, lead)
    ahead_call = costs.call(ours, length + lead)
    full_width = costs.padded and ours > 1
    shortest_step = step if full_width else costs.step(length * (1 - 1 / ours) / 2)
    # The time that such a call leaves of a step goes to branches, each of which holds likewise.
    latency = ahead_call + costs.round_trip + costs.slack
    fan = fan_out(costs, length, ON_TIME * shortest_step - latency)
    p_foreseen = p_full_accept + fan.p_rollback

    # Ordinary mode. Drafting ahead spares it the sequences that have no rollback.
    wait = costs.call(ours, length) + costs.round_trip
    rolled_back = max(1.0, ours * (1 - p_foreseen))
    shorter = (costs.call(rolled_back, length) + costs.round_trip) * (1 - p_foreseen**ours)
    ahead = mode == "auto" and ahead_call <= step and shorter < (1 - LEAST_SAVING) * wait
    ordinary_round = step + (shorter if ahead else wait)

    # Parallel mode. After a rollback, the plain steps during a call have to be drafted right.
    steps_per_call = max(1, ceil(latency / (ON_TIME * shortest_step)))
    p_restart = p_outlast**steps_per_call + fan.p_own_token
    useful = p_restart / (1 - p_foreseen + p_restart) if acceptance else 0.0  # of the calls
    # The target goes on while a slow tail drafts, and uses up the draft's first tokens. Where the
    # delay is the link's, the next call need not wait for it, which simulations show saves half.
    interval = (steps_per_call + max(1, ceil(ahead_call / (ON_TIME * shortest_step)))) / 2
    kept = costs.gain(length - lead * (steps_per_call - 1)) / (accepted or 1) / interval
    undrafted = 1 - useful * min(max(kept, 0.0), 1.0)  # the share of the batch: the paper's r
    if ours == 1:
        parallel_round = undrafted * costs.step(0) + (1 - undrafted) * step
    else:
        parallel_round = step if full_width else costs.step(length * (1 - undrafted))

    parallel = undrafted <= threshold(tokens, ordinary_round, parallel_round)
    if mode == "parallel" or not costs.may_wait or (mode != "ordinary" and parallel):
        rate = ((1 - undrafted) * tokens + undrafted) / parallel_round
        return Plan(length, False, True, plain * rate, lead, fan.branches, parallel_round)
    rate = plain * tokens / ordinary_round
    return Plan(length, True, ahead, rate, lead, ahead * fan.branches, ordinary_round)


def best_plan(costs: CostModel, lengths: Sequence[int], mode: Mode) -> Plan:
    return max((plan_for_length(costs, n, mode) for n in lengths), key=lambda plan: plan.rate)


def choose(costs: CostModel, lengths: Sequence[int], mode: Mode, unseated: float = 0.0) -> Plan:
    """The best plan, or no drafts where that is better.

    `unseated`: the share of our sequences that have no tail. They only get the longer rounds, and
    a burst ends with them. Where they are half or more, the batch has to gain all that they lose.
    """
    if mode != "auto":
        return best_plan(costs, lengths, mode)
    step = costs.step(0)
    off = Plan(0, False, False, costs.plain_tokens / step)

    def pays(plan: Plan) -> bool:
        loss = min(1.0, 2 * unseated) * max(0.0, plan.seconds / step - 1)
        return plan.rate >= MARGIN * (1 + loss) * off.rate

    plans = (plan_for_length(costs, length, mode) for length in lengths)
    return max(filter(pays, plans), key=lambda plan: plan.rate, default=off)


def profits(gains: Floats, prices: Floats) -> Floats:
    """The tokens to expect beyond their price, if 0, 1, 2, ... of a draft are verified.

    The last axis of `gains` has what each of a draft's tokens adds, one for each price.
    """
    net = np.zeros((*gains.shape[:-1], len(prices) + 1))
    net[..., 1:] = gains.cumsum(axis=-1) - prices
    return net
