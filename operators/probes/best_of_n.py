"""What picking the best of k answers by one score earns on another."""

from collections.abc import Sequence
from functools import lru_cache
from math import comb

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@lru_cache(64)
def _chances(size: int, most: int) -> Floats:
    """For each k, the chance that each place, from the lowest up, is the highest among k drawn without replacement."""
    return np.array([[comb(below, k - 1) / comb(size, k) for below in range(size)] for k in range(1, most + 1)])


def expected_best(proxy: Sequence[float], gold: Sequence[float], most: int) -> Floats:
    """For k from 1 to `most`, the mean gold of the proxy's pick over all subsets of k. Ties share."""
    _, level, counts = np.unique(proxy, return_inverse=True, return_counts=True)
    # A subset's pick is equally likely to be any of the answers at its top level.
    shared = np.repeat(np.bincount(level, gold) / counts, counts)
    # From the lowest on, so that a gold which never varies comes out exactly.
    return shared[0] + _chances(len(shared), most) @ (shared - shared[0])


def doublings(most: int) -> list[int]:
    """1, 2, 4, ... and `most` itself."""
    return sorted({*(1 << power for power in range(most.bit_length())), most})


def first_k_winners(proxy: Sequence[float], most: int) -> list[int]:
    """The place of the best of the first k, for each k of `doublings`. The earliest wins a tie."""
    return [int(np.argmax(proxy[:k])) for k in doublings(most)]
