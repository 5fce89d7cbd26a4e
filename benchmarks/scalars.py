"""What it costs a trainer to log ten scalars."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.figures import Figure
from benchmarks.jobs.scalars import WARM_UP, rows
from benchmarks.peers import WITH_SCALARS

PAUSE = 0.002
ROUNDS = 3
"""A shared machine's speed changes by half within seconds, so each tracker's best round counts."""
LONG = 100
"""trainmon's tight loop is this much longer, so that its queue fills and back-pressure counts."""


def measure(bench: Bench) -> Iterator[Figure]:
    for loop, pause, longer in (("paced", PAUSE, 2), ("tight", 0, LONG)):
        steps = bench.size(1000, 5)
        rounds = [_round(bench, steps, longer, pause) for _ in range(bench.size(ROUNDS, 1))]
        peers = {name: _best([each[name] for each in rounds]) for name in rounds[0]}
        ours, loop_alone = peers.pop("trainmon"), peers.pop("null")
        for key, cost, lead in (("thread", "training thread", 8), ("cpu", "all CPU", 2)):
            yield Figure(
                f"Log 10 scalars, {loop} loop: {cost}",
                (ours[key] - loop_alone[key]) * 1e6,
                "µs",
                lead=lead,
                peers={name: (peer[key] - loop_alone[key]) * 1e6 for name, peer in peers.items()},
            )


def _round(bench: Bench, steps: int, longer: int, pause: float) -> dict[str, dict[str, float]]:
    found = {
        name: bench.run("scalars:ten", tool, steps=steps, pause=pause)
        for name, tool in bench.among(WITH_SCALARS).items()
    }
    # Sleeping and reading the clock cost something too.
    found["null"] = bench.run("scalars:ten", "null", steps=steps, pause=pause)
    with bench.server() as server:
        folder, own = bench.folder("run"), steps * longer
        found["trainmon"] = bench.run("scalars:ten", server, folder, steps=own, pause=pause)
        server.expect(folder.name, next(iter(rows(1)[0])), WARM_UP + own)
    return found


def _best(runs: list[dict[str, float]]) -> dict[str, float]:
    return {key: min(run[key] for run in runs) for key in runs[0]}
