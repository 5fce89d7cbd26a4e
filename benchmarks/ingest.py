"""How fast one long series is stored, and how much disk it takes."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.clock import seconds
from benchmarks.data import load_series, opening, series_reports
from benchmarks.figures import Figure
from benchmarks.jobs.scalars import size_on_disk
from benchmarks.peers import WITH_SCALARS
from benchmarks.tools.base import SERIES
from tests.support.postgres import running_postgres
from trainmon.reports.batch import Batch

SMALL_BATCH = 10


def measure(bench: Bench) -> Iterator[Figure]:
    # Measure each directory after its server has stopped and emptied the write-ahead log.
    with bench.server() as server:
        load_series(server, "empty", 1)
    empty = size_on_disk(server.directory)
    yield from _logged(bench, empty)

    points = bench.size(40_000, 100)
    with bench.server() as server:
        load_series(server, "live", points, batch=SMALL_BATCH)
    per_point = (size_on_disk(server.directory) - empty) / points
    note = f"{points:,} points"
    yield Figure(f"Disk a point, in batches of {SMALL_BATCH}", per_point, "bytes", 8, note=note)

    yield _top_rate(bench, "SQLite", None)
    with running_postgres() as postgres:
        yield _top_rate(bench, "Postgres", postgres.new_database())


def _logged(bench: Bench, empty: int) -> Iterator[Figure]:
    rates, sizes, peer_points = {}, {}, bench.size(15_000, 100)
    for name, tool in bench.among(WITH_SCALARS).items():
        folder = bench.folder(tool)
        result = bench.run("scalars:series", tool, folder, points=peer_points)
        rates[name] = peer_points / result["seconds"]
        sizes[name] = (size_on_disk(folder) - result["empty"]) / peer_points

    points, folder = bench.size(500_000, 100), bench.folder("run")
    with bench.server() as server:
        result = bench.run("scalars:series", server, folder, points=points)
        server.expect(folder.name, SERIES, points)
    size = (size_on_disk(server.directory) - empty) / points
    note = f"{points:,} points; {peer_points:,} for a peer"
    rate = points / result["seconds"]
    yield Figure(
        "One series, from log until stored", rate, "points/s", lead=3, peers=rates, note=note
    )
    yield Figure("Disk a point, with its time", size, "bytes", at_most=8, peers=sizes, note=note)


def _top_rate(bench: Bench, name: str, database: str | None) -> Figure:
    points = bench.size(1_000_000, 100)
    bodies = [Batch(reports=[report]).model_dump_json() for report in series_reports("top", points)]
    with bench.server(database=database) as server:
        load_series(server, "warm-up", 100)
        server.post(*opening("top"))
        took = seconds(lambda: [server.send(body) for body in bodies])
        server.expect("top", SERIES, points)
    return Figure(f"The server's top rate on {name}", points / took, "points/s")
