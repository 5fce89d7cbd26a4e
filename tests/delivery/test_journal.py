import os
import random
import threading
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import wait_for
from trainmon.listener.delivery.batch_sender import Backoff
from trainmon.listener.delivery.journal import records, writer
from trainmon.listener.delivery.journal.records import Record
from trainmon.listener.delivery.journal.stream import Stream, StreamInfo
from trainmon.listener.delivery.journal.writer import Journal

payloads = st.lists(
    st.text().map(lambda text: text.encode(errors="replace")), min_size=1, max_size=8
)


@given(payloads, st.data())
def test_damage_costs_only_the_record_that_it_hits(texts, data):
    written = [Record(*each) for each in enumerate(texts)]
    encoded = [bytearray(records.encode(record)) for record in written]
    assert [record for record, _ in records.scan(b"".join(encoded))] == written
    hit = data.draw(st.integers(0, len(written) - 1))
    at = data.draw(st.integers(0, len(encoded[hit]) - 1))
    if data.draw(st.booleans()):
        encoded[hit][at] ^= data.draw(st.integers(1, 255))
    else:
        del encoded[hit][at:]
    assert [record for record, _ in records.scan(b"".join(encoded))] == written[:hit] + written[
        hit + 1 :
    ]


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 200)
    return Journal(tmp_path, StreamInfo(id="s", run="r", opened=time.time()), limit=10_000)


def test_two_readers_beside_the_writer_miss_nothing_and_clean_up(journal):
    rng, seen = random.Random(0), {}
    journal.append(b"0")
    readers = [journal, Stream.open(journal.path)]
    for _ in range(400):
        if rng.random() < 0.6:
            journal.append(str(journal.count).encode())
        elif batch := (reader := rng.choice(readers)).read(rng.randint(1, 9), rng.randint(0, 20)):
            assert batch[0].number <= len(seen)
            if rng.random() < 0.8:
                seen.update(batch)
                reader.acknowledge(batch[-1].number + 1)
    other = readers[1]
    while batch := other.read(100, 1000):
        seen.update(batch)
        other.acknowledge(batch[-1].number + 1)
    assert seen == {number: str(number).encode() for number in range(journal.count)}
    assert len(list(journal.path.glob("*.log"))) == 1
    assert not other.remove_if_delivered()
    journal.close()
    assert other.remove_if_delivered()
    assert not journal.path.exists()


def test_a_hole_in_another_machines_live_journal_is_waited_for(journal):
    for payload in (b"0", b"1", b"2"):
        journal.append(payload)
    (segment,) = journal.path.glob("*.log")
    whole, size = segment.read_bytes(), records.OVERHEAD + 1
    segment.write_bytes(whole[:size] + bytes(size) + whole[2 * size :])
    reader = Stream.open(journal.path)
    reader.info.host = "another"
    assert reader.read(9, 99) == [(0, b"0")]
    reader.acknowledge(1)
    assert reader.read(9, 99) == []
    journal.close()
    assert reader.read(9, 99) == [(2, b"2")]


def test_backoff_is_capped_and_leaves_the_users_generator_alone():
    state, backoff = random.getstate(), Backoff()
    waits = [backoff.next() for _ in range(40)]
    assert waits[0] <= 0.1
    assert all(2.5 <= wait <= 5 for wait in waits[10:])
    assert len(set(waits)) == 40
    assert random.getstate() == state


def test_a_sync_reaches_segments_that_were_closed_since_and_their_names(journal, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    for _ in range(3):
        journal.append(b"x" * 200)
    journal.sync()
    segments = list(journal.path.glob("*.log"))
    assert len(segments) == 3
    assert {path.stat().st_ino for path in (*segments, journal.path, journal.path.parent)} <= synced


def fill(journal, count):
    """Appends records so large that each has a segment of its own."""
    for _ in range(count):
        journal.append(b"x" * 200)


def test_a_slow_sender_does_not_take_what_another_has_delivered_for_damage(journal, caplog):
    fill(journal, 9)
    slow = journal.read(2, 999)
    Stream.open(journal.path).acknowledge(7)
    journal.acknowledge(slow[-1].number + 1)  # This moves the cursor back.
    for reader in (journal, Stream.open(journal.path)):
        assert [record.number for record in reader.read(9, 999)] == [7, 8]
        assert reader.damaged == 0
    assert caplog.text == ""


def test_segments_that_another_sender_deletes_during_a_read_are_no_damage(journal, monkeypatch):
    fill(journal, 9)
    other, scan = Stream.open(journal.path), records.scan

    def scan_and_deliver(data):
        other.acknowledge(7)
        return scan(data)

    journal.acknowledge(1)
    monkeypatch.setattr(records, "scan", scan_and_deliver)
    assert [record.number for record in journal.read(9, 999)] == [1]
    journal.acknowledge(2)
    assert [record.number for record in journal.read(9, 999)] == [7, 8]
    assert journal.damaged == 0


def test_a_segment_that_nobody_has_delivered_is_reported_as_damage(journal, caplog):
    fill(journal, 5)
    Stream.open(journal.path).acknowledge(2)
    min(journal.path.glob("*.log")).unlink()
    assert [record.number for record in journal.read(9, 999)] == [3, 4]
    assert journal.damaged == 1
    assert "1 damaged record" in caplog.text


def test_a_thread_that_waits_for_the_journal_is_not_overtaken_by_a_borrower(journal, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 1 << 20)
    journal.append(b"first")
    borrower = SimpleNamespace(end=lambda: None)
    for count in range(1, 30):
        waiter = threading.Thread(target=journal.append, args=[b"next"])
        with journal._writing:
            waiter.start()
            wait_for(lambda: journal._writing.waiters)
        lent_at = journal.lend(borrower, lambda _: (borrower.number, 0, False))
        waiter.join()
        assert lent_at in (None, count + 1)
    assert journal.lend(borrower, lambda _: (borrower.number, 0, False)) == journal.count == 30
