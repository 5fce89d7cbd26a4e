"""Chooses bins that show a tensor's bulk, whatever its outliers."""

import math
import operator
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmon.reports.edges import even_edge_rows, even_edges
from trainmon.reports.stats import Histogram

# If the values without this share at each end fill less than an eighth of the range,
_TAIL = 0.01
_NARROW = 1 / 8
# then each tail gets a single bin, provided that there are at least this many bins.
_FEWEST_BINS = 4
# This many tensors are counted together. As float64, their values still fit in the cache.
_TOGETHER = 16
# Edges stay distinct if the range lies within these, and spans this share of its own magnitude.
_LEAST, _MOST, _PARTED = 1e-30, 1e30, 1e-9


class Values(NamedTuple):
    """The arguments of ``histogram``."""

    values: NDArray[Any]
    low: float
    high: float
    sampled: bool


def histograms(
    tensors: Sequence[Values],
    bins: int,
    compiled: Callable[[NDArray[Any], list[float]], list[int]] | None = None,
) -> list[Histogram]:
    """Returns the same as ``histogram`` for each, but several times as fast.

    Most tensors get even bins, which can be counted for many at once and without sorting. The
    counts then show which of them may need other bins after all. ``compiled`` counts float32 values
    in even bins.
    """
    counted, others = [], []
    for at, each in enumerate(tensors):
        if not _has_usual_range(each):
            continue
        if compiled and each.values.dtype == np.float32 and each.values.flags.carray:
            edges = even_edges(each.low, each.high, bins)
            counted.append((at, edges, compiled(each.values, edges)))
        else:
            others.append(at)
    for start in range(0, len(others), _TOGETHER):
        places = others[start : start + _TOGETHER]
        counted += zip(places, *_count_evenly([tensors[at] for at in places], bins), strict=True)
    found = {
        at: Histogram.model_construct(edges=edges, counts=counts, sampled=tensors[at].sampled)
        for at, edges, counts in counted
        if _has_wide_bulk(counts)
    }
    return [
        found.get(at) or histogram(values, low, high, bins, sampled=sampled)
        for at, (values, low, high, sampled) in enumerate(tensors)
    ]


def histogram(
    values: NDArray[Any], low: float, high: float, bins: int, *, sampled: bool
) -> Histogram:
    """At most ``bins`` bins from ``low`` to ``high``, the extremes of the whole tensor."""
    ordered = values.copy()
    ordered.sort()
    if len(ordered) and not (math.isfinite(ordered[0]) and math.isfinite(ordered[-1])):
        ordered = ordered[np.isfinite(ordered)]
    # A few dozen numbers are quicker in plain Python, above all with cold caches.
    edges = _edges(ordered, low, high, bins)
    places = [0, *ordered.searchsorted(edges[1:-1]).tolist(), len(ordered)]
    counts = list(map(operator.sub, places[1:], places))
    return Histogram.model_construct(edges=edges, counts=counts, sampled=sampled)


def _has_usual_range(tensor: Values) -> bool:
    peak = max(-tensor.low, tensor.high)
    return _LEAST < peak < _MOST and tensor.high - tensor.low > _PARTED * peak


def _count_evenly(tensors: list[Values], bins: int) -> tuple[list[list[float]], list[list[int]]]:
    """Each tensor's edges and counts."""
    sizes = np.array([len(each.values) for each in tensors])
    lows, highs = np.array([(each.low, each.high) for each in tensors]).T
    edges = even_edge_rows(lows, highs, bins)
    scales = bins / (highs - lows)
    shifts = np.arange(0.5, edges.size, bins + 1) - lows * scales
    values = np.concatenate([each.values for each in tensors], dtype=np.float64)
    if not (finite := np.isfinite(values)).all():
        owners = np.arange(len(tensors)).repeat(sizes)
        values, sizes = values[finite], np.bincount(owners[finite], minlength=len(tensors))
    # Arithmetic only finds the nearest edge. A comparison tells the side, so that nothing rounds.
    places = scales.repeat(sizes)
    places *= values
    places += shifts.repeat(sizes)
    nearest = places.astype(np.intp)
    bounds = edges.copy()
    bounds[:, 0] = -np.inf  # Where denormals are flushed, one may lie below the lowest.
    nearest -= values < bounds.take(nearest, out=places, mode="clip")
    counts = np.bincount(nearest, minlength=edges.size).reshape(edges.shape)
    counts[:, -2] += counts[:, -1]  # The last bin includes its upper edge.
    return edges.tolist(), counts[:, :-1].tolist()


def _has_wide_bulk(counts: list[int]) -> bool:
    """Whether even bins prove that ``_edges`` would choose them too."""
    totals = list(accumulate(counts))
    cut = int(totals[-1] * _TAIL)
    first, last = bisect_right(totals, cut), bisect_left(totals, totals[-1] - cut)
    return last - first - 1 >= len(counts) * _NARROW


def _edges(ordered: NDArray[Any], low: float, high: float, bins: int) -> list[float]:
    if low == high:
        return list(_around(low))
    if len(ordered) and bins >= _FEWEST_BINS:
        first, last = _bulk(ordered)
        if last / 2 - first / 2 < (high / 2 - low / 2) * _NARROW:
            # The bulk's highest value belongs with the bulk, and not in the upper tail's bin.
            first, last = max(first, low), min(math.nextafter(last, math.inf), high)
            lower, upper = [low] * (first > low), [high] * (last < high)
            return [*lower, *_even(first, last, bins - len(lower + upper)), *upper]
    return _even(low, high, bins)


def _bulk(ordered: NDArray[Any]) -> tuple[float, float]:
    cut = int(len(ordered) * _TAIL)
    first, last = float(ordered[cut]), float(ordered[-1 - cut])
    if first != last:
        return first, last
    # Nearly all zeros, as in an embedding's gradient: choose the bins for the other values.
    return _around(first) if first else (-np.inf, np.inf)


def _around(value: float) -> tuple[float, float]:
    margin = abs(value) / 1024 or 0.5
    return max(value - margin, -sys.float_info.max), min(value + margin, sys.float_info.max)


def _even(low: float, high: float, bins: int) -> list[float]:
    if high - low == math.inf:
        return [2 * edge for edge in _even(low / 2, high / 2, bins)]
    return even_edges(low, high, bins)
