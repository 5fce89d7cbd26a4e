"""Lossless compression of NumPy record arrays.

Records are stored as byte planes: all first bytes, then all second bytes, and so on. This puts
similar bytes next to each other, which zstd compresses well.
"""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from trainmon.reports.limits import BLOCK_BYTES

Records = NDArray[Any]

# Times are whole microseconds; `attempt` is a key of the attempts table.
POINT = np.dtype([("step", "<i8"), ("time", "<i8"), ("value", "<f8"), ("attempt", "<i8")])

_RAW, _PLANES = b"\0", b"\1"
# Fewer points are stored raw: compression saves little, and they are soon folded anyway.
_FEW_POINTS = 24
# From this length on, each plane is its own zstd block, with its own entropy table.
_LONG_PLANE = 1024
_OWN_TABLE = 128


def join(pieces: list[Records], dtype: np.dtype[Any]) -> Records:
    """Concatenates. ``np.concatenate`` would spend microseconds per piece comparing fields."""
    return np.frombuffer(bytearray().join(np.ascontiguousarray(p).data for p in pieces), dtype)


class _Contexts(threading.local):
    """Making a context takes longer than compressing a small block, so each thread keeps one."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(1)


_contexts = _Contexts()


def compress(data: bytes) -> bytes:
    return _contexts.compressor.compress(data)


def pack(records: Records) -> bytes:
    """Compresses a one-dimensional array of any fixed-size dtype."""
    flat = np.ascontiguousarray(records).view(np.uint8)
    planes = np.ascontiguousarray(flat.reshape(-1, records.itemsize).T)
    if len(records) < _LONG_PLANE:
        return compress(planes.tobytes())
    stream = zstandard.ZstdCompressor(1).compressobj(planes.size)
    parts = [
        stream.compress(plane.data) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        for plane in planes
    ]
    return b"".join(parts) + stream.flush()


def unpack(blob: bytes, dtype: np.dtype[Any], fields: list[str] | None = None) -> Records:
    """Undoes ``pack``. With ``fields``, only those fields are decoded.

    Raises ``ValueError`` for bytes that ``pack`` cannot have made.
    """
    data = decompress(blob)
    if len(data) % dtype.itemsize:
        raise ValueError("a block is damaged: it ends within a record")
    planes = np.frombuffer(data, np.uint8).reshape(dtype.itemsize, -1)
    if fields is not None:
        assert dtype.fields is not None
        spans = [dtype.fields[name][:2] for name in fields]
        planes = planes[[at + byte for kind, at in spans for byte in range(kind.itemsize)]]
        dtype = np.dtype([(name, dtype[name]) for name in fields])
    return planes.T.copy().reshape(-1).view(dtype)


def compress_planes(head: bytes, planes: Iterable[NDArray[np.uint8]]) -> bytes:
    """Compresses ``head`` and the planes, which may differ in length, into one frame."""
    parts = [plane.tobytes() for plane in planes]
    if max(map(len, parts), default=0) < _OWN_TABLE:
        return zstandard.compress(b"".join((head, *parts)), 1)
    stream = zstandard.ZstdCompressor(1).compressobj(len(head) + sum(map(len, parts)))
    blocks = [
        stream.compress(part) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        for part in (head, *parts)
    ]
    return b"".join(blocks) + stream.flush()


def decompress(blob: bytes) -> bytes:
    """Raises ``ValueError`` for anything but a zstd frame of at most ``BLOCK_BYTES``."""
    try:
        # zstd allocates the size that the frame declares without checking it, so check it first.
        if not 0 <= zstandard.frame_content_size(blob) <= BLOCK_BYTES:
            raise ValueError(f"a block is damaged, or over {BLOCK_BYTES >> 20} MB")
        return zstandard.decompress(blob)
    except zstandard.ZstdError as error:
        raise ValueError(f"a block is damaged: {error}") from None


def encode_points(points: Records) -> bytes:
    """Steps and times are stored as differences, which are small."""
    if len(points) < _FEW_POINTS:
        return _RAW + points.tobytes()
    deltas = points.copy()
    for field in ("step", "time"):
        deltas[field][1:] = np.diff(points[field])
    return _PLANES + pack(deltas)


def decode_points(blob: bytes) -> Records:
    """Undoes ``encode_points``. Raises ``ValueError`` for bytes that it cannot have made."""
    if blob[:1] == _RAW:
        return np.frombuffer(blob, POINT, offset=1)
    points = unpack(blob[1:], POINT)
    for field in ("step", "time"):
        points[field] = np.cumsum(points[field])
    return points


def decode_pieces(blobs: Iterable[bytes]) -> Records:
    """Decodes blobs into one array. A raw one costs only a copy, which matters among tails."""
    parts = (
        blob[1:] if blob[:1] == _RAW else decode_points(blob).view(np.uint8).data for blob in blobs
    )
    return np.frombuffer(bytearray().join(parts), POINT)


def microseconds(seconds: float | list[float]) -> NDArray[np.int64]:
    return np.asarray(np.rint(np.multiply(seconds, 1e6)), np.int64)
