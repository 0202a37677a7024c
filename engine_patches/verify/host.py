"""Verification on a CPU, where reading a value costs nothing and each torch call costs much.

So torch only bounds the scores. Python scores the few tokens left, and stops at a rejection.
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
    # A floor of LOWEST keeps out -inf and NaN.
    if floors is None:
        floors = logits.new_full([len(inputs)], LOWEST, dtype=torch.float32)
    else:
        floors = floors.float().clamp(min=LOWEST)
    heats = noise.scale(batch.temperatures)
    fields = batch.starts, batch.lengths, heats, batch.seeds, batch.positions
    counts, committed = [], []
    for start, length, heat, seed, position in zip(*(x.tolist() for x in fields), strict=True):
        if not (start >= 0 and 0 <= length <= min(batch.width, len(inputs) - start)):
            raise ValueError(
                f"a sequence with start {start} and length {length} does not fit "
                f"{len(inputs)} rows of width {batch.width}"
            )
        rows, draws = slice(start, start + length), []
        with torch.inference_mode():  # makes each call into torch cheaper
            for draw in _draws(logits[rows], floors[rows], heat, seed, position) if length else ():
                draws.append(draw)
                if len(draws) < length and draw != inputs[start + len(draws)]:
                    break
        counts.append(len(draws))
        committed.append(draws + [0] * (batch.width - len(draws)))
    return Accepted(*(logits.new_tensor(x, dtype=torch.int32) for x in (counts, committed)))


def without_nan(logits: Tensor) -> Tensor:
    return logits.float().nan_to_num(-math.inf, math.inf, -math.inf)


def _draws(rows: Tensor, floors: Tensor, heat: float, seed: int, position: int) -> Iterator[int]:
    if heat == 0:
        yield from map(_argmax, rows, floors.tolist())
        return
    keys = [host_noise.row_key(seed, position + step) for step in range(len(rows))]
    bounds = _bounds(rows, floors, heat, keys)
    for step, floor in enumerate(floors.tolist()):
        yield _sample(rows[step], bounds[step], floor, heat, keys[step])


def _argmax(row: Tensor, floor: float) -> int:
    peak, token = row.max(0)
    if math.isnan(peak):
        peak, token = without_nan(row).max(0)
    return int(token) if float(peak) >= floor else 0


def _bounds(rows: Tensor, floors: Tensor, heat: float, keys: list[host_noise.Key]) -> Tensor:
    """An upper bound of the scores in each group of each row."""
    peaks = torch.max_pool1d(rows.float(), [GROUP], ceil_mode=True)
    if math.isnan(peaks.amax()):
        peaks = torch.max_pool1d(without_nan(rows), [GROUP], ceil_mode=True)
    left, right = torch.tensor(keys, device=rows.device).split_with_sizes([1, 1], 1)
    uniform, _ = noise.leaders((left, right), torch.arange(peaks.shape[1], device=rows.device))
    allowed = torch.where(peaks >= floors[:, None], peaks, -math.inf)
    return allowed.double().add_(noise.ceiling(uniform), alpha=heat)


def _sample(row: Tensor, bounds: Tensor, floor: float, heat: float, key: host_noise.Key) -> int:
    """Score only the tokens whose bound reaches the best score so far."""
    best, winner = -math.inf, 0
    for bound, group in _highest_first(bounds):
        first = group * GROUP
        if bound < best or bound == -math.inf:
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


def _highest_first(bounds: Tensor) -> Iterator[tuple[float, int]]:
    # The second try starts over, since equal bounds may come in another order.
    for count in sorted({min(FIRST_TRY, len(bounds)), len(bounds)}):
        highest, groups = bounds.topk(count)
        yield from zip(highest.tolist(), groups.tolist(), strict=True)
