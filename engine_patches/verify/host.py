"""Verification on a CPU, where reading a value costs nothing and each torch call costs much.

So it goes row by row, never looks past a rejection, and does the small sums in Python.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from . import host_noise, noise
from .batch import Accepted, Batch
from .noise import GROUP

# At most GROUP groups stay in the running on average, so a second try is rare.
FIRST_TRY = 4 * GROUP
LOWEST = torch.finfo(torch.float32).min


def verify(logits: Tensor, batch: Batch, floors: Tensor | None) -> Accepted:
    inputs = batch.tokens.tolist()
    row_floors = [-math.inf] * len(inputs) if floors is None else floors.tolist()
    heats = noise.scale(batch.temperatures)
    fields = batch.starts, batch.lengths, heats, batch.seeds, batch.positions
    counts, committed = [], []
    for start, length, heat, seed, position in zip(*(x.tolist() for x in fields), strict=True):
        if not (start >= 0 and 0 <= length <= min(batch.width, len(inputs) - start)):
            raise ValueError(
                f"a sequence with start {start} and length {length} does not fit "
                f"{len(inputs)} rows of width {batch.width}"
            )
        draws: list[int] = []
        for row in range(start, start + length):
            if draws and draws[-1] != inputs[row]:
                break
            draws.append(_draw(logits[row], heat, seed, position + len(draws), row_floors[row]))
        counts.append(len(draws))
        committed.append(draws + [0] * (batch.width - len(draws)))
    return Accepted(*(logits.new_tensor(x, dtype=torch.int32) for x in (counts, committed)))


def without_nan(logits: Tensor) -> Tensor:
    return logits.float().nan_to_num(-math.inf, math.inf, -math.inf)


@torch.inference_mode()  # makes each call into torch cheaper
def _draw(row: Tensor, heat: float, seed: int, position: int, floor: float) -> int:
    row, floor = without_nan(row), max(floor, LOWEST)
    if heat > 0:
        return _sample(row, heat, host_noise.row_key(seed, position), floor)
    peak, token = row.max(0)
    return int(token) if float(peak) >= floor else 0


def _sample(row: Tensor, heat: float, key: host_noise.Key, floor: float) -> int:
    """Score only the tokens whose bound reaches the best score so far."""
    best, winner = -math.inf, 0
    for bound, group in _by_bound(row, heat, key, floor):
        first = group * GROUP
        if bound < best:
            break
        if bound == best and first > winner:  # noise is lost beside a huge logit, so many can tie
            continue
        shortest, leader = host_noise.shortest_wait(key, group)
        most = -heat * math.log(shortest)
        for token, logit in enumerate(row[first : first + GROUP].tolist(), first):
            if logit >= floor and logit + most >= best:
                further = 0 if token == leader else host_noise.further_wait(key, token)
                score = logit - heat * math.log(shortest + further)
                if score > best or (score == best and token < winner):
                    best, winner = score, token
    return winner


def _by_bound(
    row: Tensor, heat: float, key: host_noise.Key, floor: float
) -> Iterator[tuple[float, int]]:
    """The groups that reach the floor, each with an upper bound of its scores, highest first."""
    peaks = torch.max_pool1d(row[None], [GROUP], ceil_mode=True)[0]
    groups = (peaks >= floor).nonzero()[:, 0]
    uniform, _ = noise.leaders((groups.new_tensor(key[0]), groups.new_tensor(key[1])), groups)
    bounds = peaks.index_select(0, groups).double().add_(noise.ceiling(uniform), alpha=heat)
    # The second try starts over, since equal bounds may come in another order.
    for count in sorted({min(FIRST_TRY, len(groups)), len(groups)}):
        highest, places = bounds.topk(count)
        yield from zip(highest.tolist(), groups.index_select(0, places).tolist(), strict=True)
