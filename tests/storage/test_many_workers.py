"""A batch's cost does not grow with the run's workers, and the short cuts change no answer."""

import math
import random
from statistics import median

import pytest
from sqlalchemy import event, select

from tests.support.reports import Writer, new_id
from trainmon.reports import metrics
from trainmon.reports.batch import Batch
from trainmon.reports.findings import MAIN_CHECKS, DiagnosisReport, Finding
from trainmon.reports.lifecycle import LoopReport
from trainmon.storage import recent
from trainmon.storage.attempts import roster
from trainmon.storage.attempts.rows import load_attempts, settle_run
from trainmon.storage.errors import ForbiddenError
from trainmon.storage.lookup import run_key
from trainmon.storage.schema import series
from trainmon.storage.series import bulk
from trainmon.storage.store import Store
from trainmon.storage.views import SeriesQuery


def test_a_step_reads_neither_the_other_workers_nor_its_own_old_points(store, post, monkeypatch):
    run = new_id()
    writers = [Writer(run, worker=rank) for rank in range(20)]
    post(*(each for own in writers for each in (own.start(), own.points([0], loss=1))))
    store.recent.workers(run)
    monkeypatch.setattr(roster, "load_attempts", None)
    monkeypatch.setattr(recent, "last_points", None)
    post(writers[7].points([1, 2], loss=[5, 6]), stream=run)
    assert store.runs.get(run).last_step == 2
    assert [own.last["loss"] for *_, own in store.recent.workers(run)] == [1] * 7 + [6] + [1] * 12


def test_batches_share_a_commit_and_a_copy_among_them_takes_no_effect(store):
    writer, commits = Writer(), []
    reports = [writer.points([step], loss=step) for step in range(4)]
    spans = [(0, 2), (0, 2), (1, 4)]
    event.listen(store._database.engine, "commit", commits.append)
    receipts = store.ingest_together(
        [Batch(stream=writer.run, first=low, reports=reports[low:high]) for low, high in spans]
    )
    assert ([receipt.next for receipt in receipts], len(commits)) == ([2, 2, 4], 1)
    query = SeriesQuery(name="loss", superseded=True)
    assert store.series.read(writer.run, query).steps == [0, 1, 2, 3]


def test_a_refused_batch_does_not_take_its_group_with_it(store):
    run = new_id()
    writers = [Writer(run, worker=rank) for rank in range(3)]
    batches = [
        Batch(stream=new_id(), reports=[writer.start(project=project)])
        for writer, project in zip(writers, ["ours", "theirs", "ours"], strict=True)
    ]
    writers[1].now = batches[1].reports[0].time = 5000.0
    first, second, third = store.within(["ours"]).ingest_together(batches)
    assert (first.next, type(second), third.next) == (1, ForbiddenError, 1)
    assert [state.worker for state in store.runs.workers(run)] == [0, 2]


@pytest.mark.parametrize("seed", range(3))
def test_the_run_and_its_recent_steps_are_right_whichever_server_stores(database, store, seed):
    rng, run, other = random.Random(seed), new_id(), Store(database)
    writers = {rank: Writer(run, worker=rank) for rank in range(3)}
    shown = {rank: {} for rank in writers}

    def loop(rank, step):
        own = writers[rank]
        shown[rank] = {at: value for at, value in shown[rank].items() if at < step}
        return LoopReport(**own.envelope, time=own.tick(), step=step, metric="loss")

    def steps(rank):
        first = max(shown[rank], default=-1) + 1
        values = [rng.choice([rng.random()] * 30 + [math.nan]) for _ in range(rng.choice([1, 30]))]
        shown[rank] |= dict(enumerate(values, first))
        span = range(first, first + len(values))
        return writers[rank].points(span, loss=values, **{metrics.STEP_TIME: values})

    for rank, writer in writers.items():
        store.ingest(Batch(reports=[writer.start(), loop(rank, 0), steps(rank)]))
    for _ in range(40):
        rank, event_ = rng.randrange(3), rng.random()
        reports = []
        if event_ < 0.1:
            writers[rank] = Writer(run, worker=rank, now=writers[rank].now + 1)
            reports.append(writers[rank].start())
        if event_ < 0.2:
            reports.append(loop(rank, rng.randrange(len(shown[rank]))))
        reports.append(steps(rank))
        if event_ > 0.9:
            reports.append(writers[rank].end(status=rng.choice(["failed", "finished"])))
        rng.choice([store, store, other]).ingest(Batch(reports=reports))

        for worker, _, last_step, found in store.recent.workers(run):
            values = list(shown[worker].values())
            finite = [value for value in values[-50:] if math.isfinite(value)]
            assert found.step_time == (median(finite) if finite else None)
            assert (str(found.last["loss"]), last_step) == (str(values[-1]), len(values) - 1)
            assert ("loss" in found.non_finite) == any(map(math.isnan, values))
        advanced = store.runs.get(run).model_dump_json(exclude={"revision"})
        with store._database.write() as connection:
            settle_run(connection, load_attempts(connection, run_key(connection, run)))
        assert store.runs.get(run).model_dump_json(exclude={"revision"}) == advanced
    other.close()


def diagnosis(writer, health):
    """A worker's own report of that health."""
    place = {"id": "a", "code": "diverging", "step": 0, "last_step": 0}
    sick = health in ("warning", "error")
    found = [Finding(severity=health, message="m", **place)] if sick else []
    checked = [] if health == "unchecked" else list(MAIN_CHECKS)
    return DiagnosisReport(**writer.envelope, time=writer.tick(), findings=found, checked=checked)


def test_a_run_has_its_worst_workers_health_and_a_hidden_change_reads_no_other(
    store, post, monkeypatch
):
    rng, run, order = random.Random(0), new_id(), ["error", "warning", "healthy", "unchecked"]
    writers, healths = [Writer(run, worker=rank) for rank in range(3)], ["unchecked"] * 3
    post(*(writer.start() for writer in writers))
    for _ in range(150):
        rank = rng.randrange(3)
        healths[rank] = rng.choice(order)
        post(diagnosis(writers[rank], healths[rank]))
        assert store.runs.get(run).health == min(healths, key=order.index)
    post(diagnosis(writers[0], "error"), diagnosis(writers[1], "unchecked"))
    monkeypatch.setattr(roster, "load_attempts", None)
    post(diagnosis(writers[1], "healthy"))
    assert store.runs.get(run).health == "error"


def test_ranks_with_equally_many_series_do_not_fold_them_all_at_once(store, post):
    run = new_id()
    writers = [Writer(run, worker=rank) for rank in range(32)]
    post(*(own.points([0], **{f"m{at}": 1 for at in range(32)}) for own in writers))
    folded = []
    for step in range(1, 48):
        post(*(own.points([step], m0=step) for own in writers))
        with store._database.read() as connection:
            own = select(series.c.tails).filter_by(run=run_key(connection, run), name="m0")
            folded.append(connection.scalars(own).all().count(0))
    assert sum(folded) >= 32
    assert max(folded) <= 8


def test_more_series_than_one_query_takes_are_all_read(store, post, monkeypatch):
    monkeypatch.setattr(bulk, "_SERIES_A_QUERY", 3)
    run = new_id()
    post(*(Writer(run, worker=rank).points([0, 1], loss=[9, rank]) for rank in range(10)))
    assert [own.last["loss"] for *_, own in store.recent.workers(run)] == list(range(10))
