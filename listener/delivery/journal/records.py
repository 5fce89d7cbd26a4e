"""The format of a journal's segment files.

A record is a marker, a CRC-32 of all that follows it, the record's number, the payload's length,
and the payload: one report, as JSON or packed. Integers are little-endian.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from trainmon.reports.packing import json_size

# A payload never has the byte FF, so a search for the next marker cannot stop inside one.
_MARKER = b"\xffTM\x01"
_HEAD = struct.Struct("<4sI")
_BODY = struct.Struct("<QI")
OVERHEAD = _HEAD.size + _BODY.size


class Record(NamedTuple):
    number: int
    payload: bytes


def first_records(records: list[Record], most: int, size: int) -> list[Record]:
    """At most ``most`` records and ``size`` bytes of JSON, but at least one if there is any."""
    for index, record in enumerate(records[:most]):
        size -= json_size(record.payload)
        if index and size < 0:
            return records[:index]
    return records[:most]


def encode(record: Record) -> bytes:
    body = _BODY.pack(record.number, len(record.payload)) + record.payload
    return _HEAD.pack(_MARKER, zlib.crc32(body)) + body


def scan(data: bytes) -> Iterator[tuple[Record, int]]:
    """Yields each whole record in ``data``, with the offset of its end. Skips anything else."""
    at = data.find(_MARKER)
    while 0 <= at <= len(data) - OVERHEAD:
        _, checksum = _HEAD.unpack_from(data, at)
        number, length = _BODY.unpack_from(data, at + _HEAD.size)
        end = at + OVERHEAD + length
        whole = end <= len(data) and data.find(b"\xff", at + OVERHEAD, end) < 0
        if whole and zlib.crc32(memoryview(data)[at + _HEAD.size : end]) == checksum:
            yield Record(number, data[at + OVERHEAD : end]), end
            at = data.find(_MARKER, end)
        else:
            at = data.find(_MARKER, at + 1)
