"""Picks the points that a chart needs.

A bucket is all steps that agree but for their last ``shift`` bits. Each bucket lies within one of
every larger shift, so reducing a chunk's summary gives just what reducing its points would: the
answer does not depend on how a series happens to be stored.
"""

import numpy as np
from numpy.typing import NDArray

from trainmon.storage.codec import Records


def shift_for(first: int, last: int, buckets: int) -> int:
    """The smallest shift at which the steps from ``first`` to ``last`` fit in ``buckets``."""
    shift = max(((last - first) // buckets).bit_length() - 1, 0)
    while (last >> shift) - (first >> shift) >= buckets:
        shift += 1
    return shift


def bucket_count(points: int, *, non_finite: bool) -> int:
    """How many buckets fit in ``points``, beside both ends."""
    return max((points - 2) // (3 if non_finite else 2), 1)


def reduce(points: Records, shift: int) -> Records:
    """Both ends, and each bucket's lowest, highest and first non-finite point, in step order."""
    if len(points) <= 2:
        return points
    buckets = points["step"] >> shift
    starts = np.concatenate(([0], np.flatnonzero(buckets[1:] != buckets[:-1]) + 1))
    values = np.ascontiguousarray(points["value"])
    bad = np.flatnonzero(~np.isfinite(values))
    picks = [np.array([0, len(points) - 1]), bad[np.unique(buckets[bad], return_index=True)[1]]]
    for extreme, never in ((np.minimum, np.inf), (np.maximum, -np.inf)):
        if len(bad):
            values = values.copy()
            values[bad] = never
        picks.append(first_extremes(values, starts, extreme))
    return points.take(np.unique(np.concatenate(picks)))


def first_extremes(
    values: NDArray[np.float64], starts: NDArray[np.intp], extreme: np.ufunc
) -> NDArray[np.intp]:
    """The index of each bucket's extreme, given the buckets' first indexes. No value is NaN."""
    sizes = np.diff(starts, append=len(values))
    hits = np.flatnonzero(values == np.repeat(extreme.reduceat(values, starts), sizes))
    return hits[np.searchsorted(hits, starts)]


def cap(points: Records, most: int) -> Records:
    """For a budget below one bucket's worth: the ends, then what is non-finite, then highest."""
    if len(points) <= most:
        return points
    values = points["value"]
    rank = np.where(np.isfinite(values), -values, -np.inf)[1:-1]
    inner = np.argsort(rank, kind="stable")[: most - 2] + 1
    return points.take(np.sort(np.concatenate(([0, len(points) - 1], inner))))


def spread(count: int, most: int | None) -> NDArray[np.intp]:
    """At most ``most`` evenly spread indexes below ``count``, the last one among them."""
    if most is None or count <= most:
        return np.arange(count)
    return np.linspace(count - 1, 0, most).round().astype(np.intp)[::-1]
