"""Holds resumes, rollbacks and forks against a plain list that is cut and copied."""

import random
from contextlib import closing

import pytest

from tests.support.reports import Writer, new_id
from trainmon.reports.lifecycle import ForkPoint, LoopReport
from trainmon.reports.media import TextReport
from trainmon.storage.series import writer
from trainmon.storage.store import Store
from trainmon.storage.views import SeriesQuery, StatisticQuery, TensorQuery

METRICS = ("loss", "sparse", "by_epoch", "by_tokens")


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_POINTS", 16)


class Training:
    """A made-up run. ``log`` has what should be shown, as (name, step, value) in order of time."""

    def __init__(self, world, parent=None, step=0):
        self.world, self.id, self.step, self.log = world, new_id(), step, []
        self.fork = parent and ForkPoint(run=parent.id, step=step, found=True)
        self.first_step = step
        self.inherited = {k: v for k, v in parent.shown().items() if k[1] < step} if parent else {}
        self.attempt()

    def shown(self):
        return self.inherited | {(name, step): value for name, step, value in self.log}

    def attempt(self):
        self.writer = Writer(self.id, now=self.world.now)
        self.reports = [self.writer.start(fork_from=self.fork, found_earlier=bool(self.log))]
        self.world.journals.append(self.reports)
        self.world.now = self.writer.now

    def train(self, first, count):
        rng, out = self.world.rng, self.writer
        passed = (
            at for at, (name, step, _) in enumerate(self.log) if name == "loss" and step >= first
        )
        del self.log[next(passed, len(self.log)) :]
        out.now = self.world.now
        self.reports.append(LoopReport(**out.envelope, time=out.tick(), step=first))
        for step in range(first, first + count):
            events = [("loss", step)]
            events += [("sparse", step), ("text", step), ("w", step)] if rng.random() < 0.2 else []
            events += [("by_epoch", step // 10), ("by_tokens", step * 50)] if step % 4 == 0 else []
            for name, at in events:
                value = rng.random()
                self.log.append((name, at, value))
                if name == "text":
                    fields = {"name": name, "step": at, "text": repr(value), "time": out.tick()}
                    self.reports.append(TextReport(**out.envelope, **fields))
                elif name == "w":
                    self.reports.append(out.sample(at, **{self.id: 0, "w": value}))
                else:
                    self.reports.append(out.points([at], **{name: value}))
        self.step, self.world.now = first + count, out.now + 1


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now, self.journals = 1000.0, []
        self.runs = [Training(self)]
        self.runs[0].train(0, 60)
        for _ in range(7):
            run, choice = rng.choice(self.runs), rng.random()
            if choice < 0.4:
                self.runs.append(run := Training(self, run, rng.randint(1, run.step)))
                run.train(run.step, rng.randint(1, 30))
                continue
            if choice < 0.7:
                run.attempt()
            run.train(rng.randint(run.first_step, run.step), rng.randint(1, 30))

    def deliver(self, post):
        while journals := [reports for reports in self.journals if reports]:
            reports, count = self.rng.choice(journals), self.rng.choice([1, 10, 40, 200])
            post(*reports[:count])
            del reports[:count]


def check(store, run):
    shown = run.shown()

    def expected(wanted):
        return sorted((step, value) for (name, step), value in shown.items() if name == wanted)

    listed = {metric.name: metric for metric in store.series.list(run.id).metrics if metric.count}
    assert listed.keys() == {name for name in METRICS if expected(name)}
    for name, metric in listed.items():
        points, values = expected(name), [value for _, value in expected(name)]
        for most in (None, 1000):
            series = store.series.read(run.id, SeriesQuery(name=name, points=most))
            assert list(zip(series.steps, series.values, strict=True)) == points, name
        few = store.series.read(run.id, SeriesQuery(name=name, points=6))
        assert {min(values), max(values), values[0], values[-1]} <= set(few.values) <= set(values)
        assert (metric.count, metric.min, metric.max) == (len(values), min(values), max(values))
        assert (metric.first_step, (metric.last_step, metric.last)) == (points[0][0], points[-1])
    texts = store.shown.list(run.id, TextReport, "text", 0)
    found = [
        (each.step, float(store.shown.get(run.id, TextReport, each.id).text)) for each in texts
    ]
    assert found == expected("text")
    if expected("w"):
        query = TensorQuery(kind="parameters", name="w")
        history, histograms = (
            store.tensors.history(run.id, query),
            store.tensors.histograms(run.id, query),
        )
        assert list(zip(history.steps, history.mean, strict=True)) == expected("w")
        assert [edges[0] for edges in histograms.edges] == history.mean
        grid = store.tensors.grid(run.id, StatisticQuery(kind="parameters", statistic="mean"))
        assert (grid.steps, grid.values[grid.names.index("w")]) == (history.steps, history.mean)


@pytest.mark.parametrize("seed", range(3))
def test_every_run_shows_its_own_history_in_any_order_of_arrival(store, post, tmp_path, seed):
    world = World(seed)
    world.deliver(post)
    with closing(Store(str(tmp_path / "restored.db"))) as restored:
        for run in world.runs:
            check(store, run)
            assert restored.transfer.restore(store.transfer.dump(run.id)).outcome == "restored"
            check(restored, run)
            restored.runs.delete(run.id)
    while store.upkeep.fold():
        pass
    world.rng.shuffle(world.runs)
    while world.runs:
        store.runs.delete(world.runs.pop().id)
        for run in world.runs:
            check(store, run)


def test_a_rollback_keeps_the_steps_that_share_a_microsecond_with_its_first(store, post):
    out = Writer()
    first, steps = out.start(), out.points(range(8), loss=1)
    loop = LoopReport(**out.envelope, time=first.time, step=0)
    steps.scalars[0].times[2:6] = [steps.scalars[0].times[2]] * 4
    back = LoopReport(**out.envelope, time=out.tick(), step=4)
    post(first, loop, steps, back, out.points([4], loss=2))
    shown = store.series.read(out.run, SeriesQuery(name="loss"))
    assert (shown.steps, shown.values) == ([0, 1, 2, 3, 4], [1, 1, 1, 1, 2])
