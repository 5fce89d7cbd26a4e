"""Deletes old runs or their old tensor statistics, and frees their space, while servers go on."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from sqlalchemy import ColumnElement, Connection, exists, func, inspect, select, true, update

from trainmon.storage import space
from trainmon.storage.archive.copying import copy_inherited, release_forks
from trainmon.storage.attempts.lineage import lock_lineages, touch_forks
from trainmon.storage.database import Database, patiently
from trainmon.storage.deletion import Purger, hide_run
from trainmon.storage.schema import attempts, metadata, runs
from trainmon.storage.scope import visible
from trainmon.storage.tensors.thinning import Thinner, Thinning
from trainmon.storage.tensors.writer import fold_samples
from trainmon.storage.upkeep import JOBS_LEASE

T = TypeVar("T")

# 2 MB. Releasing them holds SQLite's write lock for a small part of a second.
_PAGES_A_TURN = 512
# How long to wait for a reader that keeps the write-ahead log in use.
_LOG_SECONDS = 10.0
# This includes an evaluator that outlives its run, and a rank that continues after another failed.
_RUNNING = exists().where(attempts.c.run == runs.c.key, attempts.c.status == "running")


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Runs that meet both conditions."""

    before: float | None = None
    """The time of their last report is earlier than this."""
    projects: Collection[str] = ()
    """They are in one of these, if any are given."""

    def condition(self) -> ColumnElement[bool]:
        old = true() if self.before is None else runs.c.updated < self.before
        return old & runs.c.project.in_(self.projects) if self.projects else old


@dataclass(frozen=True)
class Candidate:
    id: str
    project: str
    name: str
    updated: float
    running: bool


class Pruner:
    """For one thread. Raises what ``Database`` does; it neither creates nor migrates one."""

    def __init__(self, url: str) -> None:
        self._database = Database(url, migrate=False)

    def close(self) -> None:
        self._database.close()

    def find(self, selection: Selection) -> list[Candidate]:
        """The oldest first."""
        found = select(*runs.c["id", "project", "name", "updated"], _RUNNING.label("running"))
        with self._database.read() as connection:
            found = found.where(selection.condition(), visible(connection))
            rows = connection.execute(found.order_by("updated", "id"))
            return [Candidate(**row._asdict()) for row in rows]

    def delete(self, run: str, selection: Selection) -> bool:
        """Deletes a run for good, unless it is running or has left the selection by now.

        Its data stays in the database until ``purge`` is called.
        """

        def remove(connection: Connection, key: int) -> bool:
            release_forks(self._database, connection, run)
            hide_run(connection, key, run)
            return True

        return bool(self._change(run, selection, remove))

    def count_samples(self, run: str, thinning: Thinning) -> int:
        """At how many steps ``thin`` would remove a run's tensor statistics."""
        with self._database.read() as connection:
            key = connection.scalar(select(runs.c.key).filter_by(id=run))
            return 0 if key is None else Thinner(connection, key, thinning).steps

    def thin(self, run: str, selection: Selection, thinning: Thinning) -> bool:
        """Removes a run's old tensor statistics for good, in small transactions.

        It stops, and returns False, if the run is running or has left the selection. Another call
        finishes what an interrupted one began.
        """

        def begin(connection: Connection, key: int) -> Thinner:
            self._shield_forks(connection, run, selection)
            fold_samples(connection, key)
            return Thinner(connection, key, thinning)

        if (thinner := self._change(run, selection, begin)) is None:
            return False

        def remove(part: Callable[[Connection], None], connection: Connection, key: int) -> bool:
            if key != thinner.run:
                return False  # The run was deleted, and another has its id.
            self._shield_forks(connection, run, selection)
            part(connection)
            connection.execute(update(runs).filter_by(key=key).values(revision=runs.c.revision + 1))
            touch_forks(connection, run)
            return True

        return all(self._change(run, selection, partial(remove, part)) for part in thinner.parts())

    def purge(self, *, shrink: bool) -> None:
        """Removes the data of all deleted runs, including those of an interrupted deletion."""
        patiently(Purger(self._database, shrink=shrink).finish)

    def size(self) -> int:
        """The bytes that the data takes on the disk, without the write-ahead log."""
        with self._database.read() as connection:
            if self._database.is_sqlite:
                return space.pragma(connection, "page_count") * space.pragma(
                    connection, "page_size"
                )
            sizes = (func.pg_total_relation_size(func.to_regclass(t)) for t in metadata.tables)
            return sum(connection.execute(select(*sizes)).one())

    def compact(self) -> None:
        """Returns the space of all that was ever deleted to the file system."""
        if self._database.is_sqlite:
            self._shrink_file()
        else:
            self._rewrite_tables()

    def _change(
        self, run: str, selection: Selection, work: Callable[[Connection, int], T]
    ) -> T | None:
        """Calls ``work`` with the run's key in a transaction, unless the run must be spared."""

        def attempt() -> T | None:
            with self._database.write() as connection:
                self._database.lock(connection, "run", run)
                chosen = runs.c.id == run, selection.condition(), ~_RUNNING
                key = connection.scalar(select(runs.c.key).where(*chosen))
                return None if key is None else work(connection, key)

        began = time.monotonic()
        result = patiently(attempt)
        _rest(began)
        return result

    def _shield_forks(self, connection: Connection, run: str, selection: Selection) -> None:
        """Gives a fork a copy of what it inherits, unless all runs that show it are chosen too."""
        lock_lineages(self._database, connection)
        for fork, spared in _readers(connection, run, selection):
            if spared:
                self._database.lock(connection, "run", fork)
                if connection.scalar(select(runs.c.key).filter_by(id=fork)) is not None:
                    copy_inherited(connection, fork)

    def _shrink_file(self) -> None:
        # The file shrinks when the log is written back. A long reader can prevent that.
        while self._wait_for_empty_log() and patiently(self._release_pages):
            pass

    def _wait_for_empty_log(self) -> bool:
        deadline = time.monotonic() + _LOG_SECONDS
        while space.empty_log(self._database) != 0:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        return True

    def _release_pages(self) -> bool:
        began = time.monotonic()
        with self._database.write() as connection:
            released = space.release_pages(connection, _PAGES_A_TURN)
        _rest(began)
        return released

    def _rewrite_tables(self) -> None:
        # Runs can hardly report meanwhile. We block the lease of the periodic jobs, so that no
        # server takes their silence for a loss.
        with self._database.write() as holder:
            self._database.lock(holder, "lease", JOBS_LEASE)
            holder.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            for table in metadata.sorted_tables:
                patiently(partial(self._rewrite, table.name))

    def _rewrite(self, table: str) -> None:
        # VACUUM FULL does the same, but cannot run in a transaction, so it has no lock timeout.
        with self._database.write() as connection:
            index = inspect(connection).get_pk_constraint(table)["name"]
            connection.exec_driver_sql(f'CLUSTER "{table}" USING "{index}"')
            connection.exec_driver_sql(f'ANALYZE "{table}"')


def _readers(connection: Connection, run: str, selection: Selection) -> list[tuple[str, bool]]:
    """The forks that read from ``run``, and whether each, or a run that reads it, is spared."""
    reads = runs.c.parent == run, runs.c.fork_copied.is_not(True), runs.c.fork_orphaned.is_not(True)
    found = select(runs.c.id, selection.condition() & ~_RUNNING).where(*reads).order_by(runs.c.id)
    return [
        (fork, not chosen or any(spared for _, spared in _readers(connection, fork, selection)))
        for fork, chosen in connection.execute(found).all()
    ]


def _rest(began: float) -> None:
    """Sleeps as long as we have worked, so that a server polling for SQLite's lock can get it."""
    time.sleep(time.monotonic() - began)
