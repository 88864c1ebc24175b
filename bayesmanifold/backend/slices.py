"""Slices of a concatenated array."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray


def make_slices(sizes: Iterable[int]) -> list[slice]:
    """Return consecutive slices of the given sizes, from index 0."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def select_spaced_indices(size: int, max_count: int) -> NDArray[np.intp]:
    """Return the midpoints of equal parts of `range(size)`."""
    count = min(size, max_count)
    return (2 * np.arange(count) + 1) * size // (2 * count)
