"""The list of checks. It is apart from their code, which needs torch."""

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    function: str
    """As ``module:name``."""
    seconds: float = 120.0
    """After this long it is taken to hang."""


def _check(module: str, name: str, seconds: float = 120.0) -> Check:
    return Check(name, f"trainmon.selftest.checks.{module}:{name}", seconds)


MACHINE = _check("machine", "machine")
"""It comes before any others, and describes the device."""

# The slow ones come last, so that a deadline costs the fewest results.
CHECKS = (
    _check("measuring", "statistics"),
    _check("measuring", "vital_signs"),
    _check("measuring", "times"),
    _check("harmless", "no_synchronisation"),
    _check("harmless", "identical_weights"),
    _check("precision", "bfloat16"),
    _check("precision", "float16"),
    _check("precision", "float16_fused"),
    _check("harmless", "loader_workers"),
    _check("findings", "nan"),
    _check("findings", "audit"),
    _check("findings", "out_of_memory"),
    _check("machine", "nvml"),
    _check("compiling", "cuda_graphs"),
    _check("compiling", "compiled", 150),
    _check("compiling", "compiled_graphs"),
    _check("slowdown", "slowdown_eager", 150),
    _check("slowdown", "slowdown_compiled", 300),
)
