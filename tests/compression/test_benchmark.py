import math

import pytest

from benchmarks.compression import right_tokens
from spectre.gateway.speculation.calibration import Calibration


@pytest.mark.parametrize(
    ("answer", "confidence", "right"),
    [(9, 0.5, (1, 1)), (9, 0.05, (1, 0)), (5, 0.05, (0, 1))],
)
def test_a_short_match_replaces_only_a_token_that_the_tail_doubts(answer, confidence, right):
    """The lookup has 5 after a match of four tokens, and the tail has 9."""
    choices = [(9, math.log(confidence)), (8, math.log(0.01))]
    trace = {"prompt": [1, 2, 3, 4, 5, 6, 1, 2, 3, 4], "answer": [answer], "tail": [choices]}
    assert right_tokens(trace, Calibration()) == right
