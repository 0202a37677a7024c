"""The Gumbel noise of vLLM's sampler: MurmurHash3 of the seed, the position and the token id."""

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]

HASHED_BYTES = 16


def of_tokens(
    seeds: NDArray[np.int64], positions: NDArray[np.int64], tokens: NDArray[np.int64]
) -> NDArray[np.float64]:
    """The noise of [rows, tokens]. The seeds and the positions are [rows, 1]."""
    state = np.zeros(seeds.shape, np.uint32)
    for word in (seeds, seeds >> 32, positions, tokens):
        scrambled = _rotate(word.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = _rotate(state ^ scrambled, 13) * 5 + 0xE6546B64
    state ^= HASHED_BYTES
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    uniform = ((state ^ state >> 16) + 0.5) * 2.0**-32
    return np.asarray(-np.log(-np.log1p(-uniform)))


def _rotate(words: Words, bits: int) -> Words:
    return np.asarray(words << bits | words >> (32 - bits))
