import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import typer
from sqlalchemy import func, make_url, select

from tests.operating.parts import keep_sending, training
from tests.support.postgres import query
from tests.support.reports import Writer, extra
from trainmon.commands.access import CommandError
from trainmon.reports.batch import Batch
from trainmon.reports.lifecycle import ForkPoint, NoticeReport
from trainmon.storage import schema
from trainmon.storage.errors import IncompatibleError
from trainmon.storage.prune import Pruner, Selection
from trainmon.storage.store import Store
from trainmon.storage.tensors import thinning
from trainmon.storage.views import RunQuery, SeriesQuery, StatisticQuery, TensorQuery

DAY = 24 * 3600


@pytest.fixture
def store(database, monkeypatch):
    """It is TRAINMON_DB."""
    monkeypatch.setenv("TRAINMON_DB", database)
    with closing(Store(database)) as opened:
        yield opened


def add(store, run, project="p", days=0, status="finished", worker=0):
    writer = Writer(run, now=time.time() - days * DAY, worker=worker)
    reports = [writer.start(project=project), writer.points([0], a=1.0)]
    store.ingest(Batch(reports=reports + ([writer.end(status=status)] if status else [])))
    return writer


def left(store):
    return {run.id for run in store.runs.list(RunQuery()).runs}


def on_disk(url):
    """By the file system's count, or for Postgres by that of its catalog."""
    if url.startswith("sqlite"):
        file = Path(make_url(url).database)
        return sum(path.stat().st_size for path in file.parent.glob(f"{file.name}*"))
    return query(url, "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables")[0][0]


def test_only_what_is_chosen_and_not_running_goes(store, command):
    for run, project, days in (("old", "p", 31), ("new", "p", 29), ("other", "q", 31)):
        add(store, run, project, days)
    add(store, "third", "r")
    add(store, "running", days=31, status=None)
    add(store, "one-rank-left", days=31, status="failed")
    add(store, "one-rank-left", days=31, status=None, worker=1)
    everything = left(store)

    rehearsal = command("prune", "--older-than", "30d", "--project", "p", "--dry-run")
    assert "Would delete old (p, old)" in rehearsal and "Spared running" in rehearsal
    assert rehearsal.endswith("Would delete 1 run.\n")
    assert left(store) == everything

    command("prune", "--older-than", "720h", "--project", "p", "--no-compact")
    assert everything - left(store) == {"old"}
    command("prune", "--older-than", "4.2w", "--no-compact")
    assert everything - left(store) == {"old", "other"}
    command("prune", "--project", "p", "--project", "r", "--no-compact")
    assert left(store) == {"running", "one-rank-left"}


def test_a_run_that_resumes_after_it_was_listed_is_spared(store, database):
    add(store, "resumed", days=31)
    add(store, "resumed-and-ended", days=31)
    selection = Selection(before=time.time() - 30 * DAY)
    with closing(Pruner(database)) as pruner:
        listed = pruner.find(selection)
        add(store, "resumed", days=30.5, status=None)
        add(store, "resumed-and-ended")
        assert [pruner.delete(run.id, selection) for run in listed] == [False, False]
    assert len(left(store)) == 2


def test_a_pruned_run_leaves_no_row_and_no_old_journal_brings_it_back(store, command):
    writer, opened = Writer(), time.time() - 1
    notice = NoticeReport(**writer.envelope, message="m")
    twice = [writer.points([0], a=value) for value in (1.0, 2.0)]
    reports = [writer.start(project="p", tags=["t"]), *twice, writer.sample(0, w=1.0), notice]
    store.ingest(Batch(stream="s", opened=opened, reports=[*reports, writer.end(status="failed")]))
    store.upkeep.fold()
    command("prune", "--project", "p", "--no-compact")
    assert store.ingest(Batch(stream="s", first=6, reports=twice)).deleted
    with store._database.read() as connection:
        filled = {
            name
            for name, table in schema.metadata.tables.items()
            if connection.scalar(select(func.count()).select_from(table))
        }
    assert filled == {"streams", "deleted_runs"}


def test_the_space_comes_back_while_a_server_goes_on_storing(
    store, database, start_server, command
):
    noise = np.random.default_rng(0).random(8192).tolist()
    doomed, kept = Writer(), Writer()
    store.ingest(Batch(reports=[doomed.start(project="doomed"), kept.start(project="kept")]))
    # In turns, so that the free space is not just the end of the file.
    for first in range(0, 4 * len(noise), len(noise)):
        steps = range(first, first + len(noise))
        bulk = doomed.points(steps, **{f"m{index}": noise for index in range(40)})
        store.ingest(Batch(reports=[bulk, kept.points(steps, a=noise)]))
    store.ingest(Batch(reports=[doomed.end(), kept.end()]))
    server = start_server(db=database)
    with training(project="doomed") as listener:
        keep_sending(listener)
        before = on_disk(database)
        said = command("prune", "--project", "doomed")
        assert before > 10e6 and on_disk(database) < before / 4
        keep_sending(listener)
    assert "Deleted 1 run.\nThe database went from" in said
    assert server.points(listener.run_id, "loss", superseded=True) == listener.logged
    assert server.points(kept.run, "a") == list(enumerate(noise * 4))
    assert "Traceback" not in server.log.read_text()


def test_a_mistaken_prune_names_the_cause_and_creates_nothing(tmp_path, postgres, command):
    with pytest.raises(CommandError, match="--older-than, --project or both"):
        command("prune")
    for age in ("30", "-1d", "3m", "nand"):
        with pytest.raises(typer.BadParameter, match="such as 36h"):
            command("prune", f"--older-than={age}")
    with pytest.raises(IncompatibleError, match="no database at"):
        command("prune", "--project", "p", "--db", tmp_path / "mistyped.db")
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(IncompatibleError, match="empty, or older"):
        command("prune", "--project", "p", "--db", empty := postgres.new_database())
    assert query(empty, "SELECT * FROM pg_stat_user_tables") == []


def add_samples(store, run, days_by_step, project="p", status="finished", **start):
    """An attempt with two tensors, whose figures are the step. Returns its writer."""
    writer = Writer(run, now=time.time() - max(days_by_step.values()) * DAY - 1)
    store.ingest(Batch(reports=[writer.start(project=project, **start)]))
    for step, days in days_by_step.items():
        writer.now = max(writer.now, time.time() - days * DAY)
        sample = writer.sample(step, extra=[extra("x", a=step)], a=step, bb=step)
        store.ingest(Batch(reports=[sample, writer.points([step], loss=step)]))
    store.ingest(Batch(reports=[writer.end(status=status)] if status else []))
    return writer


def sampled(store, run):
    """The steps of a run's samples. Sample rows and tiles must agree on them."""
    grid = store.tensors.grid(run, StatisticQuery(kind="parameters", statistic="mean"))
    assert grid.values == [grid.steps] * 2
    for name in ("a", "bb"):
        query = TensorQuery(kind="parameters", name=name)
        assert store.tensors.history(run, query).mean == grid.steps
        assert [each[0] for each in store.tensors.histograms(run, query).edges] == grid.steps
    return grid.steps


def test_old_tensor_statistics_are_thinned_or_dropped_and_all_else_stays(
    store, command, monkeypatch
):
    monkeypatch.setattr(thinning, "_ROWS_A_PART", 2)
    steps = list(range(0, 1100, 10))
    ages = {step: 40 if step < 500 else 20 if step < 1050 else 1 for step in steps}
    add_samples(store, "old", ages)
    add_samples(store, "running", {0: 40, 10: 40}, status=None)
    add_samples(store, "other", {0: 40, 10: 40}, project="q")
    thin = "prune", "--project", "p", "--no-compact", "--keep-every", "200", "--tensors-older-than"

    rehearsal = command(*thin, "10d", "--dry-run")
    assert "Would delete 99 samples of old (p, old)" in rehearsal and "Spared running" in rehearsal
    assert sampled(store, "old") == steps

    revision = store.runs.get("old").revision
    assert "Deleted 99 samples of old" in command(*thin, "10d")
    assert sampled(store, "old") == [0, 200, 400, 600, 800, 1000, *steps[-5:]]
    assert store.runs.get("old").revision > revision
    assert "statistics of 0 runs" in command(*thin, "10d")
    assert sampled(store, "other") == [0, 10]

    assert "went from" in command("prune", "--tensors-older-than", "30d")
    assert sampled(store, "old") == [600, 800, 1000, *steps[-5:]]
    assert (sampled(store, "other"), sampled(store, "running")) == ([], [0, 10])
    history = store.tensors.history("old", TensorQuery(kind="parameters", name="a"))
    assert history.extra["x"].values == history.steps
    assert store.series.read("old", SeriesQuery(name="loss")).values == steps
    for run in ("old", "other"):
        lines, before = list(store.transfer.dump(run)), sampled(store, run)
        store.runs.delete(run)
        store.transfer.restore(lines)
        assert sampled(store, run) == before


def test_thinning_brings_no_superseded_sample_back(store, command):
    add_samples(store, "run", dict.fromkeys(range(0, 100, 10), 50))
    add_samples(store, "run", dict.fromkeys((35, 45, 55), 40))
    command("prune", "--tensors-older-than", "30d", "--keep-every", "20", "--no-compact")
    assert sampled(store, "run") == [0, 20, 35, 45]


@pytest.mark.parametrize("spared", ["fork", "leaf", None])
def test_a_fork_that_is_not_thinned_keeps_what_it_inherits(store, command, spared):
    add_samples(store, "parent", dict.fromkeys((0, 10, 20, 30), 50))
    for run, parent, step, days in (("fork", "parent", 30, 45), ("leaf", "fork", 40, 40)):
        point = ForkPoint(run=parent, step=step, found=True)
        add_samples(store, run, {step: days}, "q" if run == spared else "p", fork_from=point)
    command("prune", "--tensors-older-than", "30d", "--project", "p", "--no-compact")
    assert sampled(store, "parent") == []
    if spared:
        assert sampled(store, spared) == [0, 10, 20, 30, 40][: 4 + (spared == "leaf")]
    assert store.runs.lineage("fork").parent.name == "parent"
    with store._database.read() as connection:
        copied = connection.scalars(select(schema.runs.c.id).filter_by(fork_copied=True)).all()
    assert bool(copied) == bool(spared)


def test_thinning_stops_for_a_resume_and_is_finished_later(store, database, monkeypatch):
    add_samples(store, "run", dict.fromkeys(range(0, 400, 10), 50))
    plan = thinning.Thinning(before=time.time() - DAY, keep_every=100)
    writer, parts = Writer("run", now=time.time()), thinning.Thinner.parts

    def interrupted(thinner):
        for index, part in enumerate(parts(thinner)):
            if index == 1:
                store.ingest(Batch(reports=[writer.start()]))
            yield part

    with closing(Pruner(database)) as pruner:
        with monkeypatch.context() as patch:
            patch.setattr(thinning.Thinner, "parts", interrupted)
            assert not pruner.thin("run", Selection(), plan)
        untouched = store.tensors.history("run", TensorQuery(kind="parameters", name="bb"))
        assert len(untouched.steps) == 40
        store.ingest(Batch(reports=[writer.end()]))
        assert pruner.thin("run", Selection(), plan)
    assert sampled(store, "run") == [0, 100, 200, 300]


def test_keep_every_alone_deletes_nothing(store, command):
    add(store, "run")
    with pytest.raises(CommandError, match="--keep-every needs --tensors-older-than"):
        command("prune", "--project", "p", "--keep-every", "100")
    assert left(store) == {"run"}
