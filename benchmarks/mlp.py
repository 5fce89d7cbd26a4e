"""The slowdown of a small, fast model, and a check of the method against a known cost."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.bench import Bench
from benchmarks.figures import Figure
from benchmarks.slowdown import Plan, proof, slowdown

TOLERANCE = 2.0
"""Percentage points: half of the target."""


def measure(bench: Bench) -> Iterator[Figure]:
    batch, pairs, warm_up = (2, 2, 1) if bench.quick else (128, 32, 16)
    plan = Plan("mlp", batch, pairs, warm_up, processes=bench.size(12, 2))
    # Steps 1,100 to 3,660. They hold a whole number of strides, and none of the first 1,000.
    long = (
        plan if bench.quick else replace(plan, pairs=256, warm_up=110, processes=bench.size(6, 2))
    )
    yield slowdown(bench, "Slowdown of an MLP", 4, long, peer_pairs=bench.size(16, 2))
    opening = "The same in its first 1,000 steps, which keep every figure"
    yield slowdown(replace(bench, peers=False), opening, None, plan, peer_pairs=0)
    for monitor, cost in (("no monitor", 0.0), ("a planted cost", 500e-6)):
        work = f"The method's own error, with {monitor}"
        yield proof(bench, work, TOLERANCE, replace(plan, warm_up=1, planted=cost))
