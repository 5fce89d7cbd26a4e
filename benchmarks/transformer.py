"""The slowdown of a transformer, and a check of the method against a known cost."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.bench import Bench
from benchmarks.figures import Figure
from benchmarks.slowdown import Plan, proof, slowdown

TOLERANCE = 1.0
"""In percentage points."""


def measure(bench: Bench) -> Iterator[Figure]:
    plan = Plan(
        "transformer",
        batch=1 if bench.quick else 16,
        # Steps 160 to 480, when the stride has settled. They hold a whole number of strides.
        pairs=bench.size(160, 3),
        warm_up=2 if bench.quick else 16,
        # Blocks are short because the machine's speed drifts. A sample falls in the first of the
        # two steps, so that the second includes the effect of its background work.
        block=2,
        every=40,
        quick_pairs=bench.size(100, 3),
    )
    yield slowdown(bench, "Slowdown of a transformer", 1.5, plan, peer_pairs=bench.size(12, 2))
    # Two strides of the planted monitor, on half the batch to save time.
    batch, pairs = max(plan.batch // 2, 1), bench.size(40, 3)
    short = replace(plan, batch=batch, pairs=pairs, warm_up=2, planted=0.005)
    yield proof(bench, "The method's own error there, with a planted cost", TOLERANCE, short)
