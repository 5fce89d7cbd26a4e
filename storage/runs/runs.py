"""Lists, reads, changes and deletes runs."""

import builtins
import json
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, func, select, tuple_, update

from trainmon.reports import limits
from trainmon.reports.batch import ResumePoint
from trainmon.reports.lifecycle import LossesReport
from trainmon.storage.archive.copying import release_forks
from trainmon.storage.attempts.rows import (
    AttemptRow,
    by_worker,
    furthest,
    leading,
    load_attempts,
    look_at_attempts,
    reached_by,
    taking_part,
)
from trainmon.storage.attempts.settings import describe_settings
from trainmon.storage.attempts.timeline import rollbacks_of
from trainmon.storage.baselines import pin, pinned, unpin
from trainmon.storage.database import Database
from trainmon.storage.definitions import load_definitions
from trainmon.storage.deletion import Purger, hide_run
from trainmon.storage.documents import load_documents
from trainmon.storage.errors import ConflictError, UnavailableError
from trainmon.storage.lookup import find_run, page_of, run_key
from trainmon.storage.run_fields import edit_run
from trainmon.storage.runs.catalog import Trial, load_facets, load_trials
from trainmon.storage.runs.conditions import read_conditions
from trainmon.storage.runs.duration import DURATION
from trainmon.storage.runs.progress import load_progress
from trainmon.storage.runs.query import SHOWN_METRICS, matching_keys
from trainmon.storage.schema import attempts as attempts_table
from trainmon.storage.schema import deleted_runs, name_hash, runs, series
from trainmon.storage.scope import check_writable, sees, visible
from trainmon.storage.series.parts import METRIC_COLUMNS, to_metric
from trainmon.storage.views import (
    Expected,
    Facets,
    ForkedFrom,
    Lineage,
    Metric,
    Project,
    Relative,
    Run,
    RunChange,
    RunPage,
    RunQuery,
    WorkerState,
)

_SUMMARY_METRICS = 50
# How long a deletion keeps its caller waiting.
_PURGE_SECONDS = 1.0
_FIRST_WORKER = select(runs.c.first_worker, runs.c.project).where(runs.c.id == bindparam("id"))
_PLAIN = ("id", "name", "project", "owner", "notes", "archived", "status", "health")
_PLAIN_FIGURES = ("started", "updated", "last_step", "revision", "first_worker")
_STATES = TypeAdapter(list[WorkerState])
_updated = attrgetter("updated")


class RunStore:
    """Thread-safe. Raises ``NotFoundError`` for an unknown run."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def list(self, query: RunQuery) -> RunPage:
        """Raises ``QueryError`` for a condition that it does not understand."""
        with self._database.read() as connection:
            keys = matching_keys(connection, query)
            rows, more = page_of(connection, keys, query.cursor, query.limit)
            found = _load(connection, [row.key for row in rows], query.metric)
            counting = select(func.count()).select_from(keys.order_by(None).subquery())
            total = connection.scalar(counting) if query.count else None
        understood = [str(each) for typed in query.config for each in read_conditions(typed)]
        return RunPage(runs=found, next=more, total=total, conditions=understood)

    def trials(self, query: RunQuery) -> builtins.list[Trial]:
        """Like ``list``, but all pages at once, and less of each run."""
        with self._database.read() as connection:
            return load_trials(connection, query)

    def get(self, id: str, metrics: Sequence[str] = ()) -> Run:
        with self._database.read() as connection:
            return _load(connection, [run_key(connection, id)], metrics)[0]

    def change(self, id: str, change: RunChange) -> Run:
        """Raises ``ConflictError`` if the run is not as the change expects it."""
        columns = change.model_dump(exclude_none=True, exclude={"group", "baseline", "expected"})
        if "group" in change.model_fields_set:
            columns["group_name"] = change.group
        with self._database.write() as connection:
            self._database.lock(connection, "run", id)
            key = run_key(connection, id)
            if change.project:
                check_writable(connection, change.project)
            if change.expected:
                _check_expected(_load(connection, [key], ())[0], change.expected, change)
            added, removed = columns.pop("add_tags", []), columns.pop("remove_tags", [])
            if added or removed:
                stored = connection.scalars(select(runs.c.tags).filter_by(key=key)).one()
                tags = [*columns.get("tags", json.loads(stored)), *added]
                columns["tags"] = [tag for tag in tags if tag not in removed]
            edit_run(connection, key, by_hand=True, **columns)
            if change.baseline:
                project = connection.scalars(select(runs.c.project).filter_by(key=key)).one()
                pin(connection, key, project)
            elif change.baseline is not None:
                unpin(connection, key)
            return _load(connection, [key], ())[0]

    def previous(self, id: str) -> str | None:
        """The id of the run that started before this one in its project. None is archived."""
        with self._database.read() as connection:
            key = run_key(connection, id)
            own = connection.execute(select(*runs.c["project", "started"]).filter_by(key=key)).one()
            earlier = select(runs.c.id).filter_by(project=own.project, archived=False)
            earlier = earlier.where(
                tuple_(runs.c.started, runs.c.key) < (own.started, key), visible(connection)
            )
            newest = earlier.order_by(runs.c.started.desc(), runs.c.key.desc()).limit(1)
            found: str | None = connection.scalar(newest)
            return found

    def delete(self, id: str) -> None:
        """Removes a run and all its data. Streams that began before now cannot bring it back.

        Its forks first get a copy of what they inherit. Then the run vanishes at once. Of a large
        run, some data is left for ``Store.purger`` to remove.
        """
        with self._database.write() as connection:
            self._database.lock(connection, "run", id)
            key = run_key(connection, id)
            release_forks(self._database, connection, id)
            hide_run(connection, key, id)
        with suppress(UnavailableError):  # The run is deleted even so.
            Purger(self._database).finish(_PURGE_SECONDS)

    def projects(self) -> builtins.list[Project]:
        """The most recently active first."""
        updated = func.max(runs.c.updated)
        query = select(runs.c.project, func.count(), updated).group_by(runs.c.project)
        with self._database.read() as connection:
            rows = connection.execute(query.where(visible(connection)).order_by(updated.desc()))
            return [Project(name=name, runs=count, updated=at) for name, count, at in rows]

    def facets(self, project: str | None = None) -> Facets:
        with self._database.read() as connection:
            return load_facets(connection, project)

    def first_worker(self, id: str) -> int:
        """Returns the lowest rank that has reported, or 0 for an unknown run."""
        with self._database.read() as connection:
            row = connection.execute(_FIRST_WORKER, {"id": id}).first()
            return row.first_worker if row and sees(connection, row.project) else 0

    def count_workers(self, id: str) -> int:
        with self._database.read() as connection:
            own = attempts_table.c.run == run_key(connection, id)
            workers = select(func.count(attempts_table.c.worker.distinct())).where(own)
            return connection.scalars(workers).one()

    def lineage(self, id: str) -> Lineage:
        with self._database.read() as connection:
            own = select(*runs.c["parent", "fork_step", "fork_orphaned"])
            parent, step, orphaned = connection.execute(
                own.filter_by(key=run_key(connection, id))
            ).one()
            others = select(runs.c.id, runs.c.name, runs.c.fork_step).where(visible(connection))
            found = None
            if parent and not orphaned:
                found = connection.execute(others.filter_by(id=parent)).first()
            forks = others.where(runs.c.parent == id, runs.c.fork_orphaned.is_not(True))
            forks = forks.order_by(runs.c.fork_step, runs.c.key)
            return Lineage(
                parent=parent
                and Relative(run=parent, name=found.name if found else None, step=step),
                forks=[
                    Relative(run=fork.id, name=fork.name, step=fork.fork_step)
                    for fork in connection.execute(forks.limit(limits.QUERY_RUNS))
                ],
            )

    def workers(self, id: str, *, settings: bool = False) -> builtins.list[WorkerState]:
        """With ``settings``, the first worker's attempts have their names, configs and changes."""
        with self._database.read() as connection:
            key = run_key(connection, id)
            attempts = look_at_attempts(connection, key)
            losses = load_documents(connection, key, LossesReport)
            workers = by_worker(attempts)
            given = describe_settings(connection, workers[min(workers)]) if settings else {}
        dropped = {(report.worker, report.attempt): report.dropped for report in losses}
        current = {attempt.worker for attempt in taking_part(attempts)}

        def described(attempt: AttemptRow) -> dict[str, object]:
            return {
                "id": attempt.id,
                "worker": attempt.worker,
                "status": attempt.status,
                "beside": attempt.beside,
                "started": attempt.started,
                "updated": attempt.updated,
                "first_step": attempt.first_step,
                "last_step": attempt.last_step,
                "traceback": attempt.traceback,
                "clock_offset": attempt.clock_offset,
                "rollbacks": rollbacks_of(attempt),
                "dropped": dropped.get((attempt.worker, attempt.id), {}),
                "changes": [],
                **given.get(attempt.key, {}),
            }

        return _STATES.validate_python(
            {
                "worker": worker,
                "current": worker in current,
                "status": leading(own).status,
                "last_step": reached_by(own),
                "updated": max(map(_updated, own)),
                "attempts": [*map(described, own)],
            }
            for worker, own in workers.items()
        )

    def resume_point(self, id: str, worker: int) -> ResumePoint:
        """Also answers for a run that does not exist."""
        with self._database.read() as connection:
            deleted = connection.scalar(select(deleted_runs.c.time).where(deleted_runs.c.id == id))
            key = find_run(connection, id)
            own = [] if key is None else load_attempts(connection, key, worker)
            attempts = own if own or key is None else load_attempts(connection, key)
        point = ResumePoint(deleted=deleted)
        if reached := furthest(own):
            point.last_step, point.started = reached.last_step, reached.order[0]
        if attempts:
            # Our own clock measures only how long ago the last report arrived.
            now = time.time()
            latest = max(each.updated + max(now - each.seen, 0) for each in attempts)
            point.time = min(latest, limits.MAX_TIME)
        return point

    def revisions(self, ids: Sequence[str]) -> dict[str, int]:
        """Each run's revision; unknown ids are left out."""
        with self._database.read() as connection:
            found = select(runs.c.id, runs.c.revision).where(
                runs.c.id.in_(ids), visible(connection)
            )
            return dict(connection.execute(found).all())

    def revision(self) -> int:
        """A number that changes whenever a run is added, changed or deleted."""
        totals = select(func.count(), func.max(runs.c.key), func.sum(runs.c.revision))
        with self._database.read() as connection:
            found = connection.execute(totals.where(visible(connection))).one()
        return name_hash(str(tuple(found))) % 2**53  # Small enough to be exact in JavaScript.

    def count_by_status(self) -> dict[str, int]:
        with self._database.read() as connection:
            counts = select(runs.c.status, func.count()).where(visible(connection))
            return dict(connection.execute(counts.group_by(runs.c.status)).all())

    def restarts(self, id: str, worker: int) -> builtins.list[float]:
        """The times at which the worker went on from earlier points: its own, or a parent's."""
        with self._database.read() as connection:
            key = run_key(connection, id)
            own = [each for each in load_attempts(connection, key, worker) if not each.beside]
            forked = connection.scalar(select(runs.c.parent).filter_by(key=key)) is not None
        return [each.started for each in own[0 if forked else 1 :]]

    def request_profile(self, id: str, steps: int) -> None:
        """Makes the receipt of the run's next batch ask for a profile."""
        with self._database.write() as connection:
            self._database.lock(connection, "run", id)
            wanted = runs.c.key == run_key(connection, id)
            connection.execute(update(runs).where(wanted).values(profile_steps=steps))


def _check_expected(run: Run, expected: Expected, change: RunChange) -> None:
    new = change.model_dump(exclude_unset=True)
    changed = [
        name
        for name, seen in expected.model_dump(exclude_unset=True).items()
        if getattr(run, name) not in (seen, new.get(name, seen))
    ]
    if changed:
        raise ConflictError(f"the run's {' and '.join(changed)} changed meanwhile")


def _load(connection: Connection, keys: list[int], names: Sequence[str]) -> list[Run]:
    own = runs.c.key.in_(keys) & SHOWN_METRICS
    summaries: dict[int, dict[str, float]] = defaultdict(dict)
    first = select(series.c.run, series.c.name, series.c.last).where(own)
    for run, name, last in connection.execute(first.where(series.c.position < _SUMMARY_METRICS)):
        summaries[run][name] = math.nan if last is None else last
    metrics: dict[int, dict[str, Metric]] = defaultdict(dict)
    if names:
        named = series.c.name_hash.in_([name_hash(name) for name in names])
        for row in connection.execute(select(series.c.run, *METRIC_COLUMNS).where(own, named)):
            metrics[row.run][row.name] = to_metric(row)
            summaries[row.run][row.name] = math.nan if row.last is None else row.last
    whole = select(runs, DURATION.label("duration")).where(runs.c.key.in_(keys))
    rows = {row.key: row for row in connection.execute(whole)}
    progress, definitions = load_progress(connection, keys), load_definitions(connection, keys)
    baselines = pinned(connection, keys)
    return [
        Run(
            **{name: getattr(row, name) for name in _PLAIN + _PLAIN_FIGURES},
            group=row.group_name,
            baseline=row.key in baselines,
            forked_from=row.parent and ForkedFrom(run=row.parent, step=row.fork_step),
            tags=json.loads(row.tags),
            config=json.loads(row.config),
            duration=row.duration,
            summary=summaries[row.key],
            metrics=metrics[row.key],
            progress=progress.get(row.key),
            definitions=definitions[row.key].of_all(summaries[row.key]),
        )
        for row in map(rows.__getitem__, keys)
    ]
