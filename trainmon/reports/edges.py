"""The edges of even bins. Journals and the store keep only their ends, and compute the rest.

Stored data relies on this very arithmetic, so it must not change.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def even_edges(low: float, high: float, bins: int) -> list[float]:
    width = high - low
    edges = [low + width * share for share in _shares(bins)]
    edges.append(high)
    return edges


def even_edge_rows(
    lows: NDArray[np.float64], highs: NDArray[np.float64], bins: int
) -> NDArray[np.float64]:
    """Returns a row of ``even_edges`` for each pair of ends."""
    edges = lows[:, None] + (highs - lows)[:, None] * (np.arange(bins + 1) / bins)
    edges[:, -1] = highs
    return edges


@lru_cache(maxsize=64)
def _shares(bins: int) -> list[float]:
    return [index / bins for index in range(bins)]
