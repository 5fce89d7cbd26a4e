"""Turns stored series into curves."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from trainmon.app.curves.numerics import (
    Floats,
    Sampler,
    Steps,
    fit_trend,
    make_points,
    smoothed_pieces,
)
from trainmon.app.curves.sources import Source, TensorSeries, open_axis, open_source
from trainmon.app.curves.views import Curve, CurveQuery, Points, Trend
from trainmon.reports.limits import ANSWER_VALUES, MAX_STEP
from trainmon.storage.codec import POINT, Records, join, microseconds
from trainmon.storage.errors import LimitError, NotFoundError
from trainmon.storage.series import downsample
from trainmon.storage.store import Store

# When many lines are combined, each still needs enough points to show its spikes.
_FEWEST_POINTS = 50
# Workers sample their system figures at different moments, up to one heartbeat apart. So each value
# counts for this long. Otherwise the newest mean would include only the worker that reported last.
_SYSTEM_VALID_MS = 15_000


class Line:
    """One series of one worker, with the points that a chart of it shows."""

    def __init__(
        self,
        store: Store,
        query: CurveQuery,
        run: str,
        worker: int,
        series: str,
        most: int,
        source: Source | None = None,
    ) -> None:
        self._store, self._query, self._most = store, query, most
        self.run, self.worker, self.series = run, worker, series
        self.source = source or open_source(store, run, worker, series)
        self.points = self.source.outline(most)
        self.x = self._place(self.points)
        # Keep the coarse points on both sides, so that the line continues past the chart's edges.
        if span := self.steps_between(query.low, query.high, beyond=1):
            steps = self.points["step"]
            before, after = self.points[steps < span[0]], self.points[steps > span[1]]
            self.points = join([before, self.source.outline(most, *span), after], POINT)
            self.x = self._place(self.points)

    def steps_between(
        self, low: float | None, high: float | None, beyond: int = 0
    ) -> tuple[int, int] | None:
        """Converts a range of x to a range of steps. If x is not the step, the range is widened by
        ``beyond`` points on each side.
        """
        if low is None or high is None or not len(self.points):
            return None
        if self._query.x == "step":
            first, last = max(math.ceil(low), 0), min(math.floor(high), MAX_STEP)
            return (first, last) if first <= last else None
        inside = (self.x >= low) & (self.x <= high)
        if beyond:
            # The whole range may lie between two points of the outline.
            inside[1:] |= (self.x[:-1] < low) & (self.x[1:] > high)
        if not len(found := np.flatnonzero(inside)):
            return None
        ends = [max(found[0] - beyond, 0), min(found[-1] + beyond, len(inside) - 1)]
        first, last = self.points["step"][ends].tolist()
        return first, last

    def values_at(self, steps: Steps, smoothing: float = 0) -> Floats:
        pieces = self.source.pieces()
        return Sampler(smoothed_pieces(pieces, smoothing) if smoothing else pieces, hold=False)(
            steps
        )

    def trend(self) -> Trend | None:
        span = self.steps_between(self._query.trend_low, self._query.trend_high)
        return fit_trend(self.source.pieces(*span)) if span else None

    def band(self, points: Records) -> tuple[Floats, Floats] | None:
        """The lower and upper edge at some of its points, if the series has a band."""
        if not self.series.partition(":")[0].endswith(".spread"):
            return None
        assert isinstance(self.source, TensorSeries)
        spread = 2 * self.source.deviations(points["step"])
        return points["value"] - spread, points["value"] + spread

    def restarts(self) -> Steps:
        """On a time axis, the steps of the points that are the first after a restart."""
        if self._query.x not in ("time", "clock"):
            return np.empty(0, np.int64)
        starts = np.sort(microseconds(self._store.runs.restarts(self.run, self.worker)))
        attempts = np.searchsorted(starts, self.points["time"], "right")
        return np.asarray(self.points["step"][1:][np.diff(attempts) != 0])

    def curve(self) -> Curve:
        steps, values = self.points["step"], self.points["value"]
        curve = Curve.model_construct(
            run=self.run,
            worker=self.worker,
            series=self.series,
            steps=steps.tolist(),
            x=self.x.tolist(),
            values=values.tolist(),
            trend=self.trend(),
            breaks=breaks_of([self], steps),
        )
        if self._query.smoothing:
            curve.smoothed = self.values_at(steps, self._query.smoothing).tolist()
        if band := self.band(self.points):
            curve.lower, curve.upper = (edge.tolist() for edge in band)
        if self._query.superseded and len(old := self.source.superseded(self._most)):
            curve.superseded = Points.model_construct(
                steps=old["step"].tolist(),
                x=self._place(old).tolist(),
                values=old["value"].tolist(),
            )
        return curve

    def _place(self, points: Records) -> Floats:
        return open_axis(self._store, self.run, self.worker, self._query.x)(points)


def _counted(rows: Floats, present: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The finite values, so that one diverged line does not hide the others' mean. At a step that
    has none, the mean is not finite either.
    """
    finite = np.isfinite(rows)
    return np.where(finite.any(axis=0), finite, present)


def _left_out(rows: Floats, present: NDArray[np.bool_]) -> list[float | None] | None:
    left = present & ~_counted(rows, present)
    if not left.any():
        return None
    first = rows[left.argmax(axis=0), np.arange(rows.shape[1])].tolist()
    return [value if count else None for value, count in zip(first, left.sum(axis=0), strict=True)]


def breaks_of(lines: list[Line], steps: Steps) -> list[int]:
    """The indexes among ``steps`` at which one of the lines goes on after a restart."""
    found = np.unique(np.searchsorted(steps, np.concatenate([line.restarts() for line in lines])))
    return [int(index) for index in found if 0 < index < len(steps)]


def trend_of(query: CurveQuery, steps: Steps, x: Floats, values: Floats) -> Trend | None:
    """Of a combined curve."""
    if query.trend_low is None or query.trend_high is None:
        return None
    chosen = (x >= query.trend_low) & (x <= query.trend_high)
    return fit_trend([make_points(steps[chosen], values[chosen])])


def combine(lines: list[Line], query: CurveQuery, steps: Steps | None = None) -> Curve:
    """Averages the lines at ``steps``, or else at every step that any of them shows. A line that
    has no point at such a step is interpolated.
    """
    if steps is None:
        steps = np.unique(np.concatenate([line.points["step"] for line in lines]))
    # The arrays below have a value for each line and step.
    steps = steps[downsample.spread(len(steps), ANSWER_VALUES // len(lines))]
    ends = [line.points["step"][[0, -1]] for line in lines]
    nearest = np.array([steps.clip(first, last) for first, last in ends])
    present = abs(nearest - steps) <= (
        _SYSTEM_VALID_MS if lines[0].series.startswith("system:") else 0
    )

    def values_of(smoothing: float) -> Floats:
        rows = [line.values_at(own, smoothing) for line, own in zip(lines, nearest, strict=True)]
        return np.where(present, rows, np.nan)

    def mean(rows: Floats) -> Floats:
        return np.asarray(np.mean(rows, axis=0, where=_counted(rows, present)))

    raw = values_of(0)
    shown = values_of(query.smoothing) if query.smoothing else raw
    places = [make_points(line.points["step"], line.x) for line in lines]
    along = [Sampler([points], hold=False)(steps) for points in places]
    x = np.asarray(np.mean(along, axis=0, where=nearest == steps))
    values = mean(raw)
    return Curve.model_construct(
        run=None,
        worker=None,
        series=lines[0].series,
        steps=steps.tolist(),
        x=(steps.astype(float) if query.x == "step" else x).tolist(),
        values=values.tolist(),
        smoothed=mean(shown).tolist() if query.smoothing else None,
        lower=np.fmin.reduce(np.where(_counted(shown, present), shown, np.nan)).tolist(),
        upper=np.fmax.reduce(np.where(_counted(shown, present), shown, np.nan)).tolist(),
        left_out=_left_out(raw, present),
        trend=trend_of(query, steps, x, values),
        breaks=breaks_of(lines, steps),
    )


def read_lines(store: Store, query: CurveQuery, series: str) -> Iterator[Line]:
    """The line of each worker that has points of ``series``."""
    owners = owners_of(store, query)
    most = (
        max(query.points // max(len(owners), 1), _FEWEST_POINTS) if query.combine else query.points
    )
    for run, worker in owners:
        with suppress(NotFoundError):
            if len((line := Line(store, query, run, worker, series, most)).points):
                yield line


def owners_of(store: Store, query: CurveQuery) -> list[tuple[str, int]]:
    """The runs and workers that are asked for. Raises ``LimitError`` if they are too many."""
    owners = [(run, worker) for run in query.run for worker in _workers(store, query, run)]
    if query.all_workers:
        try:
            query.check_size(len(owners))
        except ValueError as error:
            raise LimitError(str(error)) from None
    return owners


def _workers(store: Store, query: CurveQuery, run: str) -> list[int]:
    if query.all_workers:
        with suppress(NotFoundError):
            return [state.worker for state in store.runs.workers(run)]
    return query.worker or [store.runs.first_worker(run)]
