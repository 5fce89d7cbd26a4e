"""The attempts of a run that one transaction works with."""

from collections.abc import Iterable

from sqlalchemy import BigInteger, Connection, Double, bindparam, case, update

from trainmon.storage.attempts.rows import (
    HEALTHS,
    AttemptRow,
    by_worker,
    load_attempts,
    load_attempts_of,
    reached_by,
    settle_run,
)
from trainmon.storage.schema import runs
from trainmon.storage.views import Health

_updated, _step = bindparam("_updated", type_=Double), bindparam("_step", type_=BigInteger)
_ADVANCE = (
    update(runs)
    .where(runs.c.key == bindparam("_key"))
    .values(
        revision=runs.c.revision + 1,
        updated=case((runs.c.updated < _updated, _updated), else_=runs.c.updated),
        last_step=case(
            (runs.c.last_step.is_(None) | (runs.c.last_step < _step), _step),
            else_=runs.c.last_step,
        ),
    )
)


class Roster:
    """Reads only the workers that report, for as long as they only go on training.

    So the usual batch costs the same in a run of any size. The caller holds the run's lock.
    """

    def __init__(
        self, connection: Connection, run: int, health: Health, workers: Iterable[int]
    ) -> None:
        """``health`` is the run's."""
        self._connection, self._run = connection, run
        self._milder = HEALTHS[min(HEALTHS.index(health) + 1, len(HEALTHS) - 1)]
        """Healths from this one on are hidden by the run's, so they are all the same to it."""
        self.loaded = load_attempts_of(connection, run, workers)
        """The attempts of ``workers``, and of all others once ``everyone`` has been called."""
        self._workers = by_worker(self.loaded)
        self._before = {
            worker: (self._standing(own), _reached(own)) for worker, own in self._workers.items()
        }
        self._whole = False

    def of(self, worker: int) -> list[AttemptRow]:
        return self._workers.get(worker, [])

    def add(self, attempt: AttemptRow) -> None:
        self.everyone().append(attempt)
        self._workers.setdefault(attempt.worker, []).append(attempt)

    def everyone(self) -> list[AttemptRow]:
        if not self._whole:
            stored = load_attempts(self._connection, self._run)
            self.loaded += [each for each in stored if each.worker not in self._workers]
            self._whole = True
        return self.loaded

    def settle(self, **more: object) -> None:
        """Does what ``settle_run`` does."""
        reached = {worker: _reached(own) for worker, own in self._workers.items()}
        if self._whole or any(
            self._standing(self._workers[worker]) != standing or reached[worker] < step
            for worker, (standing, step) in self._before.items()
        ):
            settle_run(self._connection, self.everyone(), **more)
            return
        step, updated = max(reached.values()), max(each.updated for each in self.loaded)
        latest = {"_key": self._run, "_updated": updated, "_step": None if step < 0 else step}
        self._connection.execute(_ADVANCE, {**latest, **more})

    def _standing(self, own: list[AttemptRow]) -> list[object]:
        """All that the run's status, health and start take from one worker's attempts."""
        return [
            (
                min(each.health, self._milder, key=HEALTHS.index),
                (each.status, each.beside, each.started, each.position),
                (each.found_earlier, bool(each.loops), each.status == "running" or each.updated),
            )
            for each in own
        ]


def _reached(own: list[AttemptRow]) -> int:
    step = reached_by(own)
    return -1 if step is None else step
