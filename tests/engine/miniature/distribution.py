"""A test of whether two sets of answers come from one distribution."""

from collections import Counter

import torch

LEVEL = 1e-6  # fair samples fall below it once in a million runs
MIN_COUNT = 20  # rarer outcomes are pooled, as the chi-squared law needs


def p_value(ours, theirs):
    """Pearson's test on whole answers. A rare answer counts as its longest common prefix."""
    prefixes = Counter(tuple(a[:n]) for a in ours + theirs for n in range(len(a) + 1))

    def outcome(answer):
        starts = (tuple(answer[:n]) for n in range(len(answer), -1, -1))
        return next(start for start in starts if prefixes[start] >= MIN_COUNT)

    left, right = Counter(map(outcome, ours)), Counter(map(outcome, theirs))
    cells = [(left[key], right[key]) for key in left | right]
    rare = [cell for cell in cells if sum(cell) < MIN_COUNT]
    cells = [cell for cell in cells if sum(cell) >= MIN_COUNT]
    if rare:
        cells.append(tuple(map(sum, zip(*rare, strict=True))))
    assert len(cells) >= 8, "too few outcomes to tell anything"
    seen = torch.tensor(cells, dtype=torch.float64)
    expected = seen.sum(1, keepdim=True) * seen.sum(0) / seen.sum()
    statistic = ((seen - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(statistic.new_tensor(len(cells) - 1) / 2, statistic / 2))
