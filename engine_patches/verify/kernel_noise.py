# mypy: disable-error-code="untyped-decorator"
"""noise.py in Triton. The hash gives the same bits; logarithms may differ in the last place."""

import triton
import triton.language as tl

from . import noise

GROUP = tl.constexpr(noise.GROUP)
ROUNDS = tl.constexpr(noise.ROUNDS)
MULTIPLIER = tl.constexpr(noise.MULTIPLIER)
KEY_STEP = tl.constexpr(noise.KEY_STEP)
TOKEN_COUNTERS = tl.constexpr(noise.TOKEN_COUNTERS)
SERIES_BELOW = tl.constexpr(noise.SERIES_BELOW)
LARGEST_UNIFORM = tl.constexpr(noise.LARGEST_UNIFORM)
MAX_TEMPERATURE = tl.constexpr(noise.MAX_TEMPERATURE)
CEILING_SLOPE = tl.constexpr(noise.CEILING_SLOPE)
CEILING_BASE = tl.constexpr(noise.CEILING_BASE)


@triton.jit
def philox(left: tl.tensor, right: tl.tensor, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    left, right, key = left.to(tl.uint32), right.to(tl.uint32), key.to(tl.uint32)
    for _ in tl.static_range(ROUNDS):
        product = left.to(tl.uint64) * MULTIPLIER
        left = (product >> 32).to(tl.uint32) ^ right ^ key
        right = product.to(tl.uint32)
        key = tl.add(key, KEY_STEP, sanitize_overflow=False)
    return left, right


@triton.jit
def row_key(seed: tl.tensor, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    left, right = philox(seed, seed.to(tl.int64) >> 32, position)
    return left, right


@triton.jit
def leaders(key0: tl.tensor, key1: tl.tensor, groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits, place = philox(groups, key0, key1)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, LARGEST_UNIFORM)
    return uniform, (place % GROUP).to(tl.int32)


@triton.jit
def ceiling(uniform: tl.tensor) -> tl.tensor:
    return uniform.to(tl.int32, bitcast=True).to(tl.float32) * -CEILING_SLOPE + CEILING_BASE


@triton.jit
def gumbel(key0: tl.tensor, key1: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """The noise [groups, GROUP] of every token in the groups [groups, 1]."""
    places = tl.arange(0, GROUP)[None, :]
    uniform, leader = leaders(key0, key1, groups)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    shortest = tl.where(uniform < SERIES_BELOW, series, -tl.log(1 - uniform)) * (1 / GROUP)
    bits, _ = philox(groups * GROUP + places + TOKEN_COUNTERS, key0, key1)
    further = -tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23)
    return -tl.log(shortest + tl.where(places == leader, 0.0, further))


@triton.jit
def scale(temperature: tl.tensor) -> tl.tensor:
    temperature = temperature.to(tl.float32)
    return tl.where(temperature > 0, tl.minimum(temperature, MAX_TEMPERATURE), 0.0)
