"""The last steps of every worker, by which workers are compared.

Reading them takes a few queries and a decompression for each series. So this process remembers
them, and adds the points that it stores itself. Each entry names the state of the attempts that it
was made from, and a reader uses it only if the database shows that state. So a batch that another
server has stored, or one that was rolled back, can make a read slower, but never wrong.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median

import numpy as np
from sqlalchemy import Connection

from trainmon.reports import metrics
from trainmon.reports.shards import BATCH_FINGERPRINT, FINGERPRINT
from trainmon.storage.attempts.rows import AttemptRow, by_worker, look_at_attempts, reached_by
from trainmon.storage.attempts.rows import taking_part as leaders
from trainmon.storage.codec import POINT, Records
from trainmon.storage.database import Database
from trainmon.storage.lookup import run_key
from trainmon.storage.schema import name_hash, series
from trainmon.storage.series.bulk import last_points, load_heads
from trainmon.storage.views import Scope, Status

RECENT_STEPS = 50
_PHASES = {
    "data": metrics.DATA_TIME,
    "forward": metrics.FORWARD_TIME,
    "backward": metrics.BACKWARD_TIME,
    "optimizer": metrics.OPTIMIZER_TIME,
}
_LAST: dict[Scope, tuple[str, ...]] = {
    "metric": (metrics.LOSS, metrics.GRADIENT_NORM),
    "system": ("process_memory", "process_cpu"),
}
"""Of these only the last value is kept."""
_WINDOWS = (metrics.STEP_TIME, *_PHASES.values(), FINGERPRINT, BATCH_FINGERPRINT)
# A worker takes about 12 KB.
_MOST_WORKERS = 4096

Stamp = list[tuple[int, float, str | None]]
Appended = Iterable[tuple[Scope, Mapping[str, Records]]]


def stamp_of(own: list[AttemptRow]) -> Stamp:
    """Changes whenever the worker's points may have."""
    return sorted([(each.key, each.seen, each.loops) for each in own])


@dataclass
class Recent:
    """One worker's last points, and what they come to. It does not change once it is shared."""

    stamp: Stamp
    windows: dict[str, bytes] = field(default_factory=dict)
    last: dict[str, float] = field(default_factory=dict)
    """The last loss, gradient norm, process memory and process CPU."""
    non_finite: frozenset[str] = frozenset()
    """Those of them that have ever been so."""
    first_timed: int = 0
    timed_steps: int = 0
    step_time: float | None = None
    phases: dict[str, float] = field(default_factory=dict)
    """These and ``step_time`` are medians."""

    def finite(self, name: str) -> dict[int, float]:
        """The finite ones of a time's or a fingerprint's last values, by step."""
        points = np.frombuffer(self.windows.get(name, b""), POINT)
        values = points["value"].tolist()
        pairs = zip(points["step"].tolist(), values, strict=True)
        if math.isfinite(sum(values)):
            return dict(pairs)
        return {step: value for step, value in pairs if math.isfinite(value)}

    def extended(self, stamp: Stamp, appended: Appended) -> "Recent":
        new = Recent(stamp, dict(self.windows), dict(self.last), self.non_finite)
        for scope, points in appended:
            for name in points.keys() & _LAST[scope]:
                values = points[name]["value"]
                new.last[name] = float(values[-1])
                if not np.isfinite(values).all():
                    new.non_finite |= {name}
            for name in points.keys() & _WINDOWS if scope == "metric" else ():
                both = new.windows.get(name, b"") + points[name][-RECENT_STEPS:].tobytes()
                new.windows[name] = both[-RECENT_STEPS * POINT.itemsize :]
        new._summarize()
        return new

    def _summarize(self) -> None:
        if not (steps := self.finite(metrics.STEP_TIME)):
            return
        phases = {phase: times for phase, name in _PHASES.items() if (times := self.finite(name))}
        self.first_timed, self.timed_steps = min(steps), len(steps)
        self.step_time = median(steps.values())
        self.phases = {phase: median(times.values()) for phase, times in phases.items()}
        if "backward" in phases:
            # Light steps have no phases, and all the recent ones may be light.
            timed = [step for step in phases["backward"] if step in steps]
            rest = [steps[step] for step in timed]
            for times in phases.values():
                rest = [left - times.get(step, 0) for step, left in zip(timed, rest, strict=True)]
            other = median(rest) if rest else self.step_time - sum(self.phases.values())
            self.phases["other"] = max(other, 0.0)


_Versions = tuple[Recent, ...]
"""The newest first. The one before it serves a reader whose snapshot is older."""


class RecentCache:
    """Thread-safe. A race between two threads costs one more read at worst."""

    def __init__(self) -> None:
        self._runs: OrderedDict[int, dict[int, _Versions]] = OrderedDict()
        self._lock = threading.Lock()

    def extend(self, run: int, worker: int, before: Stamp, now: Stamp, appended: Appended) -> None:
        """Says that a worker has gone from one state to the next just by appending these points."""
        workers = self._runs.get(run, {})
        if known := _at(workers.get(worker, ()), before):
            workers[worker] = known.extended(now, appended), known

    def read(
        self, connection: Connection, run: int, stamps: Mapping[int, Stamp]
    ) -> dict[int, Recent]:
        with self._lock:
            workers = self._runs.setdefault(run, {})
            self._runs.move_to_end(run)
            # A run with no workers yet counts too.
            held = sum(len(each) + 1 for each in self._runs.values())
            while held > _MOST_WORKERS and len(self._runs) > 1:
                held -= len(self._runs.popitem(last=False)[1]) + 1
        found, missing = {}, {}
        for worker, stamp in stamps.items():
            if known := _at(workers.get(worker, ()), stamp):
                found[worker] = known
            else:
                missing[worker] = stamp
        for worker, recent in _load(connection, run, missing).items() if missing else ():
            workers[worker] = recent, *workers.get(worker, ())[:1]
            found[worker] = recent
        return found


def _at(versions: _Versions, stamp: Stamp) -> Recent | None:
    for each in versions:
        if each.stamp == stamp:
            return each
    return None


def _load(connection: Connection, run: int, stamps: Mapping[int, Stamp]) -> dict[int, Recent]:
    points: dict[int, list[tuple[Scope, Mapping[str, Records]]]] = {each: [] for each in stamps}
    non_finite: dict[int, set[str]] = {each: set() for each in stamps}
    ranks = series.c.worker.between(min(stamps), max(stamps))
    if len(stamps) <= _MOST_WORKERS:
        ranks = series.c.worker.in_(stamps)
    wanted: list[tuple[Scope, tuple[str, ...], int]] = [("metric", _WINDOWS, RECENT_STEPS)]
    for scope, names, most in (*wanted, *((scope, names, 1) for scope, names in _LAST.items())):
        named = series.c.name_hash.in_(map(name_hash, names))
        heads = load_heads(connection, run, series.c.scope == scope, named, ranks)
        heads = [head for head in heads if head.worker in stamps]
        last = last_points(connection, heads, most)
        for head in heads:
            points[head.worker].append((scope, {head.name: last[head.key]}))
            if head.non_finite and most == 1:
                non_finite[head.worker].add(head.name)
    return {
        worker: Recent([], non_finite=frozenset(non_finite[worker])).extended(stamp, points[worker])
        for worker, stamp in stamps.items()
    }


class RecentStore:
    """Thread-safe. Raises ``NotFoundError`` for an unknown run."""

    def __init__(self, database: Database, cache: RecentCache) -> None:
        self._database, self._cache = database, cache

    def workers(self, run: str) -> list[tuple[int, Status, int | None, Recent]]:
        """The rank, status, last step and recent points of each worker of the latest start."""
        with self._database.read() as connection:
            key = run_key(connection, run)
            attempts = look_at_attempts(connection, key)
            own, current = by_worker(attempts), leaders(attempts)
            stamps = {each.worker: stamp_of(own[each.worker]) for each in current}
            recent = self._cache.read(connection, key, stamps)
        return [
            (each.worker, each.status, reached_by(own[each.worker]), recent[each.worker])
            for each in current
        ]
