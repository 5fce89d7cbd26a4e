"""Holds tensor statistics against float64, with the self-test's own computation."""

from trainmon.selftest.reference import as_array, compare_statistics, expected_statistics

__all__ = ["as_array", "assert_statistics", "expected_statistics"]


def assert_statistics(found, values, rel=1e-5):
    compare_statistics("the tensor", found, values, rel)
