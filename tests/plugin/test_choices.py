"""A tail's draws under the target's noise, against the definition of the target's."""

import math

import pytest
import torch
from msgspec.structs import replace

from spectre.engine_patches.protocol import Sampling
from spectre.engine_patches.sglang_tail.choices import CANDIDATES, Draw, choose
from spectre.engine_patches.verify import reference

ROWS, VOCAB_SIZE, KEY = 400, 1000, -(1 << 62) - 7


def peaked(seed):
    return torch.randn(ROWS, VOCAB_SIZE, generator=torch.Generator().manual_seed(seed)) * 8


def target_draws(logits, sampling):
    settings = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
    temperatures, *filters = (torch.full([ROWS], value) for value in settings)
    floors = reference.find_floors(logits, temperatures, *filters)
    return reference.sample(
        logits, temperatures, torch.full([ROWS], KEY), torch.arange(ROWS), floors
    )


def tail_choices(logits, sampling):
    logprobs, tokens = logits.log_softmax(1).topk(CANDIDATES)
    sampling = replace(sampling, noise_key=KEY)
    return choose(tokens, logprobs, [Draw.of(sampling, row) for row in range(len(logits))])


def agreement(choices, draws):
    return (torch.tensor([choice.token for choice in choices]) == draws).float().mean()


@pytest.mark.parametrize(
    "sampling",
    [Sampling(1.0), Sampling(0.3), Sampling(9.0, top_k=5), Sampling(1.0, top_p=0.6, min_p=0.3)],
)
def test_with_the_targets_logits_it_makes_the_targets_draws(sampling):
    logits = peaked(0)
    assert agreement(tail_choices(logits, sampling), target_draws(logits, sampling)) > 0.99


def test_with_other_logits_it_is_right_more_often_than_a_greedy_guess():
    theirs = peaked(0) / 2
    ours, draws = theirs + peaked(1) / 16, target_draws(theirs, Sampling(1.0))
    greedy = (ours.argmax(1) == draws).float().mean()
    assert agreement(tail_choices(ours, Sampling(1.0)), draws) > greedy + 0.2


@pytest.mark.parametrize("logit", [math.nan, math.inf, -math.inf, 0.0])
@pytest.mark.parametrize("value", [-1.0, 1e-300, 1e300])
def test_any_logits_and_settings_give_probabilities(logit, value):
    sampling = Sampling(abs(value), top_k=1 << 52, top_p=value, min_p=value)
    (choice,) = tail_choices(torch.full([1, VOCAB_SIZE], logit), sampling)
    assert 0 <= choice.its_probability <= choice.probability <= 1
