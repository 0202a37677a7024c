"""What the Triton version of find_floors costs, in reads of a row."""

import math

import pytest
import torch

from engine_patches.verify import reference
from tests.verify.cases import GPU, KERNEL_RUNS, OFF, kept, rules
from tests.verify.reads import floors_and_reads, normal, zipf

# Only the interpreter can count loads. test_interpreter.py runs these.
__test__ = KERNEL_RUNS and not GPU

VOCAB_SIZE = 65_536


def test_the_kernel_does_not_read_rows_that_need_no_floor():
    temperatures, top_ks, top_ps, min_ps = rules(5)
    temperatures[:2], top_ps[:2] = 0, 0.5
    top_ks[:] = torch.tensor([5, OFF, -1, 100, 5])  # only the last row is restricted
    logits = torch.arange(100.0).repeat(5, 1)
    floors, reads = floors_and_reads(logits, temperatures, top_ks, top_ps, min_ps)
    assert floors.tolist() == [-math.inf] * 4 + [95]
    assert reads == 1


@pytest.mark.parametrize(
    ("make", "parameter", "rule", "most"),
    [
        (zipf, 1.5, {"top_p": 0.95}, 1),
        (zipf, 1.1, {"top_p": 0.95}, 3.1),
        (normal, 1, {"top_p": 0.95}, 3.1),
        (normal, 1, {"top_p": 0.95, "top_k": 50}, 1),
        (normal, 1, {"min_p": 0.001}, 1),
    ],
)
def test_the_kernel_reads_a_restricted_row_few_times(make, parameter, rule, most):
    logits = make(parameter, 0, VOCAB_SIZE).bfloat16().float()
    floors, reads = floors_and_reads(logits, *rules(1, **rule))
    expected = reference.find_floors(logits, *rules(1, **rule))
    assert torch.equal(kept(logits, floors), kept(logits, expected))
    assert 1 <= reads <= most
