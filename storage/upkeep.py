"""The database side of the server's periodic jobs."""

import time
from collections.abc import Collection

from sqlalchemy import bindparam, delete, exists, false, insert, select, true, update

from trainmon.storage.alerts import queue_alert
from trainmon.storage.attempts.rows import load_attempts, save_attempt, settle_run
from trainmon.storage.database import Database, clock
from trainmon.storage.lookup import find_run
from trainmon.storage.schema import attempts, leases, runs
from trainmon.storage.scope import visible
from trainmon.storage.series.writer import SeriesWriter
from trainmon.storage.tensors.writer import fold_samples

# A script that posts metrics over REST sends no heartbeats, and may post only once an epoch.
_UNANNOUNCED_SILENCE = 3600.0
# A longer gap between two checks counts as this long, since the server itself may have paused.
_LONGEST_GAP = 2.0
# Each check reads every running attempt, so very many are checked less often.
_REST_AN_ATTEMPT, _LONGEST_REST = 0.002, 1.4
_SERIES_A_FOLD = 200
_VIEWER = "viewer:"

JOBS_LEASE = "sweep"
"""The server that holds this lease runs the periodic jobs. Databases store it under this name."""


class Upkeep:
    """Thread-safe. Other servers may use the same database."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._looked = time.monotonic()
        self._silences: dict[tuple[int, float], float] = {}
        """For each attempt, the seconds during which we have seen no change of its ``seen``."""

    def lease(self, name: str, holder: str, seconds: float) -> bool:
        """Takes or renews a lease. Returns False if another holder has it. Zero seconds releases
        it.
        """
        own = leases.c.name == name
        with self._database.write() as connection:
            self._database.lock(connection, "lease", name)
            held, now = connection.execute(select(leases).where(own)).first(), clock(connection)
            if held and held.holder != holder and held.expires > now:
                return False
            connection.execute(delete(leases).where(own))
            connection.execute(
                insert(leases).values(name=name, holder=holder, expires=now + seconds)
            )
            return True

    def mark_viewed(self, runs: Collection[str], seconds: float) -> None:
        """Tells all servers that these runs have viewers. Any server may renew these leases."""
        rows = [{"lease": _VIEWER + run} for run in runs]
        with self._database.write() as connection:
            self._database.lock(connection, "lease", _VIEWER)
            now = clock(connection)
            over = (leases.c.holder == _VIEWER) & (leases.c.expires < now)
            connection.execute(delete(leases).where(over))
            connection.execute(delete(leases).where(leases.c.name == bindparam("lease")), rows)
            fresh = {"name": bindparam("lease"), "holder": _VIEWER, "expires": now + seconds}
            connection.execute(insert(leases).values(fresh), rows)

    def viewed(self) -> set[str]:
        """Returns the runs that are marked as having a viewer."""
        with self._database.read() as connection:
            held = (leases.c.holder == _VIEWER) & (leases.c.expires > clock(connection))
            names = connection.scalars(select(leases.c.name).where(held))
            return {name.removeprefix(_VIEWER) for name in names}

    def mark_lost(self, silence: float) -> None:
        """Marks an attempt as lost once it has sent nothing for ``silence`` seconds.

        Call this regularly. It adds up the time between calls, and so never compares the clocks of
        two servers.
        """
        if time.monotonic() - self._looked < min(
            len(self._silences) * _REST_AN_ATTEMPT, _LONGEST_REST
        ):
            return
        expected = attempts.c.announced | (attempts.c.seen < time.time() - _UNANNOUNCED_SILENCE)
        running = (
            select(runs.c.id, attempts.c.key, attempts.c.seen)
            .join_from(attempts, runs)
            .where(attempts.c.status == "running", expected)
        )
        with self._database.read() as connection:
            rows = connection.execute(running.where(visible(connection))).all()
        now, before = time.monotonic(), self._silences
        gap, self._looked = min(now - self._looked, _LONGEST_GAP), now
        self._silences = silences = {
            (key, seen): before[key, seen] + gap if (key, seen) in before else 0.0
            for _, key, seen in rows
        }
        silent = {sign for sign, seconds in silences.items() if seconds >= silence}
        for run in {run for run, key, seen in rows if (key, seen) in silent}:
            self._lose(run, silent)

    def forget_silences(self) -> None:
        """Restarts the count. Call it after a time in which this server could not watch the
        runs.
        """
        self._silences = {}

    def fold(self) -> bool:
        """Folds some tails of a run that has stopped. Returns whether there was any to fold."""
        # A run is "failed" as soon as one worker fails, but the others may still be reporting.
        # Folding then would make one tile per sample.
        at_work = exists().where(attempts.c.run == runs.c.key, attempts.c.status == "running")
        going = (runs.c.status == "running") | ((runs.c.status == "failed") & at_work)
        stopped = select(runs.c.id).where(runs.c.loose == true(), ~going)
        with self._database.read() as connection:
            run = connection.scalar(stopped.where(visible(connection)).limit(1))
        if run is None:
            return False
        with self._database.write() as connection:
            self._database.lock(connection, "run", run)
            key = find_run(connection, run)
            if key is not None and SeriesWriter(connection, key, []).fold(_SERIES_A_FOLD):
                fold_samples(connection, key)
                connection.execute(update(runs).where(runs.c.key == key).values(loose=false()))
        return True

    def _lose(self, run: str, silent: set[tuple[int, float]]) -> None:
        with self._database.write() as connection:
            self._database.lock(connection, "run", run)
            key = find_run(connection, run)
            rows = [] if key is None else load_attempts(connection, key)
            # An attempt that has reported since our check has a different `seen`.
            lost = [a for a in rows if a.status == "running" and (a.key, a.seen) in silent]
            for attempt in lost:
                attempt.status = "lost"
                save_attempt(connection, attempt)
                resumed = any(
                    other.worker == attempt.worker and other.order > attempt.order
                    for other in rows
                    if not other.beside
                )
                if not (attempt.beside or resumed):
                    queue_alert(connection, attempt, "lost")
            if lost:
                settle_run(connection, rows)
