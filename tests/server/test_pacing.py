import heapq
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.reports import Writer
from trainmon.app.http import pacing
from trainmon.storage.store import Store


def test_a_crowd_does_not_slow_the_run_whose_page_is_open(start_server):
    server = start_server()
    viewed, *others = (Writer() for _ in range(50))

    def pause(writer):
        return server.post(writer.points([0], loss=1), stream=writer.run)["pause"]

    assert pause(viewed) == 3.0
    with server.api.stream("GET", "live", params={"run": viewed.run}) as stream:
        events = stream.iter_bytes()
        next(events)
        assert min(map(pause, others)) == 3.0
        assert pause(viewed) == 0.3


@pytest.mark.parametrize(("senders", "round_"), [(80, 3.2), (500, 3.8)])
def test_senders_that_begin_together_come_to_take_turns(tmp_path, monkeypatch, senders, round_):
    store, now = Store(f"sqlite:///{tmp_path}/own.db"), 0.0
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: now))
    pacer, arrivals = pacing.Pacer(store.upkeep), []
    due = [(1.0, f"run{index:03}") for index in range(senders)]
    while now < 60:
        now, run = heapq.heappop(due)
        pause = pacer.pause(run, run, ended=False)
        assert 3.0 <= pause <= round_ + 1e-9
        heapq.heappush(due, (now + pause, run))
        arrivals.append(now)
    store.close()
    assert np.diff(arrivals[-2 * senders :]) == pytest.approx(round_ / senders, rel=0.01)


def test_the_run_list_quickens_every_run(start_server):
    server, writer = start_server(), Writer()
    assert server.post(writer.start(), stream=writer.run)["pause"] == 3.0
    with server.api.stream("GET", "live") as stream:
        events = stream.iter_bytes()
        next(events)
        assert server.post(writer.start(), stream=writer.run)["pause"] == 0.3


def test_marks_of_viewed_runs_add_up_and_run_out(database):
    store = Store(database)
    store.upkeep.lease("sweep", "someone", 600)
    store.upkeep.mark_viewed({"a", "b", ""}, 600)
    store.upkeep.mark_viewed({"b", "c"}, 600)
    store.upkeep.mark_viewed({"a"}, -1)
    assert store.upkeep.viewed() == {"", "b", "c"}
    store.close()
