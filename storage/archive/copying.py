"""Gives forks a copy of what they inherit, before their parent is deleted or thinned."""

from sqlalchemy import Connection, select, update

from trainmon.storage.archive.inherited import inherited_records
from trainmon.storage.archive.writer import RecordWriter
from trainmon.storage.attempts.lineage import lock_lineages, sources_of
from trainmon.storage.attempts.rows import load_attempts
from trainmon.storage.database import Database
from trainmon.storage.schema import runs


def release_forks(database: Database, connection: Connection, parent: str) -> None:
    """Makes the forks of ``parent`` independent of it. The caller holds the lock on ``parent``."""
    lock_lineages(database, connection)
    dependent = select(runs.c.id).where(runs.c.parent == parent, runs.c.fork_orphaned.is_not(True))
    for fork in sorted(connection.scalars(dependent)):
        database.lock(connection, "run", fork)
        if connection.scalar(dependent.where(runs.c.id == fork)) is None:
            continue  # It was deleted while we waited for its lock.
        copy_inherited(connection, fork)
        connection.execute(update(runs).where(runs.c.id == fork).values(fork_orphaned=True))


def copy_inherited(connection: Connection, fork: str) -> None:
    """After this, ``fork`` no longer reads its parent. The caller holds the locks on both."""
    # The fork keeps what its creator could read, whoever deletes the parent.
    sources = sources_of(connection, fork, 0, confined=False)
    attempts = load_attempts(connection, sources[0].run)
    writer = RecordWriter(connection, fork, attempts, is_fork=True)
    for record in inherited_records(sources, len(attempts)):
        writer.write(record)
    done = {"fork_copied": True, "loose": True, "revision": runs.c.revision + 1}
    connection.execute(update(runs).where(runs.c.id == fork).values(done))
