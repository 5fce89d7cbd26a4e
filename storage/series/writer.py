"""Adds points to series: appends to a tail, folds tails into chunks, and merges late points.

All of it happens in the caller's transaction and under its lock on the run. So neither a crash nor
another server can leave or see a series half written.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from sqlalchemy import Connection, bindparam, delete, func, insert, select

from trainmon.reports import limits
from trainmon.storage.attempts.rows import INHERITED, AttemptRow
from trainmon.storage.attempts.supersede import Rewinds, first_steps_of
from trainmon.storage.attempts.timeline import Timeline
from trainmon.storage.bulk import insert_rows, select_rows, take_rows, update_rows
from trainmon.storage.codec import POINT, Records, decode_pieces, decode_points, encode_points, join
from trainmon.storage.schema import chunks, name_hash, series, superseded_chunks
from trainmon.storage.series import downsample
from trainmon.storage.views import Scope

N = TypeVar("N", int, float)

CHUNK_POINTS = 8192
SUMMARY_BUCKETS = {"fine": 128, "medium": 16, "coarse": 2}
# A series is folded after this many tails, and up to twice as many again. A fold rewrites the last
# chunk, and a tail of system figures has one point, so those are worth a fold less often.
_TAILS: dict[Scope, int] = {"metric": 16, "system": 64}
_NAMES_A_QUERY = 2000
# Up to this many points, a loop in Python is quicker than the calls into NumPy.
_SHORT = 64
_NEIGHBOURS, _GOLDEN = 16, (5**0.5 - 1) / 2


@dataclass
class _Series:
    key: int
    name: str
    count: int = 0
    non_finite: int = 0
    superseded: int = 0
    first_step: int | None = None
    last_step: int | None = None
    last: float | None = None
    last_time: float | None = None
    min: float | None = None
    max: float | None = None
    open_from: int | None = None
    tails: int = 0
    tail_points: int = 0
    starts: str = "{}"
    merged_time: float | None = None
    merged_from: int | None = None

    def mark_merged(self, points: Records, time: float) -> None:
        """Records that ``points`` were inserted, superseded or shown again at ``time``."""
        if len(steps := points["step"][points["attempt"] != INHERITED]):
            self.merged_time = max(self.merged_time or 0, time)
            self.merged_from = min(_present(self.merged_from, int(steps.min())))

    def set_last(self, point: tuple[int, int, float, int]) -> None:
        step, time, value, _ = point
        self.last_step, self.last_time = step, time / 1e6
        self.last = None if math.isnan(value) else value

    def columns(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("key", "name")}


class _Figures(NamedTuple):
    """The columns of a chunk that describe its points."""

    first_step: int
    last_step: int
    points: int
    non_finite: int
    min: float | None
    max: float | None


_FIGURES = ("first_step", "last_step", "count", "non_finite", "min", "max")
_TAIL = ("series", *_FIGURES, "data")
_LOADED = tuple(field.name for field in fields(_Series))
_SERIES = select(*series.c[_LOADED])
_TOP = select(func.max(series.c.position)).where(
    series.c.run == bindparam("run"),
    series.c.scope == bindparam("scope"),
    series.c.worker == bindparam("worker"),
)
_SAVED = (*_Series(0, "").columns(), "key")
_saved = attrgetter(*_SAVED)
_RANGE = (
    chunks.c.series == bindparam("series"),
    chunks.c.first_step.between(bindparam("low"), bindparam("high")),
)
_READ_RANGE = select(chunks.c.data).where(*_RANGE).order_by(chunks.c.first_step)
_NO_POINTS = np.empty(0, POINT)


class SeriesWriter:
    """Writes the series of one run within one transaction."""

    def __init__(
        self, connection: Connection, run: int, attempts: list[AttemptRow], updated: float = 0.0
    ) -> None:
        """``attempts`` has all those of the workers to write. ``updated`` is the run's."""
        self._connection, self._run, self._attempts = connection, run, attempts
        self._updated = updated
        self.merges = 0
        """How often it has done more than append."""

    @property
    def _now(self) -> float:
        """The time of the run's latest report, which is no earlier than any cause of a merge."""
        return max(self._updated, *(attempt.updated for attempt in self._attempts))

    def add(self, worker: int, scope: Scope, points: Mapping[str, Records]) -> list[str]:
        """Adds a worker's points, given by metric in the order in which they were logged.

        Returns the names that are left out because the worker has reached its limit of metrics.
        """
        rows = self._find(worker, scope, list(points))
        timeline = Timeline(other for other in self._attempts if other.worker == worker)
        windows = timeline.windows() if scope == "metric" else []
        never_rewound = len(timeline.attempts) <= 1 and not windows
        tails = []
        for row in rows:
            new, first_steps, rewind = points[row.name], first_steps_of(row.starts), None
            attempt = new.item(0)[-1]
            if attempt not in first_steps and attempt != INHERITED:
                rewind = int(new["step"][new["time"].argmin()])
                first_steps = {**first_steps, attempt: rewind}
                row.starts = json.dumps(first_steps)
            appends = _rises(new, after=row.last_step)
            if appends and (
                never_rewound or not Rewinds(timeline, windows, first_steps).hides(new).any()
            ):
                tails += self._append(row, new, _TAILS[scope])
            else:
                self._merge(row, new, Rewinds(timeline, windows, first_steps), rewind)
        insert_rows(self._connection, chunks, _TAIL, tails)
        self._save(rows)
        kept = {row.name for row in rows}
        return [name for name in points if name not in kept]

    def reconsider(self, worker: int, since: int = 0) -> None:
        """Decides again what is superseded, after the worker's timeline has changed.

        The caller promises that no shown point before the time ``since`` has become abandoned.
        """
        timeline = Timeline(attempt for attempt in self._attempts if attempt.worker == worker)
        windows = timeline.windows()
        found = _SERIES.where(series.c.run == self._run, series.c.worker == worker)
        for scope, own_windows in (("metric", windows), ("system", [])):
            rows = [_Series(*row) for row in self._connection.execute(found.filter_by(scope=scope))]
            for row in rows:
                first_steps = first_steps_of(row.starts)
                if len(first_steps) < 2 and not own_windows and not row.superseded:
                    continue
                rewinds = Rewinds(timeline, own_windows, first_steps)
                latest = max(row.last_time or 0, row.merged_time or 0) * 1e6
                if latest + 1 >= since:
                    first = self._first_abandoned(row, rewinds, since)
                    if first is not None:
                        self._merge(row, _NO_POINTS, rewinds, first)
                if row.superseded:
                    self._show_again(row, rewinds)
            self._save(rows)

    def fold(self, most: int) -> bool:
        """Folds the tails of at most ``most`` series. Returns whether that was all of them."""
        found = _SERIES.where(series.c.run == self._run, series.c.tails > 1).limit(most)
        rows = [_Series(*row) for row in self._connection.execute(found)]
        for row in rows:
            self._fold(row, _NO_POINTS)
        self._save(rows)
        return len(rows) < most

    def _find(self, worker: int, scope: Scope, names: list[str]) -> list[_Series]:
        """Returns the rows of ``names``. It creates the missing ones, up to the limit."""
        own = {"run": self._run, "scope": scope, "worker": worker}
        rows = []
        for start in range(0, len(names), _NAMES_A_QUERY):
            hashes = [name_hash(name) for name in names[start : start + _NAMES_A_QUERY]]
            found = select_rows(self._connection, series, _LOADED, own, ("name_hash", hashes))
            rows += [_Series(*row) for row in found]
        if len(rows) == len(names):
            return rows
        known = {row.name for row in rows}
        top = self._connection.scalar(_TOP, own)
        free = range(0 if top is None else top + 1, limits.METRICS)
        new = dict(zip((name for name in names if name not in known), free, strict=False))
        if not new:
            return rows
        blank = {**own, **_Series(0, "").columns()}
        made = [(name, name_hash(name), at, *blank.values()) for name, at in new.items()]
        insert_rows(self._connection, series, ("name", "name_hash", "position", *blank), made)
        return rows + self._find(worker, scope, list(new))

    def _save(self, rows: list[_Series]) -> None:
        update_rows(self._connection, series, _SAVED, [_saved(row) for row in rows])

    def _append(self, row: _Series, points: Records, tails: int) -> list[tuple[Any, ...]]:
        """Adds points that follow all others. Returns the tail that is still to be inserted."""
        tail = _describe(points)
        row.tails += 1
        row.tail_points += len(points)
        due = row.tail_points >= CHUNK_POINTS or (
            row.tails >= tails and row.tails >= tails + _stagger(row.key, 2 * tails)
        )
        if due:
            self._fold(row, points)
        elif row.open_from is None:
            row.open_from = tail.first_step
        if row.first_step is None:
            row.first_step = tail.first_step
        row.count += tail.points
        row.non_finite += tail.non_finite
        if tail.min is not None and tail.max is not None:
            row.min = tail.min if row.min is None else min(row.min, tail.min)
            row.max = tail.max if row.max is None else max(row.max, tail.max)
        row.set_last(points.item(-1))
        return [] if due else [(row.key, *tail, encode_points(points))]

    def _fold(self, row: _Series, more: Records) -> None:
        """Rewrites the open end of a series, with ``more`` points, as full chunks and a rest."""
        held = _NO_POINTS
        if row.open_from is not None and row.last_step is not None:
            held = self._take(row, row.open_from, row.last_step)
        points = join([held, more], POINT)
        pieces = [points[at : at + CHUNK_POINTS] for at in range(0, len(points), CHUNK_POINTS)]
        self._write(row, pieces)
        row.open_from = int(pieces[-1]["step"][0]) if len(points) % CHUNK_POINTS else None
        row.tails = row.tail_points = 0

    def _merge(self, row: _Series, points: Records, rewinds: Rewinds, rewind: int | None) -> None:
        """Rewrites, one at a time, the chunks that ``points`` or a rewind to a step touch."""
        self.merges += 1
        spans = self._spans(row) or [(0, 0)]
        row.mark_merged(points, self._now)
        points = points.take(np.argsort(points["step"], kind="stable"))
        parts = np.split(points, np.searchsorted(points["step"], [low for low, _ in spans[1:]]))
        for (low, high), part in zip(spans, parts, strict=True):
            if len(part) or (rewind is not None and high >= rewind):
                both = join([self._take(row, low, low), part], POINT)
                shown, hidden = rewinds.split(both)
                self._write(row, _even_pieces(both.take(shown)))
                self._supersede(row, both.take(hidden))
                row.mark_merged(both.take(hidden), self._now)
        self._recount(row)

    def _spans(self, row: _Series) -> list[tuple[int, int]]:
        """Folds the tails, and returns each chunk's first and last step."""
        if row.tails:
            self._fold(row, _NO_POINTS)
        found = select(chunks.c.first_step, chunks.c.last_step).where(chunks.c.series == row.key)
        return [(low, high) for low, high in self._connection.execute(found.order_by("first_step"))]

    def _first_abandoned(self, row: _Series, rewinds: Rewinds, since: int) -> int | None:
        """Returns the lowest step at which ``rewinds`` hides a shown point from ``since`` on."""
        # Below this step, the points from `since` on were appended, so they are all at the end.
        late = row.merged_time is not None and row.merged_time * 1e6 >= since
        in_order = row.merged_from if late and row.merged_from is not None else limits.MAX_STEP
        first = None
        for low, _ in reversed(self._spans(row)):
            span = {"series": row.key, "low": low, "high": low}
            points = decode_points(self._connection.execute(_READ_RANGE, span).scalar_one())
            if len(hidden := points["step"][rewinds.hides(points)]):
                first = int(hidden[0])
            if low <= in_order and points["time"].max() < since:
                break
        return first

    def _show_again(self, row: _Series, rewinds: Rewinds) -> None:
        """Merges the superseded points back in that are no longer abandoned."""
        old = superseded_chunks.c
        for key in self._connection.scalars(select(old.key).where(old.series == row.key)).all():
            points = decode_points(
                self._connection.execute(select(old.data).where(old.key == key)).scalar_one()
            )
            if not rewinds.hides(points).all():
                self._connection.execute(delete(superseded_chunks).where(old.key == key))
                row.superseded -= len(points)
                self._merge(row, points, rewinds, None)

    def _take(self, row: _Series, low: int, high: int) -> Records:
        """Removes and returns the chunks that begin within a range of steps."""
        own, span = {"series": row.key}, ("first_step", low, high)
        taken = take_rows(self._connection, chunks, ("first_step", "data"), own, span)
        return decode_pieces(data for _, data in sorted(taken, key=itemgetter(0)))

    def _write(self, row: _Series, pieces: list[Records]) -> None:
        if made := [_chunk(row.key, piece) for piece in pieces]:
            insert_rows(self._connection, chunks, tuple(made[0]), [(*m.values(),) for m in made])

    def _supersede(self, row: _Series, points: Records) -> None:
        row.superseded += len(points)
        for piece in _even_pieces(points):
            self._connection.execute(
                insert(superseded_chunks), {**_span(row.key, piece), "data": encode_points(piece)}
            )

    def _recount(self, row: _Series) -> None:
        own = chunks.c.series == row.key
        count, non_finite, row.min, row.max, row.first_step, last_chunk = self._connection.execute(
            select(
                func.sum(chunks.c["count"]),
                func.sum(chunks.c.non_finite),
                func.min(chunks.c.min),
                func.max(chunks.c.max),
                func.min(chunks.c.first_step),
                func.max(chunks.c.first_step),
            ).where(own)
        ).one()
        row.count, row.non_finite = int(count or 0), int(non_finite or 0)
        row.last = row.last_step = row.last_time = row.open_from = None
        if row.count:
            span = {"series": row.key, "low": last_chunk, "high": last_chunk}
            points = decode_points(self._connection.execute(_READ_RANGE, span).scalar_one())
            row.set_last(points.item(-1))
            row.open_from = last_chunk if len(points) < CHUNK_POINTS else None


def _stagger(key: int, span: int) -> int:
    """Spreads the folds of many series over time.

    Neighbours fold together, because their tails share the database's pages. Ranks have equally
    many series, so a remainder would give all ranks the same turns. Multiples of the golden ratio
    spread at any such spacing.
    """
    return int(key // _NEIGHBOURS * _GOLDEN % 1 * span)


def _present(*values: N | None) -> Iterable[N]:
    return (value for value in values if value is not None)


def _even_pieces(points: Records) -> list[Records]:
    return np.array_split(points, math.ceil(len(points) / CHUNK_POINTS)) if len(points) else []


def _span(key: int, points: Records) -> dict[str, Any]:
    steps = points["step"]
    return {"series": key, "first_step": int(steps[0]), "last_step": int(steps[-1])}


def _rises(points: Records, after: int | None) -> bool:
    steps = points["step"]
    if after is not None and steps.item(0) <= after:
        return False
    if len(steps) > _SHORT:
        return bool((steps[1:] > steps[:-1]).all())
    return len(steps) == 1 or (listed := steps.tolist()) == sorted(set(listed))


def _describe(points: Records) -> _Figures:
    count, steps, values = len(points), points["step"], points["value"]
    span = steps.item(0), steps.item(-1), count
    if count <= _SHORT and math.isfinite(sum(listed := values.tolist())):
        return _Figures(*span, 0, min(listed), max(listed))
    if not len(finite := values[np.isfinite(values)]):
        return _Figures(*span, count, None, None)
    return _Figures(*span, count - len(finite), float(finite.min()), float(finite.max()))


def _chunk(key: int, points: Records) -> dict[str, Any]:
    chunk: dict[str, Any] = dict(zip(_FIGURES, _describe(points), strict=True))
    chunk |= {"series": key, "data": encode_points(points)}
    summary = points
    for level, buckets in SUMMARY_BUCKETS.items():
        chunk[level] = chunk[f"{level}_shift"] = None
        # A summary that is not far smaller than its chunk would only take space.
        if len(points) >= 48 * buckets:
            shift = downsample.shift_for(chunk["first_step"], chunk["last_step"], buckets)
            summary = downsample.reduce(summary, shift)
            chunk[level], chunk[f"{level}_shift"] = summary.tobytes(), shift
    return chunk
