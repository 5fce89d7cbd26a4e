"""The disk's side of the budget: samples become rarer as a run grows old.

The stride doubles each time that samples could have filled another ``BYTES_A_STRIDE`` of the
database. So they grow with the logarithm of a run's length, and its start stays dense.
"""

from collections.abc import Iterable

from trainmon.reports.stats import TensorSample

BYTES_A_STRIDE = 128_000_000
_FIRST_STRIDE = 10
# What the store takes for a tensor, a bin and a value of an extra statistic, with its indexes.
_TENSOR_BYTES, _BIN_BYTES, _EXTRA_BYTES = 64, 1, 12


def stored_bytes(samples: Iterable[TensorSample]) -> int:
    """Estimates what one iteration's samples take in the database."""
    total = 0
    for sample in samples:
        bins = sum([len(each.histogram.counts) for each in sample.tensors if each.histogram])
        extra = sum(len(each.values) for each in sample.extra)
        total += _TENSOR_BYTES * len(sample.tensors) + _BIN_BYTES * bins + _EXTRA_BYTES * extra
    return total


def least_stride(iteration: int, sample_bytes: int) -> int:
    """The shortest stride that the disk allows. It is 10 times a power of two."""
    filled = iteration * sample_bytes // (_FIRST_STRIDE * BYTES_A_STRIDE)
    return _FIRST_STRIDE << (filled + 1).bit_length() - 1
