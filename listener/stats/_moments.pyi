from typing import Any

from numpy.typing import NDArray

def summarize(
    values: NDArray[Any], centre: float, /
) -> tuple[float, float, int, int, float, float, float]:
    """For contiguous, aligned float32 values: the lowest, the highest, how many are positive and
    negative, and the sums of ``x - centre``, ``|x|`` and ``(x - centre)²``."""

def count_evenly(values: NDArray[Any], edges: list[float], /) -> list[int]:
    """For contiguous, aligned float32 values: how many finite ones are in each of the even bins.

    The edges must span at least a billionth of their own magnitude, which is under 1e30.
    """
