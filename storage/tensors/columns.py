"""Lossless compression of a short table of 64-bit words, whose rows are much alike.

Each column becomes the differences between its rows. They lose the low zero bits that they all
have, so a float64 that holds a float32 costs no more than that. The result is one zstd frame of:

1. The number of rows, in 32 bits.
2. For each column a byte with the number of dropped bits, and then for each its width in bytes.
3. The first row.
4. Each column's zigzag-coded differences, as many byte planes as its width.
"""

import numpy as np
from numpy.typing import NDArray

from trainmon.reports.limits import BLOCK_BYTES
from trainmon.storage.codec import compress_planes, decompress

Words = NDArray[np.int64]

_WORD = np.dtype("<i8")
_BYTES = np.arange(8)
_LEAST_OF_WIDTH = np.uint64(1) << (8 * _BYTES).astype(np.uint64)


def zigzag(words: Words) -> Words:
    """Maps 0, -1, 1, -2, ... to 0, 1, 2, 3, ..., so that small numbers have no high bits."""
    return (words << 1) ^ (words >> 63)


def unzigzag(words: Words) -> Words:
    return (words.view(np.uint64) >> np.uint64(1)).view(_WORD) ^ -(words & 1)


def encode_columns(columns: Words) -> bytes:
    """``columns`` has one column of the table in each of its rows."""
    count = columns.shape[1]
    changes = np.subtract(columns[:, 1:], columns[:, :-1], order="C")
    bits = np.bitwise_or.reduce(changes, axis=1)
    shifts = np.maximum(np.frexp(bits & -bits)[1] - 1, 0)
    changes = zigzag(changes >> shifts[:, None])
    widths = _LEAST_OF_WIDTH.searchsorted(np.bitwise_or.reduce(changes, 1).view(np.uint64), "right")
    planes = changes.view(np.uint8).reshape(*changes.shape, 8).swapaxes(1, 2)
    head = count.to_bytes(4, "little"), bytes([*shifts.tolist(), *widths.tolist()])
    return compress_planes(
        b"".join((*head, columns[:, :1].tobytes())), planes[widths[:, None] > _BYTES]
    )


def decode_columns(blob: bytes, total: int, wanted: list[int]) -> Words:
    """Returns the ``wanted`` ones of ``total`` columns. Raises ``ValueError`` for damaged bytes."""
    data = np.frombuffer(decompress(blob), np.uint8)
    count = int.from_bytes(data[:4].tobytes(), "little")
    shifts, widths = data[4 : 4 + total], data[4 + total : 4 + 2 * total]
    start, stored = 4 + 2 * total + 8 * total * (count > 0), widths[:, None] > _BYTES
    planes = np.count_nonzero(stored)
    # Rows that are all alike take no room, so the size of the frame does not bound their number.
    if 8 * total * count > 2 * BLOCK_BYTES or len(data) != start + planes * max(count - 1, 0):
        raise ValueError(f"a block is damaged, or over {BLOCK_BYTES >> 20} MB")
    columns = np.zeros((len(wanted), count), _WORD)
    if count:
        own = (stored.cumsum().reshape(total, 8) - 1)[wanted][stored[wanted]]
        target = columns.view(np.uint8).reshape(len(wanted), count, 8).swapaxes(1, 2)
        target[stored[wanted], 1:] = data[start:].reshape(planes, count - 1)[own]
        columns = unzigzag(columns) << shifts[wanted, None]
        columns[:, 0] = data[4 + 2 * total : start].view(_WORD)[wanted]
    return columns.cumsum(axis=1)
