import itertools
import math

import pytest
import torch

from engine_patches.verify import host, noise, reference
from tests.verify.cases import (
    DTYPES,
    assert_commits,
    draw_rows,
    each_implementation,
    make_batch,
    random_case,
)

INF, NAN = math.inf, math.nan


@each_implementation
@pytest.mark.parametrize("seed", range(40))
def test_ragged_batches_equal_the_reference(implementation, seed):
    logits, batch, floors, answers = random_case(seed)
    before = logits.clone()
    assert_commits(reference.verify(logits, batch, floors), answers, batch.width)
    assert_commits(implementation.verify(logits, batch, floors=floors), answers, batch.width)
    assert ((logits == before) | (logits.isnan() & before.isnan())).all()


def test_many_more_batches_equal_the_reference_on_a_cpu():
    for seed in range(40, 240):
        logits, batch, floors, answers = random_case(seed)
        assert_commits(host.verify(logits, batch, floors), answers, batch.width)


@each_implementation
def test_a_sequence_with_no_rows_commits_nothing(implementation):
    logits, batch = torch.eye(3)[1:], make_batch([1, 0, 1, 0], [0] * 4)
    for verify in (reference.verify, implementation.verify):
        assert_commits(verify(logits, batch), [[1], [], [2], []], 1)


@each_implementation
@pytest.mark.parametrize(
    ("dtype", "temperature"),
    [*itertools.product(DTYPES, [0, 1]), *((torch.float32, t) for t in [1e-45, 1e-6, INF])],
)
def test_special_values(implementation, dtype, temperature):
    logits = torch.full((5, 4200), -INF, dtype=dtype)
    logits[1] = NAN
    logits[2], logits[2, 4150] = NAN, -3
    logits[3], logits[3, [4180, 4101, 4199]] = torch.finfo(dtype).max, INF
    logits[4, 4199] = torch.finfo(dtype).min
    assert draw_rows(implementation, logits, temperature).tolist() == [0, 0, 4150, 4101, 4199]


@each_implementation
def test_greedy_is_argmax_with_ties_to_the_lowest_id(implementation):
    logits = torch.randint(900, (6, 9000), generator=torch.Generator().manual_seed(0)).float()
    logits[0] = 0
    assert draw_rows(implementation, logits, 0).tolist() == logits.argmax(1).tolist()


@each_implementation
def test_a_tiny_temperature_still_chooses_between_equal_logits(implementation):
    logits = torch.zeros(10, 40)
    logits[:, [3, 35]], logits[:, 1] = 3000, 2999.99
    assert set(draw_rows(implementation, logits, 1e-6).tolist()) == {3, 35}


@each_implementation
@pytest.mark.parametrize("temperature", [0, 50])
def test_a_floor_keeps_its_equals_and_nothing_below(implementation, temperature):
    logits = torch.arange(100.0).repeat(12, 1)
    floors = torch.tensor([98.0] * 11 + [100.0])
    *draws, nothing_left = draw_rows(implementation, logits, temperature, floors).tolist()
    assert set(draws) == ({98, 99} if temperature else {99})
    assert nothing_left == 0


@each_implementation
@pytest.mark.parametrize("accepted", [0, 15, 16, 17])
def test_a_wide_draft_commits_what_single_steps_would(implementation, accepted):
    """The walk takes 16 steps at a time."""
    logits = torch.randn(18, 50, generator=torch.Generator().manual_seed(1))
    steps = reference.sample(
        logits, torch.ones(18), torch.full((18,), 9), torch.arange(100, 118), None
    )
    batch = make_batch([18], [1.0], seeds=[9], positions=[100])
    batch.tokens[1:] = steps[:-1]
    batch.tokens[accepted + 1 : accepted + 2] += 1
    assert_commits(implementation.verify(logits, batch), [steps[: accepted + 1].tolist()], 18)


@each_implementation
def test_the_winner_may_sit_in_the_group_with_the_lowest_bound(implementation):
    """The logits cancel the noise, so that no group can be ruled out."""
    groups, keys = torch.arange(4 * host.FIRST_TRY), (torch.tensor([0]), torch.tensor([0]))
    logits = -reference.gumbel(*keys, len(groups) * noise.GROUP)
    uniform, _ = noise.leaders(noise.row_key(*keys), groups[:, None])
    bounds = logits.view(len(groups), -1).amax(1) + noise.ceiling(uniform).flatten()
    winner = int(bounds.argmin()) * noise.GROUP + 5
    logits[0, winner] += 0.001
    assert draw_rows(implementation, logits, 1).tolist() == [winner]
