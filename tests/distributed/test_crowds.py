"""Many ranks on a real server: their batches, and charts across them."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.support.reports import Writer, new_id
from trainmon.reports.batch import Batch
from trainmon.reports.stats import StatsReport


def mean_of(server, run, series="metric:loss", **more):
    return server.get("curves", run=run, series=series, all_workers=True, combine=True, **more)[
        "curves"
    ]


def test_ranks_that_all_send_at_once_and_twice_have_each_point_once(any_server):
    run = new_id()

    async def rank(client, worker):
        writer = Writer(run, worker=worker)
        reports = [writer.start(), *(writer.points([step], loss=worker) for step in range(2))]
        for number, report in enumerate(reports):
            body = Batch(stream=f"{run}{worker}", first=number, reports=[report]).model_dump_json()
            for reply in await asyncio.gather(
                *(client.post("reports", content=body) for _ in "ab")
            ):
                assert reply.json()["next"] == number + 1

    async def job():
        api = any_server.api
        async with httpx.AsyncClient(
            base_url=api.base_url, timeout=60, trust_env=False, limits=httpx.Limits()
        ) as client:
            await asyncio.gather(*(rank(client, worker) for worker in range(80)))

    # Once a test has used the browser, this thread has Playwright's event loop.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, job()).result()
    for worker in range(80):
        stored = any_server.points(run, "loss", worker=worker, superseded=True)
        assert stored == [(step, worker) for step in range(2)]


def smoothed(values, weight):
    total, share, found = 0.0, 0.0, []
    for value in values:
        if math.isfinite(value):
            total, share = weight * total + (1 - weight) * value, weight * share + 1 - weight
        found.append(total / share if math.isfinite(value) else value)
    return found


@pytest.mark.parametrize(("seed", "smoothing"), [(0, 0), (1, 0.9)])
def test_the_mean_and_range_follow_new_and_replaced_points(any_server, seed, smoothing):
    rng, run = np.random.default_rng(seed), new_id()
    writers, values = [Writer(run, worker=rank) for rank in range(5)], np.full((5, 600), np.nan)
    counts = [0] * 5
    for turn in range(12):
        for rank in rng.choice(5, 3, replace=False).tolist() if turn else range(5):
            back = 3 if counts[rank] > 3 and rng.random() < 0.15 else 0
            steps = range(counts[rank] - back, counts[rank] + int(rng.integers(1, 50)))
            values[rank, steps] = rng.normal(size=len(steps))
            if (turn, rank) == (0, 3):
                values[rank, 0] = np.inf
            counts[rank] = steps.stop
            any_server.post(writers[rank].points(steps, loss=values[rank, steps].tolist()))
        finite = np.where(np.isfinite(values), values, np.nan)
        smooth = np.array([smoothed(own, smoothing) for own in finite])
        for points in (1000, 20):
            (curve,) = mean_of(any_server, run, points=points, smoothing=smoothing)
            steps = curve["steps"]
            assert len(steps) <= points
            assert points < 1000 or steps == list(range(max(counts)))
            assert {np.nanargmax(finite) % 600, np.nanargmin(finite) % 600} <= set(steps)
            assert curve["values"] == pytest.approx(np.nanmean(finite[:, steps], axis=0))
            assert curve["lower"] == pytest.approx(np.nanmin(smooth[:, steps], axis=0))
            assert curve["upper"] == pytest.approx(np.nanmax(smooth[:, steps], axis=0))
            assert curve["left_out"] == ["Infinity"] + [None] * (len(steps) - 1)


def test_one_rank_of_a_crowd_shows_in_the_chart_and_gets_its_own_line(server):
    rng, run, reports = np.random.default_rng(0), new_id(), []
    losses = rng.uniform(1, 2, (70, 500))
    losses[11, 123], losses[22, 321], losses[33] = 50, np.nan, losses[33] + 0.5
    for rank, own in enumerate(losses):
        writer = Writer(run, worker=rank)
        # The last rank logs only every other step, and each takes its figures at its own time.
        steps = range(0, 500, 2 if rank == 69 else 1)
        system = {f"gpu/{rank % 8}/power": float(rank)}
        reports.append(writer.points(steps, loss=own[steps].tolist()))
        reports.append(StatsReport(**writer.envelope, time=2000 + rank / 10, system=system))
    server.post(*reports)
    mean, *lines = mean_of(server, run, points=30, outliers=4)
    assert mean["upper"][mean["steps"].index(123)] == 50
    assert mean["values"][mean["steps"].index(123)] == pytest.approx(losses[:69, 123].mean())
    assert mean["left_out"][mean["steps"].index(321)] == "NaN"
    assert {11, 22, 33} < {line["worker"] for line in lines}
    (power,) = mean_of(server, run, "system:gpu/*/power")
    assert (power["lower"], power["values"], power["upper"]) == ([0], [34.5], [69])
    every = server.get("curves", run=run, series="metric:loss", all_workers=True, points=10)
    assert [curve["worker"] for curve in every["curves"]] == list(range(70))
    server.api.delete(f"runs/{run}")  # The server would go on diagnosing its workers.
