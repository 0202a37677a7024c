import pytest
import torch

from engine_patches.verify import Batch, find_floors, verify
from tests.verify.cases import DEVICE, make_batch, move

LOGITS = torch.tensor([[0.0, 2.0, 1.0, 9.0], [3.0, 2.0, 1.0, 9.0]], device=DEVICE)
BATCH = move(make_batch([1, 1], [0, 0]), DEVICE)
ONES = torch.ones(2, device=DEVICE)


@pytest.mark.parametrize("logits", [LOGITS, LOGITS.T.contiguous().T], ids=["rows", "columns"])
def test_a_padded_vocabulary_is_left_out(logits):
    assert verify(logits, BATCH, vocab_size=3).tokens.tolist() == [[1], [0]]
    floors = find_floors(logits, ONES, ONES.int(), ONES, 0 * ONES, vocab_size=3)
    assert floors.tolist() == [2.0, 3.0]


def test_an_empty_batch_gives_an_empty_answer():
    empty = Batch(*(field[:0] for field in BATCH[:-1]), width=3)
    assert verify(LOGITS[:0], empty).tokens.shape == (0, 3)
    assert find_floors(LOGITS[:0], ONES[:0], ONES[:0].int(), ONES[:0], ONES[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: verify(LOGITS[0], BATCH), r"logits must be .* not \[4\]"),
        (lambda: verify(LOGITS.double(), BATCH), "not .* in torch.float64"),
        (lambda: verify(LOGITS, BATCH, vocab_size=5), "vocab_size is 5, but .* 4 columns"),
        (lambda: verify(LOGITS, BATCH, vocab_size=0), "vocab_size is 0"),
        (lambda: verify(LOGITS, BATCH, floors=ONES[:1]), r"floors must have shape \[2\]"),
        (lambda: verify(LOGITS[:1], BATCH), r"tokens must have shape \[1\]"),
        (lambda: verify(LOGITS, BATCH._replace(seeds=BATCH.seeds.to("meta"))), "seeds .* on meta"),
        (lambda: verify(LOGITS, BATCH._replace(width=0)), "width must be at least 1"),
        (lambda: verify(LOGITS, BATCH._replace(seeds=ONES)), "seeds must be int32 or int64"),
        (lambda: find_floors(LOGITS, ONES, ONES[:1].int(), ONES, ONES), "top_ks must have shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("start", "length"), [(-1, 1), (3, 2), (0, 3), (0, -1)])
def test_on_a_cpu_a_sequence_that_does_not_fit_is_named(start, length):
    batch = make_batch([length], [0], starts=[start], rows=4)._replace(width=2)
    with pytest.raises(ValueError, match=f"start {start} and length {length} does not fit"):
        verify(torch.eye(4), batch)
