"""Reports that are kept whole."""

import builtins
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter
from typing import Any, TypeVar

import zstandard
from sqlalchemy import ColumnElement, Connection, bindparam, func, select

from trainmon.reports.base import Document, Report
from trainmon.reports.findings import DiagnosisReport
from trainmon.reports.formats import parse_known
from trainmon.reports.provenance import ProvenanceReport
from trainmon.storage import contents
from trainmon.storage.at_once import AtOnce
from trainmon.storage.bulk import insert_rows, take_rows
from trainmon.storage.codec import compress
from trainmon.storage.database import Database
from trainmon.storage.errors import NotFoundError
from trainmon.storage.lookup import run_key
from trainmon.storage.schema import documents, name_hash
from trainmon.storage.views import DocumentInfo, DocumentName

R = TypeVar("R", bound=Report)
_c = documents.c
_COLUMNS = ("run", "worker", "type", "attempt", "name", "name_hash", "step", "time", "body")
_IDENTITY = ("run", "type", "worker", "name_hash", "attempt")
"""A document that replaces another has these in common with it."""
_OF_TYPE = AtOnce(
    select(_c.key, _c.body).where(_c.run == bindparam("run"), _c.type == bindparam("type"))
)
_INFO = select(_c.key.label("id"), _c.type, _c.name, _c.worker, _c.attempt, _c.step, _c.time)


def add_document(connection: Connection, run: int, report: Document | DiagnosisReport) -> None:
    name, step = name_and_step(report)
    row = run, report.worker, report.type, report.attempt, name, name_hash(name), step, report.time
    if not isinstance(report, Document) or report.replaces:
        same = {name: row[_COLUMNS.index(name)] for name in _IDENTITY}
        take_rows(connection, documents, ("key",), same)
    shares = isinstance(report, ProvenanceReport)
    body = contents.pack(connection, run, report) if shares else encode_document(report)
    insert_rows(connection, documents, _COLUMNS, [(*row, body)])


def load_documents(
    connection: Connection, run: int, kind: type[R], worker: int | None = None
) -> list[R]:
    """One or all workers' documents of a small kind, oldest first."""
    found = select(_c.body).where(_matching(run, kind, worker, None)).order_by(_c.key)
    return [decode_document(connection, kind, body) for body in connection.scalars(found).all()]


def load_diagnoses(connection: Connection, run: int) -> list[DiagnosisReport]:
    """Those of all workers, oldest first. Other callers get the same objects, so change none."""
    found = _OF_TYPE.rows(connection, {"run": run, "type": _type_of(DiagnosisReport)})
    return [_diagnosis(body) for _, body in sorted(found, key=itemgetter(0))]


# An open page asks for every worker's diagnosis again and again, and few of them have changed.
@lru_cache(maxsize=2048)
def _diagnosis(body: bytes) -> DiagnosisReport:
    return parse_known(DiagnosisReport, zstandard.decompress(body))


def load_document(connection: Connection, kind: type[R], key: int) -> R:
    body = connection.scalars(select(_c.body).where(_c.key == key)).one()
    return decode_document(connection, kind, body)


class DocumentStore:
    """Thread-safe. ``kind`` is a subclass of ``Document``; a ``worker`` or ``name`` of None
    means any. Raises ``NotFoundError`` for an unknown run."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def names(self, run: str, kind: type[Document], worker: int | None = 0) -> list[DocumentName]:
        """The names in use, oldest first."""
        with self._database.read() as connection:
            rows = connection.execute(
                select(_c.name, func.count(), func.max(_c.step))
                .where(_matching(run_key(connection, run), kind, worker, None))
                .group_by(_c.name)
                .order_by(func.min(_c.key))
            )
            return [DocumentName(name=name, count=n, last_step=step) for name, n, step in rows]

    def list(
        self,
        run: str,
        kind: type[Document],
        name: str | None = None,
        worker: int | None = 0,
        after: int = 0,
        limit: int = 1000,
    ) -> builtins.list[DocumentInfo]:
        """Those with an id above ``after``, in the order of their arrival."""
        with self._database.read() as connection:
            wanted = _matching(run_key(connection, run), kind, worker, name) & (_c.key > after)
            rows = connection.execute(_INFO.where(wanted).order_by(_c.key).limit(limit))
            return [DocumentInfo(**row._mapping) for row in rows]

    def get(self, run: str, kind: type[R], id: int) -> R:
        with self._database.read() as connection:
            wanted = _matching(run_key(connection, run), kind, None, None) & (_c.key == id)
            body = connection.scalar(select(_c.body).where(wanted))
            if body is None:
                raise NotFoundError(f"run {run} has no {_type_of(kind)} {id}")
            return decode_document(connection, kind, body)

    def latest(
        self, run: str, kind: type[R], name: str | None = None, worker: int | None = 0
    ) -> R | None:
        """The one with the latest time, if there is any."""
        with self._database.read() as connection:
            wanted = _matching(run_key(connection, run), kind, worker, name)
            newest = select(_c.key).where(wanted).order_by(_c.time.desc(), _c.key.desc()).limit(1)
            body = connection.scalar(select(_c.body).where(_c.key == newest.scalar_subquery()))
            return None if body is None else decode_document(connection, kind, body)

    def each(
        self,
        run: str,
        kind: type[R],
        name: str | None = None,
        worker: int | None = 0,
        after: int = 0,
        before: int | None = None,
        newest_first: bool = False,
    ) -> Iterator[tuple[int, R]]:
        """Ids and documents between two ids, by their arrival, in bounded memory."""
        while True:
            with self._database.read() as connection:
                wanted = _matching(run_key(connection, run), kind, worker, name) & (_c.key > after)
                if before is not None:
                    wanted &= _c.key < before
                found = select(_c.key, _c.body).where(wanted).limit(32)
                rows = connection.execute(
                    found.order_by(_c.key.desc() if newest_first else _c.key)
                ).all()
                shares = kind is ProvenanceReport
                texts = {key: contents.unpack(connection, body) for key, body in rows if shares}
            if not rows:
                return
            for key, body in rows:
                yield key, parse_known(kind, texts.get(key) or zstandard.decompress(body))
            after, before = (after, rows[-1].key) if newest_first else (rows[-1].key, before)


def _type_of(kind: type[Report]) -> Any:
    return kind.model_fields["type"].default


def _matching(
    run: int, kind: type[Report], worker: int | None, name: str | None
) -> ColumnElement[bool]:
    wanted: ColumnElement[bool] = (_c.run == run) & (_c.type == _type_of(kind))
    if worker is not None:
        wanted &= _c.worker == worker
    if name is not None:
        wanted &= _c.name_hash == name_hash(name)
    return wanted


def name_and_step(report: Document | DiagnosisReport) -> tuple[str, int]:
    return (report.name, report.step) if isinstance(report, Document) else ("", 0)


def encode_document(report: Report) -> bytes:
    return compress(report.model_dump_json().encode())


def decode_document(connection: Connection, kind: type[R], body: bytes) -> R:
    """Ignores fields that a newer server on the same database has written."""
    if kind is ProvenanceReport:
        return parse_known(kind, contents.unpack(connection, body))
    return parse_known(kind, zstandard.decompress(body))
