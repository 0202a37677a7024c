import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine_patches.verify import find_floors, reference
from tests.verify.cases import OFF, each_implementation, kept, random_logits, rules

# Masses are summed in float32, so a token this close to the edge may fall either way.
SLACK = 1e-5


def check(implementation, logits, temperatures, top_ks, top_ps, min_ps):
    floors = implementation.find_floors(logits, temperatures, top_ks, top_ps, min_ps)
    assert floors.dtype == torch.float32

    def reference_keeps(slack):
        nudged_top_ps = torch.where(top_ps < 1, top_ps + slack, top_ps)
        found = reference.find_floors(
            logits, temperatures, top_ks, nudged_top_ps, min_ps * (1 - slack)
        )
        return kept(logits, found)

    assert (reference_keeps(-SLACK) <= kept(logits, floors)).all()
    assert (kept(logits, floors) <= reference_keeps(SLACK)).all()


@each_implementation
@pytest.mark.parametrize("seed", range(24))
def test_floors_keep_what_a_full_sort_keeps(implementation, seed):
    rng = random.Random(seed)
    logits = random_logits(rng, 4, rng.choice([1, 7, 100, 4096, 13001]))
    temperatures, top_ks, top_ps, min_ps = (
        torch.tensor(rng.choices(choices, k=4))
        for choices in (
            [0, 1e-6, 0.3, 0.7, 0.7, 1, 1, 5],
            [OFF, OFF, OFF, -1, 1, 2, 50, 5000],
            [1.0, 1.0, 1e-9, 0.5, 0.9, 0.9, 0.999],
            [0.0, 0.0, 0.0, 1e-4, 0.05, 1.0],
        )
    )
    check(implementation, logits, temperatures.float(), top_ks, top_ps, min_ps)


@each_implementation
@pytest.mark.parametrize(
    ("rule", "count"),
    [
        ({}, 6),
        ({"top_k": 2}, 2),
        ({"top_k": 3}, 4),  # the tie stays
        ({"top_p": 0}, 1),
        ({"top_p": 0.39}, 1),
        ({"top_p": 0.41}, 2),
        ({"top_p": 0.91}, 5),
        ({"top_p": 0.41, "temperature": 0.5}, 1),
        ({"top_k": 2, "top_p": 0.5}, 2),  # top-p weighs the whole row, not what top-k left
        ({"min_p": 0.2}, 4),
        ({"min_p": 1}, 1),
        ({"min_p": 0.5, "top_k": 5, "top_p": 0.95}, 2),
        ({"top_k": 1, "temperature": 0}, 6),
    ],
)
def test_the_joint_rule(implementation, rule, count):
    logits = torch.tensor([[0.1, 0.4, 0.04, 0.3, 0.06, 0.1]]).log()
    for find in (reference.find_floors, implementation.find_floors):
        assert kept(logits, find(logits, *rules(1, **rule))).sum() == count


@each_implementation
def test_min_p_at_a_tiny_temperature_drops_the_next_float_down(implementation):
    logits = torch.tensor([[30.0, 30.0]])
    logits[0, 1] = logits[0, 1].nextafter(torch.tensor(0.0))  # 1.9e-6 lower: p is 0.15 of the top
    floors = implementation.find_floors(logits, *rules(1, temperature=1e-6, min_p=0.2))
    assert kept(logits, floors).tolist() == [[True, False]]


@each_implementation
def test_the_top_tokens_may_all_be_a_power_of_two_apart(implementation):
    logits = torch.randn(1, 6 * 4096, generator=torch.Generator().manual_seed(0))
    logits[0, 7::4096] = torch.arange(10.0, 16.0)
    assert implementation.find_floors(logits, *rules(1, top_k=5)).tolist() == [11.0]


@each_implementation
@pytest.mark.parametrize("seed", range(10))
def test_floors_that_keep_thousands_of_tokens(implementation, seed):
    """More than the kernel's shortlist holds, also in orders that mislead its sample."""
    rng = random.Random(seed)
    logits = torch.randn(1, 20_011, generator=torch.Generator().manual_seed(seed))
    match seed % 5:
        case 1:
            logits = logits.bfloat16().float()
        case 2:
            logits = logits.sort(descending=seed < 5).values
        case 3:  # the sampled ids stand apart
            logits[0, torch.arange(20_011) % 40 < 8] += 4 if seed < 5 else -4
        case 4:
            logits[logits < -0.5] = -math.inf if seed < 5 else math.nan
    rule = rng.choice([{"top_k": 9000}, {"top_p": 0.9}, {"top_p": 0.99, "min_p": 0.005}])
    check(implementation, logits, *rules(1, **rule))


def test_on_a_cpu_rows_that_need_no_floor_cost_no_torch_call():
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            sizes.extend(arg.shape[-1] for arg in args if torch.is_tensor(arg) and arg.dim())
            return function(*args, **kwargs or {})

    counts = []
    for rows in (2, 512):
        logits, sizes = torch.zeros(rows, 1000), []
        temperatures, top_ks, top_ps, min_ps = rules(rows)
        temperatures[::2], top_ps[::2] = 0, 0.5
        with Calls():
            floors = find_floors(logits, temperatures, top_ks, top_ps, min_ps)
        assert (floors == -math.inf).all()
        assert sizes.count(1000) <= 1  # the view without padding
        counts.append(len(sizes))
    assert counts[0] == counts[1]
