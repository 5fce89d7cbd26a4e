"""What it costs a trainer to log ten scalars."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.figures import Figure
from benchmarks.jobs.scalars import WARM_UP, rows
from benchmarks.peers import WITH_SCALARS

PAUSE = 0.002
LONG = 100
"""trainmon's tight loop is this much longer, so that its queue fills and back-pressure counts."""


def measure(bench: Bench) -> Iterator[Figure]:
    for loop, pause, longer in (("paced", PAUSE, 2), ("tight", 0, LONG)):
        steps = bench.size(1000, 5)
        # Sleeping and reading the clock cost something too.
        loop_alone = bench.run("scalars:ten", "null", steps=steps, pause=pause)
        peers = {
            name: bench.run("scalars:ten", tool, steps=steps, pause=pause)
            for name, tool in bench.among(WITH_SCALARS).items()
        }
        with bench.server() as server:
            folder = bench.folder("run")
            ours = bench.run("scalars:ten", server, folder, steps=steps * longer, pause=pause)
            server.expect(folder.name, next(iter(rows(1)[0])), WARM_UP + steps * longer)
        for key, cost, lead in (("thread", "training thread", 8), ("cpu", "all CPU", 2)):
            yield Figure(
                f"Log 10 scalars, {loop} loop: {cost}",
                (ours[key] - loop_alone[key]) * 1e6,
                "µs",
                lead=lead,
                peers={name: (peer[key] - loop_alone[key]) * 1e6 for name, peer in peers.items()},
            )
