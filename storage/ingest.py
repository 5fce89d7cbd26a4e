"""Stores batches, with their streams' sequence numbers, in one transaction."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import Connection, bindparam, insert, select, update

from trainmon.reports import limits
from trainmon.reports.alerts import AlertReport
from trainmon.reports.base import Document, Report
from trainmon.reports.batch import Batch, Receipt
from trainmon.reports.findings import DiagnosisReport
from trainmon.reports.lifecycle import (
    ConfigReport,
    EndReport,
    ForkPoint,
    LoopReport,
    NoticeReport,
    StartReport,
)
from trainmon.reports.stats import Scalars, StatsReport
from trainmon.storage.alerts import queue_alert, queue_user_alert
from trainmon.storage.attempts.lineage import link, lock_lineages, touch_forks
from trainmon.storage.attempts.roster import Roster
from trainmon.storage.attempts.rows import AttemptRow, add_attempt, save_attempt, taking_part
from trainmon.storage.attempts.settings import save_settings
from trainmon.storage.attempts.timeline import loops_of
from trainmon.storage.bulk import insert_rows, update_rows
from trainmon.storage.codec import Records, microseconds
from trainmon.storage.database import Database
from trainmon.storage.diagnoses import add_diagnosis
from trainmon.storage.documents import add_document
from trainmon.storage.errors import LimitError
from trainmon.storage.lookup import run_key
from trainmon.storage.recent import RecentCache, stamp_of
from trainmon.storage.remainders import still_to_store
from trainmon.storage.run_fields import edit_run
from trainmon.storage.runs.rewinding import Rewinding, shifted
from trainmon.storage.schema import deleted_runs, runs, streams
from trainmon.storage.scope import check_writable, projects_of
from trainmon.storage.series.points import figures_of, points_of
from trainmon.storage.series.writer import SeriesWriter
from trainmon.storage.tensors.shards import forget_shards, gather_shards
from trainmon.storage.tensors.writer import LeftOut, add_samples
from trainmon.storage.views import Scope

# A smaller difference between a sender's clock and ours may be just the request's delay.
_CLOCK_TOLERANCE = 10.0

_STREAMS = select(streams).where(streams.c.id.in_(bindparam("ids", expanding=True)))
_DELETED = select(deleted_runs.c.time).where(deleted_runs.c.id == bindparam("id"))
_PROJECT = select(runs.c.project).where(runs.c.id == bindparam("id"))
_RUN = select(*runs.c["key", "project", "announced", "profile_steps", "updated", "health"]).where(
    runs.c.id == bindparam("id")
)


def ingest(
    database: Database,
    recent: RecentCache,
    batches: Sequence[Batch],
    project: str,
    sender: str | None,
) -> list[Receipt]:
    """Stores the reports that the batches' streams have not delivered before.

    A batch without a stream raises ``LimitError`` beyond a run's limits. A stream's sender cannot
    change what it has journaled, so there only the excess is left out, and the receipt says so.
    """
    with database.write() as connection:
        receipts: list[Receipt] = []
        by_run: dict[str, list[_Part]] = defaultdict(list)
        positions = _advance(database, connection, batches)
        for batch, (known, born) in zip(batches, positions, strict=True):
            receipts.append(Receipt(next=max(known, batch.end)))
            own: dict[str, list[Report]] = defaultdict(list)
            for report in batch.reports_from(known):
                own[report.run].append(report)
            for run, reports in own.items():
                by_run[run].append(_Part(reports, born, batch.completes is not None, receipts[-1]))
        # In a fixed order, so that two transactions cannot wait for each other's locks.
        for run in sorted(by_run):
            database.lock(connection, "run", run)
            if parts := _not_deleted(connection, run, by_run[run]):
                if parts[0].completes:
                    run_key(connection, run)  # It raises if the first part went to another server.
                _RunWriter(database, connection, recent, parts, project, sender).write()
        for batch, receipt in zip(batches, receipts, strict=True):
            if receipt.left_out and batch.stream is None:
                raise LimitError(receipt.left_out)
        return receipts


class _Part(NamedTuple):
    """What one batch has for one run."""

    reports: list[Report]
    born: float | None
    completes: bool
    receipt: Receipt


def _not_deleted(connection: Connection, run: str, parts: list[_Part]) -> list[_Part]:
    deleted, kept = connection.scalar(_DELETED, {"id": run}), []
    for part in parts:
        if deleted is not None and part.born is not None and part.born < deleted:
            part.receipt.deleted = True
        else:
            kept.append(part)
    return kept


def _advance(
    database: Database, connection: Connection, batches: Sequence[Batch]
) -> list[tuple[int, float | None]]:
    """Moves the streams past the batches.

    Returns for each batch where its stream stood, and when that began by our clock.
    """
    ids = sorted({batch.stream for batch in batches if batch.stream is not None})
    for id in ids:
        database.lock(connection, "stream", id)
    rows = connection.execute(_STREAMS, {"ids": ids}).all() if ids else []
    known = {row.id: (row.next, row.born) for row in rows}
    new = [id for id in ids if id not in known]
    positions: list[tuple[int, float | None]] = []
    for batch in batches:
        if batch.stream is None:
            positions.append((0, None))
        else:
            next, born = known.get(batch.stream) or (0, _born(batch))
            positions.append((next, born))
            known[batch.stream] = max(next, batch.end), born
    insert_rows(connection, streams, ("id", "next", "born"), [(id, *known[id]) for id in new])
    update_rows(connection, streams, ("next", "id"), [(known[row.id][0], row.id) for row in rows])
    return positions


def _born(batch: Batch) -> float:
    now = time.time()
    offset = now - (batch.sent or now)
    return min(now, (batch.opened or now) + (offset if abs(offset) > _CLOCK_TOLERANCE else 0))


class _RunWriter:
    def __init__(
        self,
        database: Database,
        connection: Connection,
        recent: RecentCache,
        parts: list[_Part],
        project: str,
        sender: str | None,
    ) -> None:
        self._database, self._connection, self._sender = database, connection, sender
        self._recent, self._parts, self._run = recent, parts, parts[0].reports[0].run
        row = connection.execute(_RUN, {"id": self._run}).first()
        if row:
            check_writable(connection, row.project, self._run)
        self._key: int = row.key if row else self._create(self._run, project)
        self._announced = bool(row and row.announced)
        self._profile_steps: int | None = row.profile_steps if row else None
        workers = {report.worker for part in parts for report in part.reports}
        self._roster = Roster(connection, self._key, row.health if row else "unchecked", workers)
        updated = row.updated if row else 0.0
        self._series = SeriesWriter(connection, self._key, self._roster.loaded, updated)
        self._may_edit = True
        self._left_out: str | None = None
        """Names the limit that the reports of a part have passed, if any."""

    def write(self) -> None:
        """Stores the parts, and fills in their receipts."""
        more: dict[str, None] = {}
        for part in self._parts:
            self._may_edit, self._left_out = not part.completes, None
            if part.completes:
                self._complete(part.reports)
                continue
            self._add(part.reports)
            part.receipt.left_out = self._left_out or part.receipt.left_out
            part.receipt.profile_steps, self._profile_steps = self._profile_steps, None
            if part.receipt.profile_steps:
                more["profile_steps"] = None
            if projects_of(self._connection) is not None:
                # The project is known only now, because a start report may have named it.
                project = self._connection.scalars(_PROJECT, {"id": self._run}).one()
                check_writable(self._connection, project)
        self._roster.settle(loose=True, **more)

    def _add(self, reports: list[Report]) -> None:
        for own in _by_attempt(reports):
            if self._known(own[0]) or len(self._roster.everyone()) < limits.ATTEMPTS:
                self._write_attempt(own)
            else:
                why = f"a run may have {limits.ATTEMPTS:,} attempts of all its workers"
                oldest = min(self._roster.everyone(), key=lambda attempt: attempt.order)
                self._leave_out(oldest, own[0], "attempts", why)
        # A parent's journal may arrive after its forks. Such a journal ends with an end report.
        if any(type(report) is EndReport for report in reports):
            touch_forks(self._connection, self._run)

    def _complete(self, reports: list[Report]) -> None:
        """Stores what this server left out of ``reports`` while it knew only format 1.

        The reports are old. So they do not count as heartbeats, reopen an attempt, undo a later
        edit of the run, or add a point a second time.
        """
        self._roster.everyone()  # The end of an attempt may be among them.
        known = [report for report in reports if self._known(report)]
        for own in _by_attempt(still_to_store(self._connection, self._key, known)):
            attempt = self._attempt_of(own[0])
            seen, outcome = attempt.seen, (attempt.status, attempt.traceback)
            self._write_attempt(own)
            attempt.seen = seen
            if outcome[0] == "running" or not any(isinstance(each, EndReport) for each in own):
                attempt.status, attempt.traceback = outcome
            save_attempt(self._connection, attempt)

    def _create(self, run: str, project: str) -> int:
        row = {
            "id": run,
            "name": run,
            "search": run.casefold(),
            "project": project,
            "owner": self._sender,
            "status": "running",
            "health": "unchecked",
            "started": 0,
            "updated": 0,
            "archived": False,
            "loose": False,
            "announced": False,
            "revision": 0,
            "tags": "[]",
            "notes": "",
            "config": "{}",
        }
        key: int = self._connection.execute(insert(runs).returning(runs.c.key), row).scalar_one()
        return key

    def _write_attempt(self, reports: list[Report]) -> None:
        attempt = self._attempt_of(reports[0])
        if not attempt.announced:
            starts = (report for report in reports if isinstance(report, StartReport))
            attempt.clock_offset = next((start.clock_offset for start in starts), 0.0)
        if attempt.clock_offset:
            reports = [shifted(report, attempt.clock_offset) for report in reports]
        own = self._roster.of(attempt.worker)
        before, merges = stamp_of(own), self._series.merges
        rewinding = Rewinding(self._connection, self._series, attempt, own)
        attempt.seen = time.time()
        attempt.updated = max(attempt.updated, *(report.time for report in reports))
        if attempt.status == "lost" or not attempt.announced:
            attempt.status = "running"
        stats = []
        for report in reports:
            if type(report) is StatsReport:
                stats.append(report)
            else:
                self._apply(attempt, report, rewinding)
        points = self._add_stats(attempt, stats)
        rewinding.finish()
        save_attempt(self._connection, attempt)
        if self._series.merges == merges and not self._left_out:
            self._recent.extend(self._key, attempt.worker, before, stamp_of(own), points.items())

    def _known(self, report: Report) -> AttemptRow | None:
        own = self._roster.of(report.worker)
        return next((attempt for attempt in own if attempt.id == report.attempt), None)

    def _attempt_of(self, report: Report) -> AttemptRow:
        if known := self._known(report):
            return known
        attempt = AttemptRow(0, self._key, report.worker, report.attempt, report.time, 0, 0)
        self._roster.add(attempt)
        add_attempt(self._connection, attempt)
        return attempt

    def _leave_out(self, attempt: AttemptRow, report: Report, topic: str, why: str) -> None:
        """Notes on the run's page that a part of ``report`` is beyond a limit."""
        self._left_out = why
        self._notice(attempt, report, topic, f"Not all is stored: {why}.")

    def _notice(self, attempt: AttemptRow, report: Report, topic: str, message: str) -> None:
        notice = NoticeReport(
            run=report.run,
            worker=attempt.worker,
            attempt=attempt.id,
            name=topic,
            message=message,
        )
        add_document(self._connection, self._key, notice)

    def _edit(
        self, attempt: AttemptRow, report: StartReport | ConfigReport, **changes: Any
    ) -> None:
        save_settings(self._connection, attempt, report)
        if not self._may_edit:
            return
        try:
            edit_run(self._connection, self._key, config=report.config, **changes)
        except LimitError as error:
            self._leave_out(attempt, report, "config and tags", str(error))
            changes.pop("more_tags", None)
            edit_run(self._connection, self._key, **changes)

    def _apply(self, attempt: AttemptRow, report: Report, rewinding: Rewinding) -> None:
        rewinding.judged |= isinstance(report, StartReport | DiagnosisReport)
        if isinstance(report, StartReport):
            rewinding.reordered |= not attempt.announced and attempt.last_step is not None
            self._start(attempt, report)
        elif isinstance(report, LoopReport):
            if not rewinding.add_loop(report):
                why = f"an attempt may roll back {limits.LOOPS - 1:,} times"
                self._leave_out(attempt, report, "rollbacks", why)
        elif isinstance(report, ConfigReport):
            self._edit(attempt, report)
        elif isinstance(report, EndReport):
            attempt.status, attempt.traceback = report.status, report.traceback
            if report.status == "failed" and not (attempt.beside and attempt.announced):
                queue_alert(self._connection, attempt, "failed")
        elif isinstance(report, DiagnosisReport):
            # A replay is the server's own note of thresholds, which it would later apply.
            add_diagnosis(self._connection, attempt, report.model_copy(update={"replay": None}))
        elif isinstance(report, Document):
            add_document(self._connection, self._key, report)
            if isinstance(report, AlertReport):
                queue_user_alert(self._connection, attempt, report)

    def _start(self, attempt: AttemptRow, report: StartReport) -> None:
        # A field that a later attempt leaves at its default keeps its value. An attempt that
        # arrives late, from an old journal, does not overrule those that followed it.
        everyone = self._roster.everyone()
        newest = all(other.started <= report.time for other in everyone if other.announced)
        names = {"project": report.project, "name": report.name, "group_name": report.group}
        names["notes"] = report.notes
        columns = {k: v for k, v in names.items() if v and (k, v) != ("project", "default")}
        self._edit(
            attempt,
            report,
            more_tags=report.tags,
            overrule=not self._announced or (newest and not report.beside),
            announced=True,
            **columns,
        )
        self._announced = True
        if owner := self._sender or report.user:
            unowned = update(runs).filter_by(key=self._key, owner=None)
            self._connection.execute(unowned.values(owner=owner))
        attempt.status, attempt.traceback = "running", None  # It may be opened again.
        if not attempt.announced:
            attempt.announced, attempt.started, attempt.beside = True, report.time, report.beside
            if not report.beside and len(self._roster.of(attempt.worker)) > 1:
                forget_shards(self._connection, self._key, report.time)
        if report.found_earlier is not None and attempt.found_earlier is None:
            attempt.found_earlier = report.found_earlier
        if report.fork_from:
            self._fork(attempt, report, report.fork_from)

    def _fork(self, attempt: AttemptRow, report: StartReport, point: ForkPoint) -> None:
        lock_lineages(self._database, self._connection)
        trained = any(
            other.order < attempt.order and other.first_step is not None
            for other in self._roster.of(attempt.worker)
        )
        if reason := link(self._connection, report.run, point, attempt.started, trained=trained):
            message = f"This run is not a fork of {point.run} at step {point.step:,}: {reason}."
            self._notice(attempt, report, "fork", message)

    def _add_stats(
        self, attempt: AttemptRow, reports: list[StatsReport]
    ) -> dict[Scope, dict[str, Records]]:
        """Returns their points."""

        def check(left_out: list[str], what: str, most: int) -> None:
            if left_out:
                why = f"a worker may have {most:,} {what}, which leaves no room for {left_out[0]!r}"
                self._leave_out(attempt, reports[0], what, why)

        points: dict[Scope, dict[str, Records]] = {}
        tables = [t for report in reports for t in report.scalars if t.steps and t.values]
        if tables:
            points["metric"] = points_of(tables, attempt.key)
            beyond = self._series.add(attempt.worker, "metric", points["metric"])
            check(beyond, "metrics", limits.METRICS)
            if attempt.first_step is None:
                attempt.first_step = min(tables, key=lambda table: table.times[0]).steps[0]
            attempt.last_step = max([attempt.last_step or 0, *_reached(tables, attempt)])
        if figures := [figures_of(report) for report in reports if report.system]:
            points["system"] = points_of(figures, attempt.key)
            beyond = self._series.add(attempt.worker, "system", points["system"])
            check(beyond, "system figures", limits.METRICS)
        if not (sampled := [report for report in reports if report.samples]):
            return points
        own, merged = gather_shards(self._connection, self._key, sampled)
        left_out = LeftOut()
        add_samples(self._connection, attempt, own, left_out)
        if merged:
            first = taking_part(self._roster.everyone())[0]
            add_samples(self._connection, first, merged, left_out)
        check(left_out.tensors, "tensors of a kind", limits.TENSORS)
        check(left_out.statistics, "extra statistics of a kind", limits.STATISTICS)
        return points


def _by_attempt(reports: Iterable[Report]) -> Iterable[list[Report]]:
    found: dict[tuple[int, str], list[Report]] = defaultdict(list)
    for report in reports:
        found[report.worker, report.attempt].append(report)
    return found.values()


def _reached(tables: list[Scalars], attempt: AttemptRow) -> list[int]:
    """Returns the tables' highest steps, leaving out what was logged before the latest loop."""
    if not attempt.loops:
        return [max(table.steps) for table in tables]
    began = loops_of(attempt)[-1].time
    since = []
    for table in tables:
        # Only a table around the loop's start needs a look at each of its points.
        if round(min(table.times) * 1e6) >= began:
            since.append(max(table.steps))
        elif len(steps := np.array(table.steps)[microseconds(table.times) >= began]):
            since.append(int(steps.max()))
    return since
