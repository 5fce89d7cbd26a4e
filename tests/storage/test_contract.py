import math
import threading
import time

import pytest
from sqlalchemy import func, select

from tests.support.reports import Writer
from trainmon.app.jobs import diagnosing
from trainmon.reports.findings import DiagnosisReport
from trainmon.reports.lifecycle import ConfigReport
from trainmon.storage import schema
from trainmon.storage.errors import NotFoundError
from trainmon.storage.series.writer import SeriesWriter
from trainmon.storage.store import Store
from trainmon.storage.views import RunChange, RunQuery, SeriesQuery, StatisticQuery, TensorQuery


def points(store, run, name="a", **query):
    series = store.series.read(run, SeriesQuery(name=name, **query))
    return list(zip(series.steps, series.values, strict=True))


def test_overlapping_batches_take_effect_once(store, post):
    writer = Writer()
    reports = [writer.points([step], a=math.nan if step == 1 else step) for step in range(5)]
    assert post(*reports[:3], stream="s", first=0).next == 3
    assert post(*reports[:3], stream="s", first=0).next == 3
    assert post(*reports[1:], stream="s", first=1).next == 5
    assert post(*reports[:2], stream="s", first=0).next == 5
    assert [step for step, _ in points(store, writer.run, superseded=True)] == [0, 1, 2, 3, 4]


def test_racing_senders_and_a_folder_store_each_point_once(database, store, post):
    writer, other = Writer(), Store(database)
    reports = [writer.start(), *(writer.points([step], a=step) for step in range(80)), writer.end()]

    def send():
        for number, report in enumerate(reports):
            post(report, stream="s", first=number)
            other.upkeep.mark_lost(0)
            other.upkeep.fold()

    threads = [threading.Thread(target=send) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert points(store, writer.run, superseded=True) == [(step, step) for step in range(80)]


def test_a_failure_in_the_middle_of_a_fold_changes_nothing(store, post, monkeypatch):
    writer = Writer()
    post(writer.start(), writer.points(range(10), a=1.0), stream="s")
    big = writer.points(range(10, 9000), a=2.0)

    def fail(*_):
        """By now the fold has deleted the old chunks."""
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SeriesWriter, "_write", fail)
        with pytest.raises(KeyboardInterrupt):
            post(big, stream="s", first=2)
    assert points(store, writer.run) == [(step, 1.0) for step in range(10)]
    post(big, stream="s", first=2)
    assert len(points(store, writer.run)) == 9000


def test_tails_fold_so_that_rows_do_not_grow_with_batches(store, post):
    writer = Writer()
    for step in range(100):
        post(writer.points([step], a=step))
    post(writer.end())
    with store._database.read() as connection:
        assert connection.scalar(select(func.count()).select_from(schema.chunks)) <= 40
    while store.upkeep.fold():
        pass
    with store._database.read() as connection:
        assert connection.scalar(select(func.count()).select_from(schema.chunks)) == 1


def test_a_failed_run_is_folded_only_once_its_last_worker_stops(store, post):
    survivor = Writer()
    failing = Writer(survivor.run, worker=1)
    post(survivor.start(), failing.start(), failing.end(status="failed"))
    assert store.runs.get(survivor.run).status == "failed"
    for report in [*(survivor.sample(step, w=step) for step in range(10)), survivor.end()]:
        post(report)
        while store.upkeep.fold():
            pass
    with store._database.read() as connection:
        spans = connection.execute(select(schema.tiles.c.first_step, schema.tiles.c.last_step))
        assert spans.all() == [(0, 9)]


@pytest.mark.parametrize("most", [2, 3, 4])
def test_a_tiny_budget_keeps_the_ends_and_then_the_nan(store, post, most):
    writer = Writer()
    post(writer.points(range(6), a=[1, 9, math.nan, -9, 2, 3]))
    expected = {2: [0, 5], 3: [0, 2, 5], 4: [0, 1, 2, 5]}[most]
    assert [step for step, _ in points(store, writer.run, points=most)] == expected


def test_an_attempt_on_another_machine_beside_a_live_one_neither_rewinds_nor_ends(store, post):
    trainer = Writer()
    post(trainer.start(), trainer.points(range(10), a=1.0))
    evaluator = Writer(trainer.run, now=trainer.now + 1)
    post(evaluator.start(), evaluator.points([3], a=2.0), evaluator.end())
    trainer.now += 5
    post(trainer.points([10], a=1.0))
    assert points(store, trainer.run) == [(step, 2.0 if step == 3 else 1.0) for step in range(11)]
    assert store.runs.get(trainer.run).status == "running"


def test_an_old_journal_that_arrives_late_does_not_overrule_the_resume(store, post):
    old = Writer()
    new = Writer(old.run, now=2000)
    post(new.start(config={"lr": 2}), new.points([1], a=2.0), new.end())
    post(
        old.start(project="p", name="n", config={"lr": 1, "seed": 0}), old.points([0, 1, 2], a=1.0)
    )
    run = store.runs.get(old.run)
    assert (run.project, run.name, run.config) == ("p", "n", {"lr": 2, "seed": 0})
    assert (run.status, run.last_step) == ("finished", 1)
    assert points(store, old.run) == [(0, 1.0), (1, 2.0)]


def test_silence_turns_a_run_lost_and_speech_turns_it_back(store, post):
    writer = Writer()
    post(writer.start())
    store.upkeep.mark_lost(60)
    assert store.runs.get(writer.run).status == "running"
    store.upkeep.mark_lost(0)
    assert store.runs.get(writer.run).status == "lost"
    assert [alert.event for alert in store.alerts.due()] == ["lost"]
    post(writer.points([0], a=1))
    assert store.runs.get(writer.run).status == "running"


def test_a_deleted_run_stays_deleted_and_its_id_is_free(store, post):
    old, opened = Writer(), time.time() - 1
    post(old.start(), old.points([0], a=1.0), old.sample(0, w=1.0), stream="old", opened=opened)
    store.runs.delete(old.run)
    assert post(old.points([1], a=1.0), stream="old", first=3).deleted
    assert post(old.points([2], a=1.0), stream="unseen", opened=opened).deleted
    with pytest.raises(NotFoundError):
        store.runs.get(old.run)
    new, behind = Writer(old.run), time.time() - 3600
    post(new.start(), new.points([7], a=2.0), stream="new", opened=behind, sent=behind)
    post(old.points([3], a=1.0), stream="old", first=4)
    assert points(store, old.run, superseded=True) == [(7, 2.0)]
    assert store.tensors.names(old.run).parameters == []


def test_a_lease_has_one_holder(store):
    assert store.upkeep.lease("x", "a", 60)
    assert not store.upkeep.lease("x", "b", 60)
    assert store.upkeep.lease("x", "a", 0)
    assert store.upkeep.lease("x", "b", 60)


def test_tensor_queries_agree_before_and_after_folding_and_follow_a_resume(store, post):
    first = Writer()
    second = Writer(first.run, now=2000)
    post(first.start())
    for step in range(50):
        late = {"late": step + 0.5} if step >= 35 else {}
        post(first.sample(step, w=step), first.sample(step, bb=-step, **late))
    post(second.start(), *(second.sample(step, w=100 + step) for step in (40, 41)), second.end())
    means = [*range(40), 140, 141]
    for _ in range(2):
        query = TensorQuery(kind="parameters", name="w")
        history = store.tensors.history(first.run, query)
        assert (history.steps, history.mean) == (list(range(42)), means)
        assert history.ratio == [None] * 42
        everything = query.model_copy(update={"superseded": True})
        assert len(store.tensors.history(first.run, everything).steps) == 52
        late = store.tensors.histograms(
            first.run, TensorQuery(kind="parameters", name="late", stop=36)
        )
        assert late.steps == [35, 36]
        assert late.edges == [[step + 0.5 + at for at in range(5)] for step in (35, 36)]
        assert late.counts == [[0, 1, 2, 3]] * 2
        grid = store.tensors.grid(
            first.run, StatisticQuery(kind="parameters", statistic="l2", points=2)
        )
        assert (grid.names, grid.steps) == (["w", "bb", "late"], [0, 41])
        assert grid.values == [[0, 282], [0, None], [None, None]]
        while store.upkeep.fold():
            pass


def test_runs_are_filtered_sorted_and_paged(store, post):
    for index in range(5):
        writer = Writer(f"r{index}", now=1000 + index)
        config = {"opt": {"lr": 10.0**-index}, "kind": "ab"[index % 2], "flag": index == 1}
        post(
            writer.start(
                project="pq"[index > 3], name=f"Ünï {index}%", tags=[f"t{index % 2}"], config=config
            )
        )
        if index:
            post(writer.points([0, 1], loss=[index, 10 - index]))

    def ids(**query):
        return "".join(run.id[1] for run in store.runs.list(RunQuery(**query)).runs)

    assert ids() == "43210"
    assert ids(project="p", tag=["t0"]) == "20"
    assert ids(search="üNÏ 3%") == "3"
    assert ids(search="_") == ""
    assert ids(config=["opt.lr<0.01", "kind=b"]) == "3"
    assert ids(config=["opt.lr=1e-2"]) == ids(config=["opt.lr == 0.01"]) == "2"
    assert ids(config=["kind!=a", "flag=False"]) == "3"
    assert ids(sort="config:opt.lr") == "43210"
    assert (ids(sort="min:loss"), ids(sort="-min:loss"), ids(sort="last:loss")) == (
        "12340",
        "43210",
        "43210",
    )
    page = store.runs.list(RunQuery(limit=3, sort="name"))
    assert ids(limit=3, sort="name", cursor=page.next) == "34"
    post(ConfigReport(run="r0", config={"kind": "c"}))
    store.runs.change("r1", RunChange(archived=True, tags=["x"]))
    assert (ids(config=["kind=c"]), ids(), ids(archived=True, tag=["x"])) == ("0", "4320", "1")
    assert [(project.name, project.runs) for project in store.runs.projects()] == [
        ("p", 4),
        ("q", 1),
    ]


def test_a_diagnosis_that_arrives_during_a_replay_is_not_overwritten(store, post, monkeypatch):
    run = Writer("r")
    post(run.start(), run.points(range(3), loss=1.0))
    replay = diagnosing.diagnose

    def overtaken(*arguments):
        report = replay(*arguments)
        post(DiagnosisReport(**run.envelope, checked=["its_own"]))
        return report

    monkeypatch.setattr(diagnosing, "diagnose", overtaken)
    diagnosing.catch_up(store, "r")
    assert store.diagnoses.get("r").checked == ["its_own"]
