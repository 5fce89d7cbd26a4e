"""Stores attempts, and derives a run's status, health and last step from them."""

from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import starmap
from operator import attrgetter

from sqlalchemy import Connection, Text, bindparam, case, insert, select, update

from trainmon.reports.findings import CRASHED
from trainmon.storage.at_once import AtOnce
from trainmon.storage.bulk import update_rows
from trainmon.storage.schema import attempts, runs
from trainmon.storage.views import Health, Status

# A run takes the first of these that any of its workers has.
_STATUSES: tuple[Status, ...] = ("failed", "running", "interrupted", "lost", "finished")
HEALTHS: tuple[Health, ...] = ("error", "warning", "healthy", "unchecked")

INHERITED = 0
"""Stands in for an attempt's key in the records that a fork has copied from its ancestors."""
INHERITED_ID = "_inherited"
"""The same for documents, which name their attempt by id."""


@dataclass
class AttemptRow:
    """A row of the attempts table, to change and save. It does not leave the storage layer."""

    key: int
    run: int
    worker: int
    id: str
    started: float
    updated: float
    seen: float
    status: Status = "running"
    health: Health = "unchecked"
    # An attempt may rewind or end the run only after its start report has arrived.
    beside: bool = True
    announced: bool = False
    first_step: int | None = None
    last_step: int | None = None
    traceback: str | None = None
    clock_offset: float = 0.0
    """The seconds that are added to the times in its reports."""
    position: float | None = None
    """Replaces ``started`` in the order of attempts, if the steps contradict the clocks."""
    found_earlier: bool | None = None
    """As in ``StartReport``."""
    loops: str | None = None
    """JSON: its loop reports. See ``timeline``."""
    passed: str | None = None
    """JSON: when its segments reached the steps at which they are cut. See ``timeline``."""

    @property
    def order(self) -> tuple[float, int]:
        """Sorts attempts oldest first."""
        return self.position or self.started, self.key


_LOAD = select(*(attempts.c[field.name] for field in fields(AttemptRow))).where(
    attempts.c.run == bindparam("run")
)
_LOOK = AtOnce(_LOAD)
_LOAD_WORKER = _LOAD.where(attempts.c.worker == bindparam("worker"))
_LOAD_WORKERS = _LOAD.where(attempts.c.worker.in_(bindparam("workers", expanding=True)))
_FIXED = ("key", "run", "worker", "id")
_SAVED = (*(field.name for field in fields(AttemptRow) if field.name not in _FIXED), "key")
_saved, _order = attrgetter(*_SAVED), attrgetter("order")
_health = bindparam("_health", type_=Text)
# A finding across workers may be more severe than any finding of a single worker.
_workers_are_worse = (runs.c.fleet_health == "error") | (
    (runs.c.fleet_health == "warning") & (_health != "error")
)
_SETTLE = (
    update(runs)
    .where(runs.c.key == bindparam("_key"))
    .values(
        revision=runs.c.revision + 1,
        health=case((_workers_are_worse, runs.c.fleet_health), else_=_health),
    )
)


def load_attempts(connection: Connection, run: int, worker: int | None = None) -> list[AttemptRow]:
    """Returns the attempts of one worker or of all, oldest first."""
    query = _LOAD if worker is None else _LOAD_WORKER
    rows = connection.execute(query, {"run": run, "worker": worker}).all()
    return sorted(starmap(AttemptRow, rows), key=_order)


def look_at_attempts(connection: Connection, run: int) -> list[AttemptRow]:
    """Does what ``load_attempts`` does, for a caller that saves none of them."""
    return sorted(starmap(AttemptRow, _LOOK.rows(connection, {"run": run})), key=_order)


def load_attempts_of(connection: Connection, run: int, workers: Iterable[int]) -> list[AttemptRow]:
    """Returns the attempts of some workers, oldest first."""
    rows = connection.execute(_LOAD_WORKERS, {"run": run, "workers": list(workers)}).all()
    return sorted(starmap(AttemptRow, rows), key=_order)


def add_attempt(connection: Connection, attempt: AttemptRow) -> None:
    """Inserts ``attempt``, and sets its key."""
    values = {name: value for name, value in vars(attempt).items() if name != "key"}
    attempt.key = connection.execute(
        insert(attempts).returning(attempts.c.key), values
    ).scalar_one()


def save_attempt(connection: Connection, attempt: AttemptRow) -> None:
    update_rows(connection, attempts, _SAVED, [_saved(attempt)])


def by_worker(rows: Iterable[AttemptRow]) -> dict[int, list[AttemptRow]]:
    """Each worker's attempts, oldest first."""
    workers: dict[int, list[AttemptRow]] = {}
    for attempt in sorted(rows, key=attrgetter("worker")):
        if own := workers.get(attempt.worker):
            insort(own, attempt, key=_order)
        else:
            workers[attempt.worker] = [attempt]
    return workers


def leading(rows: list[AttemptRow]) -> AttemptRow:
    """Given one worker's attempts, returns the latest that did not open beside another."""
    if len(rows) == 1:
        return rows[0]
    return max(rows, key=lambda attempt: (not attempt.beside, attempt.order))


def current(rows: Iterable[AttemptRow]) -> list[AttemptRow]:
    """Each worker's leading attempt, and those that opened beside it."""
    led = ((own, leading(own)) for own in by_worker(rows).values())
    return [attempt for own, leader in led for attempt in own[own.index(leader) :]]


def furthest(rows: list[AttemptRow]) -> AttemptRow | None:
    """Given one worker's attempts, returns the leading one of those that have logged a step."""
    stepped = [attempt for attempt in rows if attempt.last_step is not None]
    return leading(stepped) if stepped else None


def reached_by(rows: list[AttemptRow]) -> int | None:
    """Given one worker's attempts, returns its last step."""
    attempt = rows[0] if len(rows) == 1 else furthest(rows)
    return attempt.last_step if attempt else None


def status_of(rows: list[AttemptRow]) -> Status:
    return min({attempt.status for attempt in taking_part(rows)}, key=_STATUSES.index)


def continued(rows: list[AttemptRow]) -> list[AttemptRow]:
    """Given one worker's attempts in order, returns the earlier ones whose findings still count.

    A sender that reports neither its loops nor whether it found an earlier attempt gives no way to
    tell what it abandoned. Its findings replace all earlier ones.
    """
    main = [attempt for attempt in rows if not attempt.beside]
    first = len(main) - 1
    while first > 0 and (main[first].loops or main[first].found_earlier is not None):
        first -= 1
    return main[first:-1]


def _health_of(rows: list[AttemptRow], status: Status) -> Health:
    """Earlier attempts add their problems. Only the current ones say whether enough was checked."""
    resumed = (own for own in by_worker(rows).values() if len(own) > 1)
    earlier = (each.health for own in resumed for each in continued(own))
    healths = [attempt.health for attempt in current(rows)]
    healths += [health for health in earlier if health not in ("healthy", "unchecked")]
    health = min(set(healths), key=HEALTHS.index)
    return "unchecked" if health == "healthy" and status in CRASHED else health


def taking_part(rows: list[AttemptRow]) -> list[AttemptRow]:
    """Each worker's leading attempt, except for workers that a smaller restart has left out."""
    if all(attempt.status == "running" for attempt in rows):
        return [leading(own) for own in by_worker(rows).values()]
    workers = [(sum(not a.beside for a in own), leading(own)) for own in by_worker(rows).values()]
    newest_starts, newest = max(workers, key=lambda worker: worker[1].order)
    return [
        leader
        for starts, leader in workers
        if starts >= newest_starts or leader.status == "running" or leader.updated >= newest.started
    ]


def settle_run(connection: Connection, rows: list[AttemptRow], **more: object) -> None:
    """Updates a run's row from all its attempts, and also sets the columns in ``more``."""
    workers = by_worker(rows).values()
    reached = [reached_by(own) for own in workers]
    status = status_of(rows)
    connection.execute(
        _SETTLE,
        {
            "_key": rows[0].run,
            "status": status,
            "_health": _health_of(rows, status),
            "first_worker": min(attempt.worker for attempt in rows),
            "workers": len(workers),
            "started": min(attempt.started for attempt in rows),
            "updated": max(attempt.updated for attempt in rows),
            "last_step": max((step for step in reached if step is not None), default=None),
            **more,
        },
    )
