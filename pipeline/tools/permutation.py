"""A seeded order of any number of samples, which needs no table."""

import numpy as np

from databundle.arrays.ids import Offsets
from databundle.layout.plan import random_keys

_ROUNDS = 6
_SEEDS_APART = 1 << 32  # From epoch to epoch, so that no epoch has the order of a neighbouring seed.


def permuted(places: Offsets, count: int, seed: int | None, epoch: int) -> Offsets:
    """Which of `count` samples stands at each of these places of an epoch. With no seed, each keeps its own.

    A Feistel network, applied until it lands in range.
    """
    if seed is None:
        return places
    half = (max(count - 1, 255).bit_length() + 1) // 2
    mask = (1 << half) - 1
    samples, astray = places.copy(), np.arange(len(places))
    while len(astray):
        left, right = samples[astray] >> half, samples[astray] & mask
        for turn in range(_ROUNDS):
            keys = random_keys(right * _ROUNDS + turn, seed + epoch * _SEEDS_APART).view(np.int64)
            left, right = right, left ^ keys & mask
        samples[astray] = left << half | right
        astray = astray[samples[astray] >= count]
    return samples
