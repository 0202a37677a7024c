"""noise.py for one token at a time. The hash gives the same bits; the logarithms are float64."""

import math

from .noise import GROUP, KEY_STEP, LARGEST_UNIFORM, MULTIPLIER, ROUNDS, TOKEN_COUNTERS, WORD

Key = tuple[int, int]


def philox(left: int, right: int, key: int) -> tuple[int, int]:
    for round_key in range(key, key + ROUNDS * KEY_STEP, KEY_STEP):
        product = (left & WORD) * MULTIPLIER
        left, right = (product >> 32) ^ right ^ round_key, product
    return left & WORD, right & WORD


def row_key(seed: int, position: int) -> Key:
    return philox(seed, seed >> 32, position)


def shortest_wait(key: Key, group: int) -> tuple[float, int]:
    """The group's shortest waiting time, and the token that has it."""
    bits, place = philox(group, *key)
    uniform = min((bits + 0.5) * 2.0**-32, LARGEST_UNIFORM)
    return -math.log1p(-uniform) / GROUP, group * GROUP + place % GROUP


def further_wait(key: Key, token: int) -> float:
    bits, _ = philox(TOKEN_COUNTERS + token, *key)
    return -math.log(((bits >> 9) + 0.5) * 2.0**-23)
