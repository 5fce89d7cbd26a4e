"""`trainmon sync` without a server, and what sending leaves in the program's log."""

import gc
import logging
import threading
import weakref

import httpx
from rich.progress import Progress

from tests.support.journals import journals, plain, sync, write_journal
from tests.support.reports import Writer
from trainmon import Client
from trainmon.listener.delivery import batch_sender
from trainmon.listener.delivery.transport import api_client
from trainmon.storage import store


def record_ingests(monkeypatch, events, describe):
    ingest = store.ingest

    def recording(database, recent, batches, *rest):
        events.extend(map(describe, batches))
        return ingest(database, recent, batches, *rest)

    monkeypatch.setattr(store, "ingest", recording)


def test_sync_without_a_server_stores_one_batch_for_each_move_of_the_bar(data_dir, monkeypatch):
    """A request that stores a whole journal times out if the journal is large."""
    monkeypatch.setattr(batch_sender, "_BATCH_RECORDS", 2)
    writer, events = Writer(), []
    journal = write_journal(data_dir, [plain(writer.points([n], loss=n)) for n in range(6)])
    size = journal.size()
    record_ingests(monkeypatch, events, lambda batch: f"from {batch.first}")
    monkeypatch.setattr(Progress, "advance", lambda _, task, amount: events.append(amount))
    assert sync(data_dir).exit_code == 0
    assert events[:6:2] == ["from 0", "from 2", "from 4"]
    assert all(size / 4 < amount < size / 3 for amount in events[1:6:2])
    assert sum(events[1:6:2]) + events[6] == size
    assert journals(data_dir) == []
    with Client() as client:
        assert client.run(writer.run).series("loss").values.tolist() == list(range(6))


def test_a_client_without_a_server_ingests_journals_where_no_timeout_applies(data_dir, monkeypatch):
    writer, threads = Writer(), []
    write_journal(data_dir, [plain(writer.start(name="offline"))])
    record_ingests(monkeypatch, threads, lambda _: threading.current_thread())
    with Client() as client:
        assert client.run(writer.run).name == "offline"
    assert threads == [threading.current_thread()]


def test_only_the_users_own_requests_are_logged(server, listen, caplog):
    def logged():
        return [each for each in caplog.records if each.name.startswith(("httpx", "httpcore"))]

    caplog.set_level(logging.DEBUG)
    with listen(run_id=Writer().run) as listener:
        listener.step(1.0)
        assert listener.flush(60)
    with Client(server.url) as client:
        assert client.run(listener.run_id).series("loss").values.tolist() == [1.0]
    assert logged() == []
    httpx.get(f"{server.url}/api/v1/health", trust_env=False, verify=False)
    assert {each.name.partition(".")[0] for each in logged()} == {"httpx", "httpcore"}


def test_a_sent_body_is_freed_without_the_garbage_collector(server):
    gc.disable()
    try:
        with api_client(server.url, None) as client:
            reply = client.post("reports", content=b'{"reports": []}')
        request = weakref.ref(reply.request)
        assert reply.raise_for_status().json()["next"] == 0
        del reply
        assert request() is None
    finally:
        gc.enable()
