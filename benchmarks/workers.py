"""One run with many ranks, while someone looks at it and at a run of a few."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median

import numpy as np

from benchmarks.bench import Bench
from benchmarks.clock import seconds
from benchmarks.figures import Figure, amount, time_ratio
from benchmarks.live import KEEPING_UP
from benchmarks.ranks.script import RATE, Report, extend, record
from benchmarks.ranks.senders import Job
from benchmarks.server import Server
from trainmon.app.server import allow_many_connections

AGAINST_FEW = 5
"""How many times as long a view of all ranks may take as one of a few."""
_FEW = 16
_REFRESH_SECONDS = 2.0
"""As a page of a run with many workers does."""
_OPENING_SECONDS = 30


@dataclass
class View:
    work: str
    fetch: Callable[[Server, Job], object]
    times: dict[str, list[float]] = field(default_factory=dict)
    """By run."""


def measure(bench: Bench) -> Iterator[Figure]:
    recorded, period = (12, 4) if bench.quick else (100, 60)
    journals = record(bench.folder("journals"), recorded)
    with bench.server() as server:
        if bench.quick:
            yield from under_load(server, journals, period, 4, 8, opening=2)
        else:
            yield from under_load(server, journals, period, bench.size(1024, 4), 150)


def under_load(
    server: Server,
    journals: list[list[Report]],
    period: int,
    ranks: int,
    duration: float,
    opening: float = _OPENING_SECONDS,
) -> Iterator[Figure]:
    allow_many_connections()
    began, random = time.time() + 1, np.random.default_rng(0)
    first, others = (extend(reports, period, began, duration) for reports in journals)
    steps = 1 + max(entry.step or 0 for entry in (*first, *others))
    many, few = (
        Job(run, first, others, random.uniform(0.5, 0.6, (count, steps)))
        for run, count in (("many", ranks), ("few", min(_FEW, ranks)))
    )
    many.losses[-1, 1], many.losses[ranks // 2, 2] = math.nan, 9.0
    views = [
        View("The Workers view", _workers_tab),
        View("A chart of the mean and range", _mean),
        View("A chart of all workers", _all_workers),
    ]

    async def send() -> None:
        await asyncio.gather(many.send(server.url), few.send(server.url))

    start, stop = began + opening, began + duration
    with ThreadPoolExecutor(1) as pool:
        looking = pool.submit(_look, server, views, (many, few), start, stop)
        asyncio.run(send())
        cores = looking.result()
    _check(server, many)
    logged, due, stored = np.array(many.batches).T
    steady = (logged >= start) & (due < stop)
    ages, rate = stored - logged, steady.sum() / (stop - start)
    note = (
        f"a due batch waited {amount(max((stored - due)[steady]), 's')} at most; the server used "
        f"{cores:.0%} of a core for {rate:.0f} batches a second; "
        f"{amount(max(ages[logged < start]), 's')} while all ranks start at once"
    )
    work = f"{ranks:,} ranks at {RATE} steps a second: the oldest point not yet stored"
    yield Figure(work, max(ages[steady]), "s", at_most=KEEPING_UP, note=note)
    for view in views:
        large, small = (median(view.times[job.run][1:]) for job in (many, few))
        work = f"{view.work} at {ranks:,} ranks"
        figure = time_ratio(work, large, small, AGAINST_FEW, f"{len(few.losses)} ranks")
        opened = amount(view.times[many.run][0] * 1e3, "ms")
        yield replace(figure, note=f"{figure.note}; the first request takes {opened}")


def _workers_tab(server: Server, job: Job) -> None:
    """What the tab fetches whenever the run has changed."""
    server.fetch(f"runs/{job.run}/overview", worker=0)
    server.fetch(f"runs/{job.run}/workers/figures")


def _mean(server: Server, job: Job, **more: int) -> bytes:
    query = {"run": job.run, "series": "metric:loss", "all_workers": True, "combine": True}
    return server.fetch("curves", **query, points=1500, **more).content


def _all_workers(server: Server, job: Job) -> None:
    """As the page does it: a line for each of a few, or else the range and those that stand out."""
    if len(job.losses) > 64:
        _mean(server, job, outliers=7)
    else:
        server.fetch("curves", run=job.run, series="metric:loss", all_workers=True, points=500)


def _look(
    server: Server, views: list[View], jobs: tuple[Job, Job], start: float, stop: float
) -> float:
    """Refreshes the views of both runs in turn. Returns the server's share of a core."""
    time.sleep(max(start - time.time(), 0))
    cpu, turn = server.cpu_seconds(), 0
    with server.api.stream("GET", "live", params={"run": [job.run for job in jobs]}):
        while (now := time.time()) < stop or turn < 2:
            turn += 1
            for view in views:
                for job in jobs[:: (-1) ** turn]:
                    took = seconds(partial(view.fetch, server, job))
                    view.times.setdefault(job.run, []).append(took)
            time.sleep(max(now + _REFRESH_SECONDS - time.time(), 0))
    return (server.cpu_seconds() - cpu) / (time.time() - start)


def _check(server: Server, job: Job) -> None:
    """A figure counts only if every rank's loss is whole, and the chart shows the planted ones."""
    for rank, losses in enumerate(job.losses):
        steps = [each.step for each in (job.others if rank else job.first) if each.step is not None]
        stored = server.get(f"runs/{job.run}/series", name="loss", worker=rank)
        np.testing.assert_array_equal(stored["steps"], steps)
        np.testing.assert_array_equal(np.array(stored["values"], float), losses[steps])
    (curve,) = json.loads(_mean(server, job))["curves"]
    if max(curve["upper"]) != 9.0 or "NaN" not in curve["left_out"]:
        raise AssertionError("the chart does not show the spike and the NaN")
