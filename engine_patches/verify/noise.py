"""Gumbel noise as a pure function of seed, position and token id.

The noise is -log of an exponential waiting time. Waiting times are made for GROUP neighbouring
tokens together: the group's shortest is Exp(1) / GROUP and falls to a uniformly chosen leader, and
each other token waits a further Exp(1). Exponentials have no memory, so the results are independent
Exp(1), as if drawn one by one. The gain is that one hash bounds the noise of a whole group, and
nearly every group is ruled out by its largest logit and that bound.

kernel_noise.py is the same in Triton, and host_noise.py in plain Python. A change to the noise
changes every seeded answer.
"""

import math

import torch
from torch import Tensor

GROUP = 16
WORD = 0xFFFFFFFF
ROUNDS = 10
MULTIPLIER = 0xD256D193
KEY_STEP = 0x9E3779B9
# Groups hash the counters below this, and tokens those from here on.
TOKEN_COUNTERS = 1 << 30
# Below this, three terms of the series give -log(1 - u) better than a float32 logarithm does.
SERIES_BELOW = 2.0**-6
LARGEST_UNIFORM = 1 - 2.0**-24
# Temperature times noise has to stay finite in float32.
MAX_TEMPERATURE = 1e30
# A float32's bits, read as an integer, are at most 2^23 (log2(x) + 127). So a group's noise is at
# most CEILING_BASE - CEILING_SLOPE * bits(u). The 0.001 covers rounding.
CEILING_SLOPE = math.log(2) / 2**23
CEILING_BASE = math.log(GROUP) + 127 * math.log(2) + 0.001

# On small tensors, wrapping a Python integer costs more than the operation.
_WORD, _WORD_BITS, _MULTIPLIER = (
    torch.tensor(value, device="cpu") for value in (WORD, 32, MULTIPLIER)
)

Key = tuple[Tensor, Tensor]


def philox(left: Tensor, right: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Philox2x32-10 on the low 32 bits of int64 tensors."""
    left = left + torch.zeros_like(key)  # a copy in the result's shape, to work on in place
    offsets = torch.arange(0, ROUNDS * KEY_STEP, KEY_STEP, device=key.device)
    for round_key in (key[..., None] + offsets).unbind(-1):
        # Only the word that is multiplied needs its high bits cleared.
        left &= _WORD
        left *= _MULTIPLIER
        high = left >> _WORD_BITS
        high ^= right
        high ^= round_key
        left, right = high, left
    return left & _WORD, right & _WORD


def row_key(seeds: Tensor, positions: Tensor) -> Key:
    """64 bits for each row, shaped to broadcast against [rows, groups, GROUP]."""
    left, right = philox(seeds, seeds >> 32, positions)
    return left[:, None, None], right[:, None, None]


def leaders(key: Key, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's uniform, and its leader's place in the group.

    Improbable tokens win through small uniforms, where a float32 keeps all 32 bits.
    """
    bits, place = philox(groups, *key)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=LARGEST_UNIFORM)
    return uniform, place & (GROUP - 1)


def ceiling(uniform: Tensor) -> Tensor:
    """No token in a group with this uniform has more noise."""
    return CEILING_BASE - CEILING_SLOPE * uniform.view(torch.int32).float()


def gumbel(key: Key, groups: Tensor, uniform: Tensor, leader: Tensor) -> Tensor:
    """The noise [rows, groups, GROUP] of every token in the groups [rows or 1, groups, 1]."""
    return _at_places(key, groups, uniform, leader, torch.arange(GROUP, device=groups.device))


def of_tokens(key: Key, tokens: Tensor) -> Tensor:
    """The noise of these tokens, in their shape. The key has to broadcast against them."""
    groups = tokens // GROUP
    return _at_places(key, groups, *leaders(key, groups), tokens % GROUP)


def _at_places(key: Key, groups: Tensor, uniform: Tensor, leader: Tensor, places: Tensor) -> Tensor:
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    shortest = torch.where(uniform < SERIES_BELOW, series, -torch.log(1 - uniform)) / GROUP
    bits, _ = philox(TOKEN_COUNTERS + groups * GROUP + places, *key)
    further = -torch.log(((bits >> 9).float() + 0.5) * 2.0**-23)
    return -torch.log(shortest + torch.where(places == leader, 0.0, further))


def scale(temperatures: Tensor) -> Tensor:
    """What the noise is multiplied by.

    logit + T * noise has the same argmax as logit / T + noise, and cannot overflow at a small T.
    """
    return torch.where(temperatures > 0, temperatures.float().clamp(max=MAX_TEMPERATURE), 0.0)
