"""The stored form of a block's histograms. It is lossless, and needs the block's records.

Up to layout 2 it is a zstd frame of all counts and then all edges. That is read, but not written.

Layout 3 is the byte 3, and then one zstd frame of:

1. One byte, the *lag*. Each count is stored as its difference from the count that many places
   before it. That is the bin before it, or the same bin of the record before.
2. One byte, the width of these differences in bytes.
3. For each histogram one byte, its *shape*, which says how to compute its edges.
4. The zigzag-coded differences, as byte planes.
5. The edges that cannot be computed, as byte planes of float64.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from trainmon.reports.edges import even_edge_rows
from trainmon.reports.limits import BLOCK_BYTES
from trainmon.storage.codec import Records, compress_planes, decompress, unpack
from trainmon.storage.tensors.columns import Words, unzigzag, zigzag

Edges = NDArray[np.float64]

_LAYOUT = b"\3"
_WORD = np.dtype("<i8")
# Even bins go from the minimum to the maximum. Or there is one more bin for a tail, and then the
# edge between them is stored. Any other edges are all stored.
_EVEN, _LOWER_TAIL, _UPPER_TAIL, _LISTED = 0, 1, 2, 4
_SHAPES = _EVEN, _LOWER_TAIL | _UPPER_TAIL, _LOWER_TAIL, _UPPER_TAIL
_LONGEST_LAG = 255


def encode_histograms(records: Records, edges: Edges, counts: Words) -> bytes:
    """A block without histograms gets no bytes."""
    if not len(counts):
        return b""
    spans = _Spans(records)
    shapes = np.full(len(spans.bins), _LISTED, np.uint8)
    for shape in _SHAPES:
        if not (left := shapes == _LISTED).any():
            break
        for rows, places, computed in spans.compute(edges, left, shape):
            shapes[rows[(computed.view(_WORD) == edges.view(_WORD)[places]).all(axis=1)]] = shape
    lags = sorted({1, min(int(spans.bins.max(initial=1)), _LONGEST_LAG)})
    lag, changes = min(
        ((lag, zigzag(_differences(counts, lag))) for lag in lags),
        key=lambda choice: np.log2(choice[1].view(np.uint64) + 1.0).sum(),
    )
    width = -(-int(changes.view(np.uint64).max(initial=1)).bit_length() // 8)
    planes = [*_planes(changes)[:width], _planes(edges[spans.stored(shapes)]).ravel()]
    return _LAYOUT + compress_planes(bytes((lag, width)) + shapes.tobytes(), planes)


def decode_histograms(records: Records, blob: bytes) -> tuple[Edges, Words]:
    """Returns the edges and the counts. Raises ``ValueError`` if they do not fit ``records``."""
    spans = _Spans(records)
    total, count = int(spans.bins.sum()), len(spans.bins)
    if not blob.startswith(_LAYOUT):
        words = unpack(blob, _WORD) if blob else np.empty(0, _WORD)
        _check(len(words) == 2 * total + count)
        return words[total:].view("<f8"), words[:total]
    data = np.frombuffer(decompress(blob[1:]), np.uint8)
    _check(len(data) >= 2 + count + total and data[0] > 0 and 0 < data[1] <= 8)
    (lag, width), shapes, rest = data[:2].tolist(), data[2 : 2 + count], data[2 + count :]
    _check(16 * total <= BLOCK_BYTES)
    stored = spans.stored(shapes)
    _check(
        len(rest) == width * total + 8 * np.count_nonzero(stored)
        and ((shapes == _LISTED) | (shapes == _EVEN) | (shapes < _LISTED) & (spans.bins > 2)).all()
    )
    edges = np.zeros(total + count, "<f8")
    edges[stored] = rest[width * total :].reshape(8, -1).T.copy().view("<f8").ravel()
    for shape in set(shapes.tolist()) - {_LISTED}:
        for _, places, computed in spans.compute(edges, shapes == shape, shape):
            edges[places] = computed
    changes = np.zeros(total + -total % lag, _WORD)
    _planes(changes)[:width, :total] = rest[: width * total].reshape(width, total)
    return edges, unzigzag(changes).reshape(-1, lag).cumsum(axis=0).ravel()[:total]


class _Spans:
    """Where each histogram's edges are among those of the block."""

    def __init__(self, records: Records) -> None:
        _check(records["bins"].min(initial=0) >= 0)
        has = records["bins"] > 0
        self.bins = records["bins"][has].astype(np.intp)
        self._lows, self._highs = records["min"][has], records["max"][has]
        self._lasts = np.cumsum(self.bins + 1) - 1
        self._firsts = self._lasts - self.bins

    def stored(self, shapes: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Marks the edges that cannot be computed."""
        stored = np.asarray(shapes == _LISTED).repeat(self.bins + 1)
        stored[self._firsts[shapes & _LOWER_TAIL > 0] + 1] = True
        stored[self._lasts[shapes & _UPPER_TAIL > 0] - 1] = True
        return stored

    def compute(
        self, edges: Edges, chosen: NDArray[np.bool_], shape: int
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp], Edges]]:
        """For the ``chosen`` histograms of each size, yields their indexes, the indexes of their
        edges, and the edges that ``shape`` gives. It reads only the ``edges`` that are stored."""
        lower, upper = int(shape & _LOWER_TAIL > 0), int(shape & _UPPER_TAIL > 0)
        for bins in set(self.bins[chosen].tolist()):
            if shape == _EVEN or bins > 2:
                rows = np.flatnonzero(chosen & (self.bins == bins))
                places = self._firsts[rows, None] + np.arange(bins + 1)
                lows, highs = self._lows[rows], self._highs[rows]
                first = edges[places[:, 1]] if lower else lows
                last = edges[places[:, -2]] if upper else highs
                with np.errstate(all="ignore"):
                    even = even_edge_rows(first, last, bins - lower - upper)
                parts = [lows[:, None]] * lower + [even] + [highs[:, None]] * upper
                yield rows, places, np.hstack(parts) if shape else even


def _differences(counts: Words, lag: int) -> Words:
    changes = counts.copy()
    changes[lag:] -= counts[:-lag]
    return changes


def _planes(words: Edges | Words) -> NDArray[np.uint8]:
    return words.view(np.uint8).reshape(-1, 8).T


def _check(sound: object) -> None:
    if not sound:
        raise ValueError("a block's histograms do not fit its tensors")
