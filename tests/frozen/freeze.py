"""Writes the story in today's formats: ``python -m tests.frozen.freeze format-2``.

A release that changes a format adds a folder. One that has been released is never frozen again.
"""

import json
import lzma
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

from pydantic import TypeAdapter
from sqlalchemy import select

from tests.frozen.story import START, tell
from trainmon.app.exporting.archive import write_archive
from trainmon.listener.delivery.journal.stream import StreamInfo
from trainmon.listener.delivery.journal.writer import Journal
from trainmon.reports.batch import AnyReport, Batch
from trainmon.reports.packing import pack
from trainmon.storage.database import Database
from trainmon.storage.schema import metadata
from trainmon.storage.store import Store
from trainmon.storage.team.models import NewNote, NewView
from trainmon.storage.team.webhooks import Webhook
from trainmon.storage.views import RunChange, RunQuery

REPORT = TypeAdapter(AnyReport)


def freeze(folder):
    story = tell()
    kinds = {report["type"] for reports in story.streams.values() for report in reports}
    missing = REPORT.json_schema()["discriminator"]["mapping"].keys() - kinds
    assert not missing, f"the story has no report of the types {missing}"
    streams = {
        id: [REPORT.validate_json(json.dumps(report)) for report in reports]
        for id, reports in story.streams.items()
    }
    # Number 0 has been acknowledged, and must never be sent again.
    delivered = REPORT.validate_python({"type": "start", "run": "delivered", "time": START})
    for id, reports in streams.items():
        write_journal(folder / "journals", id, [delivered, *reports])
    story.expect("runs", {"runs": []}, id="delivered")

    *_, last = streams
    withheld = streams[last].pop()
    token = write_database(folder / "trainmon.db", streams, story)
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Store(shutil.copy(folder / "trainmon.db", scratch))) as store,
    ):
        store.ingest(Batch(reports=[withheld]))
        runs = store.runs.list(RunQuery()).runs
        (folder / "archive.zip").write_bytes(b"".join(write_archive(store, runs)))
    expected = {"token": token, "answers": story.answers, "unrouted": story.unrouted}
    (folder / "expected.json.xz").write_bytes(lzma.compress(json.dumps(expected).encode()))


def write_journal(folder, id, reports):
    journal = Journal(folder, StreamInfo(id=id, run=reports[-1].run, opened=START), 2**30)
    for report in reports:
        packs = report.type == "stats" and report.samples
        assert journal.append(pack(report) if packs else report.model_dump_json().encode())
    journal.acknowledge(1)
    journal.close()


def write_database(path, streams, story):
    """Returns a token's secret."""
    with closing(Store(str(path))) as store:
        for id, reports in streams.items():
            for number, report in enumerate(reports, 1):
                store.ingest(Batch(stream=id, first=number, reports=[report]))
        while store.upkeep.fold():
            pass
        store.upkeep.lease("sweep", "gone", 0)
        store.runs.change("long", RunChange(notes="The baseline."))
        store.runs.change("pinned", RunChange(baseline=True))
        story.expect("runs/long", {"notes": "The baseline."}, ("database", "archive"))
        add_team_data(store, story)
        store.ingest(Batch(reports=[REPORT.validate_python({"type": "start", "run": "gone"})]))
        store.runs.delete("gone")
        story.expect("runs/gone/resume", {"deleted": START}, ("database",))
        token = store.tokens.create("frozen", "write", ["frozen", "other"])
        store.tokens.open_session(token)
    with closing(Database(str(path))) as database, database.read() as connection:
        empty = [
            t.name
            for t in metadata.sorted_tables
            if not connection.scalar(select(t.select().exists()))
        ]
    assert not empty, f"the story leaves the tables {empty} empty"
    return token


def add_team_data(store, story):
    note = {"step": 2**40, "text": "Restarted on new nodes ✓"}
    store.notes.add("long", NewNote(**note), "änn")
    written = {"notes": [note | {"author": "änn", "time": START}]}
    story.expect("runs/long/notes", written, ("database", "archive"))
    view = {"project": "frozen", "page": "run", "name": "Größe", "note": "For all."}
    view |= {"query": "pin=odd%2F%C3%A9&logy=1", "default": True}
    store.saved_views.add(NewView(**view), "änn")
    story.expect("views", {"views": [view | {"author": "änn", "revision": 1}]}, ("database",))
    # This project has no runs, so nothing is ever posted.
    store.webhooks.set(Webhook(project="unused", url="https://hooks.invalid/secret"))


if __name__ == "__main__":
    (name,) = sys.argv[1:]
    with (
        tempfile.TemporaryDirectory() as draft,
        mock.patch("time.time", lambda: START),
        mock.patch("platform.node", lambda: "node.example"),
    ):
        freeze(Path(draft))
        target = Path(__file__).with_name(name)
        if (target / "expected.json.xz").exists():
            shutil.rmtree(target)
        shutil.copytree(draft, target).chmod(0o755)
