"""Exact, mergeable statistics of arrays.

Ordinary float32 values are measured in one compiled pass. All others are measured with NumPy, in
blocks that fit in the cache. If trainmon was installed without a C compiler, NumPy does everything.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmon.listener.stats.histogram import Values, histograms
from trainmon.reports.moments import merge_moments
from trainmon.reports.stats import Histogram, TensorStats

try:
    from trainmon.listener.stats._moments import count_evenly, summarize
except ImportError:
    COMPILED = False
else:
    COMPILED = True

SAMPLE_SIZE = 4096
"""A larger tensor's histogram and extra statistics come from this many of its elements."""

_BLOCK = 1 << 17
_WIDE_BLOCK = 1 << 15
# Summing row by row keeps rounding errors small, and lets the row of ones stay in the L1 cache.
_ROW = 2048
_CACHE_LINE = 64
# The golden ratio minus 1, as a fraction of integers, because MPS has no float64.
_GOLDEN, _WHOLE = 102_334_155, 165_580_141
_NOTHING = np.empty(0)


def _aligned(size: int, dtype: type[np.generic]) -> NDArray[Any]:
    """NumPy's own arrays may begin within a cache line, which slows the widest instructions."""
    spare = np.empty(size + _CACHE_LINE, dtype)
    return spare[-spare.ctypes.data % _CACHE_LINE // spare.itemsize :][:size]


class _Scratch(threading.local):
    """A thread's arrays for work on one block. Fresh ones would cost a page fault every 4 KB."""

    def __init__(self, dtype: type[np.floating[Any]], size: int, safe: tuple[float, float]):
        self.values, self.flags = _aligned(size, dtype), _aligned(size, np.bool_)
        self.zero, self.ones = np.zeros((), dtype), _aligned(_ROW, dtype)
        self.ones.fill(1)
        self.safe = safe
        """Between these magnitudes, sums of squares neither overflow nor vanish."""


_NARROW = _Scratch(np.float32, _BLOCK, (1e-12, 1e15))
_WIDE = _Scratch(np.float64, _WIDE_BLOCK, (1e-140, 1e140))


@dataclass(slots=True)
class Measurement:
    """Moments, extremes and signs are those of the finite elements."""

    mean: float = 0.0
    std: float = 0.0
    mean_magnitude: float = 0.0
    l2: float = 0.0
    min: float = math.inf
    max: float = -math.inf
    positive: int = 0
    negative: int = 0
    zero: int = 0
    nan: int = 0
    inf: int = 0
    sample: NDArray[Any] = field(default_factory=lambda: _NOTHING)
    estimate: bool = False

    @classmethod
    def of_zeros(cls, count: int) -> "Measurement":
        if not count:
            return cls()
        return cls(min=0.0, max=0.0, zero=count, sample=np.zeros(min(count, SAMPLE_SIZE)))

    @property
    def finite(self) -> int:
        return self.positive + self.negative + self.zero

    @property
    def size(self) -> int:
        return self.finite + self.nan + self.inf

    def __add__(self, other: "Measurement") -> "Measurement":
        """The measurement of both arrays together."""
        both = merged([self, other], _pooled(self, other))
        both.estimate = self.estimate or other.estimate
        return both

    def scaled_up(self, size: int) -> "Measurement":
        """An estimate for an array of ``size`` elements, of which this one is a sample."""
        factor = size / self.size
        counts = {
            n: round(getattr(self, n) * factor) for n in ("positive", "negative", "nan", "inf")
        }
        zero = max(size - sum(counts.values()), 0)
        return replace(self, l2=self.l2 * math.sqrt(factor), zero=zero, estimate=True, **counts)

    def to_stats(self, name: str, bins: int) -> TensorStats:
        """The result has a histogram, unless ``bins`` is 0 or nothing is finite."""
        return self.named(name, histograms_of([self], bins)[0])

    def named(
        self,
        name: str,
        histogram: Histogram | None,
        ratio: float | None = None,
        *,
        rounded: bool = False,
    ) -> TensorStats:
        """With ``rounded``, values of float32 or less get figures with float32's precision. Further
        digits would be noise, and would double the figures' size on the disk."""
        empty = not self.finite
        mean, std, magnitude, l2 = self.mean, self.std, self.mean_magnitude, self.l2
        if rounded and self.sample.dtype.char in "ef":
            mean, std, magnitude, l2 = _short(mean), _short(std), _short(magnitude), _short(l2)
            ratio = ratio and _short(ratio)
        stats = TensorStats(
            name=name,
            mean=math.nan if empty else mean,
            std=math.nan if empty else std,
            mean_magnitude=math.nan if empty else magnitude,
            l2=math.nan if empty and self.size else l2,
            min=math.nan if empty else self.min,
            max=math.nan if empty else self.max,
            positive=self.positive,
            negative=self.negative,
            zero=self.zero,
            nan=self.nan,
            inf=self.inf,
            ratio=ratio,
            estimate=self.estimate,
        )
        # As an argument, its edges would be checked one by one. Pydantic's setter is slow too.
        vars(stats)["histogram"] = histogram
        return stats


def _short(value: float) -> float:
    """Rounds to 24 significant bits. Unlike a float32, the result cannot overflow or vanish."""
    split = value * (2**29 + 1)
    rounded = split - (split - value)
    return value if math.isnan(rounded) else rounded


def spread_indexes(numbers: Any, size: int) -> Any:
    """Returns one index from each of n equal parts of ``size`` elements.

    ``numbers`` is the int64 range from 0 to n inclusive, in NumPy or torch. The position within a
    part follows the golden ratio, so that it cannot line up with the length of a row. No random
    generator is used.
    """
    bounds = numbers * size // (len(numbers) - 1)
    starts, lengths = bounds[:-1], bounds[1:] - bounds[:-1]
    return starts + numbers[:-1] * _GOLDEN % _WHOLE * lengths // _WHOLE


@lru_cache(maxsize=256)
def sample_indexes(size: int, count: int = SAMPLE_SIZE) -> NDArray[np.int64]:
    """Returns ``count`` evenly spread indexes into ``size`` elements."""
    return np.asarray(spread_indexes(np.arange(count + 1, dtype=np.int64), size))


def pool_shares(first: int, second: int) -> tuple[int, int]:
    """How many elements each of two arrays of these sizes gives to their common sample."""
    taken = round(first * min(SAMPLE_SIZE / (first + second), 1.0))
    return taken, min(second, SAMPLE_SIZE - taken)


def measure(array: NDArray[Any]) -> Measurement:
    """Reads ``array`` without copying it whole. Complex numbers count by their magnitude."""
    flat = np.asarray(array).ravel("K")
    if not flat.size:
        return Measurement()
    result = _measure_compiled(flat) if COMPILED else None
    if result is None:
        with np.errstate(all="ignore"):
            if flat.dtype.kind == "c":
                flat = np.abs(flat)
            narrow = flat.dtype == np.float32 and flat.size > SAMPLE_SIZE
            result = _measure_blocks(flat, _NARROW if narrow else _WIDE)
    result.sample = flat.take(sample_indexes(flat.size)) if flat.size > SAMPLE_SIZE else flat.copy()
    return result


def describe(name: str, array: NDArray[Any], bins: int = 32) -> TensorStats:
    return measure(array).to_stats(name, bins)


def histograms_of(measured: Sequence[Measurement], bins: int) -> list[Histogram | None]:
    """Returns a histogram for each. It is None if ``bins`` is 0, or if nothing is finite."""
    wanted = {
        at: Values(each.sample, each.min, each.max, sampled=len(each.sample) < each.size)
        for at, each in enumerate(measured)
        if bins and each.finite
    }
    made = histograms(list(wanted.values()), bins, count_evenly if COMPILED else None)
    found = dict(zip(wanted, made, strict=True))
    return [found.get(at) for at in range(len(measured))]


def _measure_compiled(flat: NDArray[Any]) -> Measurement | None:
    """Returns None unless the values are finite float32, not all equal, and safe to square."""
    if flat.dtype != np.float32 or not flat.flags.aligned:
        return None
    count, (least, most) = len(flat), _NARROW.safe
    low, high, positive, negative, total, magnitudes, squares = summarize(flat, 0.0)
    if not (math.isfinite(squares) and low < high and least < max(-low, high) < most):
        return None
    mean, l2 = total / count, math.sqrt(squares)
    variance = squares / count - mean * mean
    if variance < mean * mean:  # As in `_measure_block`.
        pivot = float(np.float32(mean))
        *_, total, _, squares = summarize(flat, pivot)
        mean, variance = pivot + total / count, squares / count - (total / count) ** 2
    signs = positive, negative, count - positive - negative
    std = math.sqrt(max(variance, 0.0))
    return Measurement(mean, std, magnitudes / count, l2, low, high, *signs)


def _measure_blocks(flat: NDArray[Any], scratch: _Scratch) -> Measurement:
    size, dtype = len(scratch.values), scratch.values.dtype
    parts = [
        _measure_block(flat[at : at + size].astype(dtype, copy=False), scratch)
        for at in range(0, flat.size, size)
    ]
    return merged(parts) if len(parts) > 1 else parts[0]


def _measure_block(block: NDArray[Any], scratch: _Scratch) -> Measurement:
    """``block`` must have the dtype of ``scratch``, fit in it, and not be empty."""
    count = len(block)
    low, high = float(np.minimum.reduce(block)), float(np.maximum.reduce(block))
    if not (math.isfinite(low) and math.isfinite(high)):
        finite, nan = block[np.isfinite(block)], int(np.count_nonzero(np.isnan(block)))
        rest = _measure_block(finite, scratch) if len(finite) else Measurement()
        return replace(rest, nan=nan, inf=count - len(finite) - nan)
    zero, ones = scratch.zero, scratch.ones
    spare, flags = scratch.values[:count], scratch.flags[:count]
    positive = count if low > 0 else int(np.count_nonzero(np.greater(block, zero, flags)))
    negative = 0 if low >= 0 else int(np.count_nonzero(np.less(block, zero, flags)))
    signs = positive, negative, count - positive - negative
    if low == high:
        return Measurement(low, 0.0, abs(low), abs(low) * math.sqrt(count), low, high, *signs)
    peak, unit = max(-low, high), 1.0
    if not scratch.safe[0] < peak < scratch.safe[1]:
        if scratch is _NARROW:
            return _measure_blocks(block, _WIDE)
        block, unit = block / peak, peak
    mean, square = _mean(block, ones), _mean(block)
    magnitude = mean if low >= 0 else _mean(np.abs(block, spare), ones)
    variance = square - mean * mean
    if variance < square / 2:
        # The subtraction has cancelled digits, as for a norm layer's weights near 1.
        pivot = block.dtype.type(mean)
        centred = np.subtract(block, pivot, spare)
        shift = _mean(centred, ones)
        mean, variance = float(pivot) + shift, _mean(centred) - shift * shift
    std, l2 = math.sqrt(max(variance, 0.0)), math.sqrt(square * count)
    return Measurement(mean * unit, std * unit, magnitude * unit, l2 * unit, low, high, *signs)


def _mean(block: NDArray[Any], ones: NDArray[Any] | None = None) -> float:
    """Returns the mean of the elements if a row of ``ones`` is given, else that of the squares."""
    count, total = len(block), 0.0
    if whole := count - count % _ROW:
        # A stack of single rows. OpenBLAS would hand a matrix, or a long float64 row, to its
        # threads, which then spin beside the training's.
        rows = block[:whole].reshape(-1, 1, _ROW)
        total = sum((rows @ (rows.swapaxes(1, 2) if ones is None else ones)).ravel().tolist())
    if whole < count:
        rest = block[whole:]
        total += float(rest.dot(rest if ones is None else ones[: count - whole]))
    return total / count


def merged(parts: list[Measurement], sample: NDArray[Any] = _NOTHING) -> Measurement:
    """Merges the figures of ``parts``. The result has ``sample`` in place of their samples."""
    if len(parts) == 1:
        return replace(parts[0], sample=sample)
    return Measurement(**merge_moments(parts), sample=sample)


def _pooled(first: Measurement, second: Measurement) -> NDArray[Any]:
    """Returns a common sample, to which each contributes in proportion to its size."""
    if not (len(first.sample) and len(second.sample)):
        return first.sample if len(first.sample) else second.sample
    counts = pool_shares(first.size, second.size)
    return np.concatenate(
        [
            part[sample_indexes(len(part), min(count, len(part)))]
            for part, count in zip((first.sample, second.sample), counts, strict=True)
            if count
        ]
    )
