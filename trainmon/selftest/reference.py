"""Tensor statistics in float64. They share no code with the listener, whose results they judge."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmon.selftest.outcomes import require

TOLERANCE = 1e-5


def as_array(values: Any) -> NDArray[np.float64]:
    if hasattr(values, "detach"):
        values = values.detach().clone().cpu().to_dense()
        values = (values.abs() if values.is_complex() else values).double().numpy()
    return np.asarray(values, np.float64).ravel()


def expected_statistics(values: Any) -> dict[str, Any]:
    values = as_array(values)
    finite = values[np.isfinite(values)]
    # In units of the largest, so that squares of huge values stay finite.
    unit = 2.0 ** (np.frexp(np.abs(finite).max())[1] - 1) if np.any(finite) else 1.0
    scaled = finite / unit
    return {
        "mean": scaled.mean() * unit,
        "std": scaled.std() * unit,
        "mean_magnitude": np.abs(scaled).mean() * unit,
        "l2": np.sqrt(np.square(scaled).sum()) * unit,
        "min": finite.min(),
        "max": finite.max(),
        "positive": (finite > 0).sum(),
        "negative": (finite < 0).sum(),
        "zero": (finite == 0).sum(),
        "nan": np.isnan(values).sum(),
        "inf": np.isinf(values).sum(),
    }


def compare(
    what: str, found: float, expected: float, rel: float = TOLERANCE, floor: float = 0.0
) -> float:
    """Returns the relative error. A value under ``floor`` is judged on that scale."""
    if found == expected:
        return 0.0
    error, scale = abs(float(found) - float(expected)), max(abs(float(expected)), floor)
    require(error <= rel * scale < np.inf, f"{what} is {found}, and in float64 {expected}.")
    return error / scale


def compare_statistics(
    what: str, found: Mapping[str, Any], values: Any, rel: float = TOLERANCE
) -> float:
    """Returns the largest relative error. Counts must be exact."""
    expected, errors = expected_statistics(values), []
    for name, value in expected.items():
        # A mean near zero is a difference of large sums, and is judged on their scale.
        floor = {"mean": 0.1, "std": 1e-15 / rel}.get(name, 0) * float(expected["mean_magnitude"])
        allowed = 0 if isinstance(value, np.integer) else rel
        errors.append(compare(f"`{name}` of {what}", found[name], value, allowed, floor))
    return max(errors)
