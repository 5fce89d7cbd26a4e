"""A block holds tensor statistics as arrays, with one record for each tensor and step.

The edges and counts of all its histograms are concatenated, in the order of the records.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trainmon.reports.stats import TensorSample, TensorStats
from trainmon.storage.codec import Records, join
from trainmon.storage.tensors import layout
from trainmon.storage.tensors.histograms import decode_histograms, encode_histograms

FIGURES = (layout.BASIC_FIELDS.names or ())[: (layout.BASIC_FIELDS.names or ()).index("ratio")]
"""The first fields of a record, which are plain copies of the fields of ``TensorStats``."""
_figures = attrgetter(*FIGURES)
_WORD = np.dtype("<i8")


@dataclass(frozen=True)
class Block:
    records: Records
    edges: NDArray[np.float64]
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, sample: TensorSample, positions: Mapping[str, int], **columns: Any) -> Self:
        """``positions`` numbers the sample's names. ``columns`` gives ``time`` and ``attempt``."""
        names = [tensor.name for tensor in sample.tensors]
        records = np.array([_record(tensor) for tensor in sample.tensors], layout.BASIC_FIELDS)
        if any(each.values for each in sample.extra):
            records, names = _with_extra(records, names, sample)
        records["position"], records["step"] = [positions[name] for name in names], sample.step
        for name, values in columns.items():
            records[name] = values
        histograms = [tensor.histogram for tensor in sample.tensors if tensor.histogram]
        return cls(
            records,
            np.fromiter(chain.from_iterable(h.edges for h in histograms), "<f8"),
            np.fromiter(chain.from_iterable(h.counts for h in histograms), _WORD),
        )

    @classmethod
    def decode(cls, stats: bytes, histograms: bytes | None = None) -> Self:
        """Undoes ``encode``. Raises ``ValueError`` if the bytes are damaged or too new."""
        records = layout.decode_records(stats)
        if histograms is None:
            records["bins"] = 0
            return cls(records, np.empty(0, "<f8"), np.empty(0, _WORD))
        return cls(records, *decode_histograms(records, histograms))

    @classmethod
    def join(cls, blocks: list[Self]) -> Self:
        """The blocks may differ in their extra statistics."""
        return cls(
            layout.join_records([block.records for block in blocks]),
            join([block.edges for block in blocks], np.dtype("<f8")),
            join([block.counts for block in blocks], _WORD),
        )

    def encode(self) -> dict[str, bytes]:
        """Returns the database columns ``stats`` and ``histograms``."""
        histograms = encode_histograms(self.records, self.edges, self.counts)
        return {"stats": layout.encode_records(self.records), "histograms": histograms}

    def take(self, indexes: NDArray[np.intp]) -> "Block":
        records = self.records.take(indexes)
        if not len(self.counts):
            return Block(records, self.edges, self.counts)
        edge_sizes, bins = self._sizes()
        return Block(
            records, self.edges[_ragged(edge_sizes, indexes)], self.counts[_ragged(bins, indexes)]
        )

    def split(self, at: NDArray[np.intp]) -> list["Block"]:
        """Splits the block before each record index in ``at``, which must be ascending."""
        edge_ends, bin_ends = (np.cumsum(sizes)[at - 1] for sizes in self._sizes())
        parts = np.split(self.records, at), np.split(self.edges, edge_ends)
        return [Block(*part) for part in zip(*parts, np.split(self.counts, bin_ends), strict=True)]

    def _sizes(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns each record's number of edges, and its number of counts."""
        bins = self.records["bins"].astype(np.int64)
        return bins + (bins > 0), bins


def _record(tensor: TensorStats) -> tuple[Any, ...]:
    ratio, histogram = tensor.ratio, tensor.histogram
    bins = (len(histogram.counts), histogram.sampled) if histogram else (0, False)
    return (*_figures(tensor), ratio or 0.0, ratio is not None, *bins, 0, 0, 0, 0)


def _with_extra(
    basic: Records, names: list[str], sample: TensorSample
) -> tuple[Records, list[str]]:
    """Adds the sample's extra statistics, and a record for each name that only they have."""
    extra = [each for each in sample.extra if each.values]
    measured = set(names)
    names = names + [name for name in sample.names() if name not in measured]
    dtype = layout.record_type(tuple(dict.fromkeys(each.name for each in extra)))
    rest = np.zeros(len(names) - len(basic), dtype)
    rest[layout.EXTRA_ONLY] = True
    records = layout.join_records([basic, rest])
    rows = {name: row for row, name in enumerate(names)}
    for each in extra:
        own = [rows[name] for name in each.values]
        records[layout.value_field(each.name)][own] = list(each.values.values())
        records[layout.flag_field(each.name)][own] = True
    return records, names


def _ragged(sizes: NDArray[np.int64], indexes: NDArray[np.intp]) -> NDArray[np.int64]:
    """Given concatenated rows of ``sizes``, returns the element indexes of rows ``indexes``."""
    starts, wanted = np.cumsum(sizes) - sizes, sizes[indexes]
    shifts = starts[indexes] - (np.cumsum(wanted) - wanted)
    return np.asarray(np.repeat(shifts, wanted) + np.arange(wanted.sum()), np.int64)
