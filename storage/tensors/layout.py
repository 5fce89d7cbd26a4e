"""The stored form of a block's records. Each block says which layout and statistics it has.

Layout 1 is a zstd frame of ``BASIC_FIELDS`` records with no header.

Layout 2 begins with the byte 2, then one byte for the number of extra statistics, then their
names, each after one byte for its length. A zstd frame of ``record_type(names)`` records follows.

Layout 3 is the only one that is written. It begins with the byte 3, and then has the same names.
The records follow as ``columns``, a 64-bit word for each field. Two of them are replaced:
``negative`` by the number of finite elements, and ``l2`` by how far its bits are from an estimate.

A new extra statistic needs no new layout. Any other change does, with the next first byte.
"""

import re
from functools import lru_cache
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from trainmon.reports import limits
from trainmon.reports.statistics import NAME_PATTERN
from trainmon.storage.codec import Records, join, unpack
from trainmon.storage.errors import NewerFormatError
from trainmon.storage.tensors.columns import Words, decode_columns, encode_columns

LAYOUT = 3

# Stored data has these fields in this order, so they are spelled out here and must not change.
BASIC_FIELDS = np.dtype(
    [
        *((name, "<f8") for name in ("mean", "std", "mean_magnitude", "l2", "min", "max")),
        *((name, "<i8") for name in ("positive", "negative", "zero", "nan", "inf")),
        ("estimate", "?"),
        ("ratio", "<f8"),
        ("has_ratio", "?"),
        ("bins", "<i2"),
        ("sampled", "?"),
        ("position", "<i4"),
        ("step", "<i8"),
        ("time", "<i8"),
        ("attempt", "<i8"),
    ]
)
EXTRA_ONLY = "extra_only"
"""The field that marks a record with no basic statistics, as of an attention layer's entropy."""

_NAME = re.compile(NAME_PATTERN)
_VALUE = "value_"
# The other fields that it takes to decode a field of layout 3.
_NEEDS = {"negative": ("positive", "zero"), "l2": ("mean", "std", "negative", "positive", "zero")}


def value_field(name: str) -> str:
    return _VALUE + name


def flag_field(name: str) -> str:
    """The field that says whether a record has a value for the extra statistic ``name``."""
    return "given_" + name


@lru_cache(maxsize=256)
def record_type(names: tuple[str, ...]) -> np.dtype[Any]:
    """The type of records with these extra statistics. A field that is all zero means "absent"."""
    if not names:
        return BASIC_FIELDS
    pairs = (((value_field(name), "<f8"), (flag_field(name), "?")) for name in names)
    return np.dtype([*BASIC_FIELDS.descr, (EXTRA_ONLY, "?"), *(f for two in pairs for f in two)])


def extra_names(records: Records) -> tuple[str, ...]:
    if records.itemsize == BASIC_FIELDS.itemsize:
        return ()
    fields = records.dtype.names or ()
    return tuple(field.removeprefix(_VALUE) for field in fields if field.startswith(_VALUE))


def has_basic(records: Records) -> NDArray[np.bool_]:
    """Marks the records that have the basic statistics."""
    if EXTRA_ONLY in (records.dtype.fields or ()):
        return np.asarray(~records[EXTRA_ONLY])
    return np.ones(len(records), bool)


def join_records(pieces: list[Records]) -> Records:
    """Concatenates records, which may differ in their extra statistics."""
    owned = [extra_names(piece) for piece in pieces]
    names = tuple(dict.fromkeys(name for own in owned for name in own))
    dtype = record_type(names)
    return join(
        [p if own == names else _widen(p, dtype) for p, own in zip(pieces, owned, strict=True)],
        dtype,
    )


def encode_records(records: Records) -> bytes:
    names = [name.encode() for name in extra_names(records)]
    header = [bytes((LAYOUT, len(names))), *(bytes((len(name),)) + name for name in names)]
    fields = records.dtype.names or ()
    words = records.astype(_as_words(records.dtype)).view("<i8").reshape(-1, len(fields)).T
    column = dict(zip(fields, words, strict=True))
    column["negative"] += column["positive"] + column["zero"]
    column["l2"] -= _estimated_l2(column)
    return b"".join((*header, encode_columns(words)))


def decode_records(blob: bytes, fields: list[str] | None = None) -> Records:
    """Decodes a block of any known layout. With ``fields``, decodes only those that it has.

    Raises ``NewerFormatError`` for a newer layout, and ``ValueError`` for damaged bytes.
    """
    names, start = _read_header(blob)
    dtype = record_type(names)
    if fields is not None:
        fields = [field for field in fields if field in (dtype.fields or ())]
    if not start or blob[0] < LAYOUT:
        return unpack(blob[start:], dtype, fields)
    return _decode_columns(blob[start:], dtype, fields)


def is_newer(blob: bytes) -> bool:
    """Whether a newer trainmon wrote this block, in a layout that this one cannot read."""
    return bool(blob) and LAYOUT < blob[0] < zstandard.FRAME_HEADER[0]


def _read_header(blob: bytes) -> tuple[tuple[str, ...], int]:
    """Returns the names of the extra statistics, and where the zstd frame begins."""
    if blob.startswith(zstandard.FRAME_HEADER):
        return (), 0
    if is_newer(blob):
        raise NewerFormatError(
            f"a newer trainmon stored these tensor statistics in layout {blob[0]}, and this one "
            f"reads layouts up to {LAYOUT}; upgrade trainmon"
        )
    try:
        names, at = [], 2
        for _ in range(blob[1]):
            names.append(blob[at + 1 : at + 1 + blob[at]].decode("ascii"))
            at += 1 + blob[at]
        valid = set(filter(_NAME.fullmatch, names))
        if blob[0] in (2, LAYOUT) and len(valid) == len(names) <= limits.STATISTICS:
            return tuple(names), at
    except (IndexError, UnicodeDecodeError):
        pass
    raise ValueError("a block is damaged: its header cannot be read")


@lru_cache(maxsize=256)
def _as_words(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([(n, "<f8" if dtype[n].kind == "f" else "<i8") for n in dtype.names or ()])


def _estimated_l2(column: dict[str, Words]) -> Words:
    """Returns the bits of a float64. ``negative`` must hold the number of finite elements."""
    mean, std = column["mean"].view("<f8"), column["std"].view("<f8")
    with np.errstate(all="ignore"):
        l2 = np.sqrt((mean * mean + std * std) * column["negative"])
        # Within these bounds every processor rounds alike, whatever it does with denormals.
        l2 = np.where((l2 > 1e-30) & (l2 < 1e30), l2, 0.0)
    return l2.astype("<f4").astype("<f8").view("<i8")


def _decode_columns(blob: bytes, dtype: np.dtype[Any], fields: list[str] | None) -> Records:
    stored = list(dtype.names or ())
    needed = stored
    if fields is not None:
        needed = list(dict.fromkeys([*fields, *(n for f in fields for n in _NEEDS.get(f, ()))]))
        dtype = np.dtype([(field, dtype[field]) for field in fields])
    words = decode_columns(blob, len(stored), [stored.index(field) for field in needed])
    column = dict(zip(needed, words, strict=True))
    if "l2" in column:
        column["l2"] += _estimated_l2(column)
    if "negative" in column:
        column["negative"] -= column["positive"] + column["zero"]
    rows = np.ascontiguousarray(words[: len(dtype.names or ())].T)
    return rows.reshape(-1).view(_as_words(dtype)).astype(dtype)


def _widen(records: Records, dtype: np.dtype[Any]) -> Records:
    wide = np.zeros(len(records), dtype)
    wide[list(records.dtype.names or ())] = records
    return wide
