"""The packed form of a report with tensor samples. It unpacks to the report's own JSON.

A packed payload is the byte 1 and a zstd frame, in which FE is written as FE 00, and FF as FE 01.
The frame holds these parts, and integers are little-endian:

1. The lengths of the next three parts, in 32 bits each.
2. The report as JSON, with each tensor replaced by its name and its shard.
3. A ``_TENSOR`` for each tensor, as byte planes.
4. The counts of all histograms, in 64 bits each, as byte planes.
5. The edges that cannot be computed from the others, as float64.

In the body of a request, a packed payload stands between two bytes FF, in place of its JSON.
"""

import struct
from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np
import zstandard
from pydantic_core import from_json, to_json

from trainmon.reports.edges import even_edges
from trainmon.reports.stats import StatsReport, TensorStats

_PACKED = b"\1"
_FENCE = b"\xff"
# This bounds the memory for unpacking. A listener's usual report takes a tenth of it.
_MOST_CONTENT = 256 << 10
_JSON_A_BYTE = 4
_LENGTHS = struct.Struct("<3I")
# The `_figures`, the ratio, whether they are estimates, the number of bins, and the flags.
_TENSOR = struct.Struct("<6d5qd?HB")
_figures = attrgetter(
    *("mean", "std", "mean_magnitude", "l2", "min", "max"),
    *("positive", "negative", "zero", "nan", "inf"),
)
_HAS_RATIO, _SAMPLED = 1, 2
# Even bins go from the minimum to the maximum. Or there is one more bin for a tail, and then the
# edge between them is listed. Any other edges are all listed.
_LOWER_TAIL, _UPPER_TAIL, _LISTED = 4, 8, 16
_TAILS = _LOWER_TAIL | _UPPER_TAIL, _LOWER_TAIL, _UPPER_TAIL


def pack(report: StatsReport) -> bytes:
    """The result has no byte FF. It is plain JSON if the report is too large to be packed."""
    rows, counts, listed, samples = [], array("q"), list[float](), []
    for sample in report.samples:
        for tensor in sample.tensors:
            rows.append(_pack_tensor(tensor, counts, listed))
        names = [(each.name, each.shard) if each.shard else each.name for each in sample.tensors]
        extra = {"extra": sample.extra} if sample.extra else {}
        samples.append({"step": sample.step, "kind": sample.kind, "tensors": names, **extra})
    parts = (
        to_json(vars(report) | {"samples": samples}, inf_nan_mode="strings"),
        _transposed(b"".join(rows), len(rows), _TENSOR.size),
        _transposed(np.asarray(counts, "<i8").tobytes(), len(counts), 8),
    )
    edges = struct.pack(f"<{len(listed)}d", *listed)
    content = b"".join((_LENGTHS.pack(*map(len, parts)), *parts, edges))
    if len(content) > _MOST_CONTENT:
        return report.model_dump_json().encode()
    frame = zstandard.compress(content, 1)
    return _PACKED + frame.replace(b"\xfe", b"\xfe\0").replace(b"\xff", b"\xfe\1")


def is_packed(payload: bytes) -> bool:
    return payload.startswith(_PACKED)


def json_size(payload: bytes) -> int:
    """The size of a payload's JSON. For a packed one, it is an estimate."""
    if payload.startswith(_PACKED):
        with suppress(zstandard.ZstdError):
            return _JSON_A_BYTE * max(zstandard.frame_content_size(_frame(payload[:64])), 0)
    return len(payload)


def unpack(payload: bytes) -> bytes:
    """Returns a payload's report as JSON. Raises ``ValueError`` if it is packed and damaged."""
    if not is_packed(payload):
        return payload
    frame = _frame(payload)
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= _MOST_CONTENT:
            raise ValueError("it is too large")
        return _to_json(zstandard.decompress(frame))
    except (zstandard.ZstdError, struct.error, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"a packed sample is damaged: {error}") from None


def fenced(payload: bytes) -> bytes:
    """Returns a payload as it stands in the body of a request."""
    return b"".join((_FENCE, payload, _FENCE)) if is_packed(payload) else payload


def has_packed(body: bytes) -> bool:
    return _FENCE + _PACKED in body


def unpack_body(body: bytes) -> Iterator[bytes]:
    """Yields the pieces of a body's JSON. Raises ``ValueError`` if a packed payload is damaged."""
    at = 0
    while (start := body.find(_FENCE + _PACKED, at)) >= 0:
        if (end := body.find(_FENCE, start + 1)) < 0:
            raise ValueError("a packed sample is damaged: it has no end")
        yield body[at:start]
        yield unpack(body[start + 1 : end])
        at = end + 1
    yield body[at:]


def _frame(payload: bytes) -> bytes:
    return payload[1:].replace(b"\xfe\1", b"\xff").replace(b"\xfe\0", b"\xfe")


def _pack_tensor(tensor: TensorStats, counts: "array[int]", listed: list[float]) -> bytes:
    """Adds the tensor's histogram to ``counts`` and ``listed``, and returns the rest."""
    bins, flags = 0, _HAS_RATIO * (tensor.ratio is not None)
    if histogram := tensor.histogram:
        bins, edges = len(histogram.counts), histogram.edges
        counts.fromlist(histogram.counts)
        flags |= _SAMPLED * histogram.sampled
        if edges != even_edges(tensor.min, tensor.max, bins):
            flags |= _list_edges(tensor.min, tensor.max, edges, listed)
    ratio = tensor.ratio if flags & _HAS_RATIO else 0.0
    return _TENSOR.pack(*_figures(tensor), ratio, tensor.estimate, bins, flags)


def _list_edges(low: float, high: float, edges: list[float], listed: list[float]) -> int:
    """Adds to ``listed`` what ``_edges`` needs, and returns the flags for it."""
    for tails in _TAILS if len(edges) > 3 else ():
        ends = [edges[1]] * bool(tails & _LOWER_TAIL) + [edges[-2]] * bool(tails & _UPPER_TAIL)
        if _edges(low, high, len(edges) - 1, tails, iter(ends)) == edges:
            listed += ends
            return tails
    listed += edges
    return _LISTED


def _edges(low: float, high: float, bins: int, flags: int, listed: Iterator[float]) -> list[float]:
    if flags & _LISTED:
        return list(islice(listed, bins + 1))
    if not flags & (_LOWER_TAIL | _UPPER_TAIL):
        return even_edges(low, high, bins)
    lower, upper = [low] * bool(flags & _LOWER_TAIL), [high] * bool(flags & _UPPER_TAIL)
    first, last = next(listed, low) if lower else low, next(listed, high) if upper else high
    return [*lower, *even_edges(first, last, bins - len(lower + upper)), *upper]


def _to_json(content: bytes) -> bytes:
    parts, at = [], _LENGTHS.size
    for length in _LENGTHS.unpack_from(content):
        parts.append(content[at : at + length])
        at += length
    report = from_json(parts[0])
    rows = _TENSOR.iter_unpack(_transposed(parts[1], _TENSOR.size, len(parts[1]) // _TENSOR.size))
    counts = np.frombuffer(_transposed(parts[2], 8, len(parts[2]) // 8), "<i8").tolist()
    listed = iter(np.frombuffer(content, "<f8", offset=at).tolist())
    names = [name for sample in report["samples"] for name in sample["tensors"]]
    tensors = _tensors(names, rows, counts, listed)
    for sample in report["samples"]:
        sample["tensors"] = list(islice(tensors, len(sample["tensors"])))
    return to_json(report, inf_nan_mode="strings")


def _tensors(
    names: list[Any], rows: Iterator[tuple[Any, ...]], counts: list[int], listed: Iterator[float]
) -> Iterator[dict[str, object]]:
    at = 0
    for name, row in zip(names, rows, strict=True):
        name, shard = (name, None) if isinstance(name, str) else name
        ratio, estimate, bins, flags = row[11:]
        histogram = None
        if bins:
            if (at := at + bins) > len(counts):
                raise ValueError("it has too few counts")
            histogram = {
                "edges": _edges(row[4], row[5], bins, flags, listed),
                "counts": counts[at - bins : at],
                "sampled": bool(flags & _SAMPLED),
            }
        yield {
            "name": name,
            "mean": row[0],
            "std": row[1],
            "mean_magnitude": row[2],
            "l2": row[3],
            "min": row[4],
            "max": row[5],
            "positive": row[6],
            "negative": row[7],
            "zero": row[8],
            "nan": row[9],
            "inf": row[10],
            "ratio": ratio if flags & _HAS_RATIO else None,
            "estimate": estimate,
            "histogram": histogram,
            "shard": shard,
        }


def _transposed(data: bytes, rows: int, columns: int) -> bytes:
    return np.frombuffer(data, np.uint8).reshape(rows, columns).T.tobytes()
