import math

import pytest

from benchmarks.compression import right_tokens
from spectre.gateway.speculation.calibration import Calibration


def trace(answer, confidence):
    """The lookup has 5 and 6 after a match of four tokens, and the tail always has 9."""
    choices = [(9, math.log(confidence)), (8, math.log(0.01))]
    prompt = [1, 2, 3, 4, 5, 6, 1, 2, 3, 4]
    return {"prompt": prompt, "answer": answer, "tail": [choices] * len(answer)}


@pytest.mark.parametrize(
    ("answer", "confidence", "right"),
    [([9], 0.5, (1, 1)), ([9], 0.05, (1, 0)), ([5, 6], 0.05, (0, 2))],
)
def test_a_short_match_replaces_only_a_token_that_the_tail_doubts(answer, confidence, right):
    assert right_tokens(trace(answer, confidence), Calibration()) == right


def test_a_tail_that_is_right_despite_its_doubts_comes_to_be_preferred():
    calibration = Calibration()
    counts = [right_tokens(trace([9], 0.05), calibration) for _ in range(30)]
    assert (counts[0], counts[-1]) == ((1, 0), (1, 1))
