"""One interface for reading metrics, system figures and tensor statistics."""

import re
from collections.abc import Callable, Iterator
from typing import Literal, Protocol, cast

import numpy as np

from trainmon.app.curves.numerics import Floats, Sampler, Steps, epoch_starts, make_points
from trainmon.reports import limits, metrics
from trainmon.reports.base import Kind
from trainmon.reports.statistics import BASIC, COUNTS
from trainmon.storage.codec import Records
from trainmon.storage.errors import NotFoundError
from trainmon.storage.series import downsample
from trainmon.storage.series.across import OWN_GPU
from trainmon.storage.store import Store
from trainmon.storage.views import Scope, SeriesQuery, TensorQuery


class Source(Protocol):
    """One series of one worker. Raises ``NotFoundError`` if there is none."""

    def outline(self, most: int, start: int = 0, stop: int = limits.MAX_STEP) -> Records:
        """Returns at most ``most`` stored points, including spikes and non-finite values."""

    def superseded(self, most: int | None) -> Records:
        """Like ``outline``, but for the superseded points. None gives all of them."""

    def pieces(self, start: int = 0, stop: int = limits.MAX_STEP) -> Iterator[Records]:
        """All points, in pieces that are not empty."""


class StoredSeries:
    def __init__(self, store: Store, run: str, worker: int, scope: Scope, name: str) -> None:
        self._store, self._run, self._scope = store, run, scope
        self._query = SeriesQuery.model_construct(name=name, worker=worker)

    def outline(self, most: int, start: int = 0, stop: int = limits.MAX_STEP) -> Records:
        return self._read(points=most, start=start, stop=stop)

    def superseded(self, most: int | None) -> Records:
        return self._read(points=most, superseded="only")

    def pieces(self, start: int = 0, stop: int = limits.MAX_STEP) -> Iterator[Records]:
        query = self._query.model_copy(update={"start": start, "stop": stop})
        return self._store.series.pieces(self._run, query, self._scope)

    def _read(self, **choice: int | Literal["only"] | None) -> Records:
        query = self._query.model_copy(update=choice)
        series = self._store.series.read(self._run, query, self._scope)
        return make_points(series.steps, series.values, series.times)


class TensorSeries:
    """One statistic of one tensor. Counts are converted to shares of the tensor's elements."""

    def __init__(self, store: Store, run: str, query: TensorQuery, statistic: str) -> None:
        self._store, self._run, self._query, self._statistic = store, run, query, statistic
        self._points, self._deviations = self._load(superseded=False)

    def outline(self, most: int, start: int = 0, stop: int = limits.MAX_STEP) -> Records:
        return _thinned(self._between(start, stop), most)

    def superseded(self, most: int | None) -> Records:
        every, _ = self._load(superseded=True)
        return _thinned(every[~np.isin(every, self._points)], most)

    def pieces(self, start: int = 0, stop: int = limits.MAX_STEP) -> Iterator[Records]:
        if len(points := self._between(start, stop)):
            yield points

    def deviations(self, steps: Steps) -> Floats:
        """The tensor's standard deviation at some of its steps."""
        return self._deviations[np.searchsorted(self._points["step"], steps)]

    def _between(self, start: int, stop: int) -> Records:
        return self._points[(self._points["step"] >= start) & (self._points["step"] <= stop)]

    def _load(self, *, superseded: bool) -> tuple[Records, Floats]:
        query = self._query.model_copy(update={"superseded": superseded})
        history = self._store.tensors.history(self._run, query)
        if self._statistic not in (*BASIC, "spread"):
            if (own := history.extra.get(self._statistic)) is None:
                raise NotFoundError(f"{query.name!r} has no statistic {self._statistic!r}")
            return make_points(own.steps, own.values, own.times), np.empty(0)
        column = getattr(history, "mean" if self._statistic == "spread" else self._statistic)
        values = np.array(column, float)
        if self._statistic in COUNTS:
            values /= np.maximum(np.sum([getattr(history, name) for name in COUNTS], axis=0), 1)
        measured = np.array([value is not None for value in column], bool)
        points = make_points(history.steps, values, history.times)
        return points[measured], np.array(history.std)[measured]


def _thinned(points: Records, most: int | None) -> Records:
    if most is None or len(points) <= most:
        return points
    first, last = points["step"][[0, -1]].tolist()
    buckets = downsample.bucket_count(most, non_finite=True)
    return downsample.reduce(points, downsample.shift_for(first, last, buckets))


def _of_own_gpu(store: Store, run: str, worker: int, figure: str) -> str:
    """Finds the name of ``figure`` for the worker's own GPU, whose number differs between ranks.

    If the worker reports several GPUs, this takes the highest number, because a rank often leaves a
    stray tensor on the first.
    """
    listed = store.series.list(run, worker=worker, scope="system", search=f"/{figure}").metrics
    matches = (re.fullmatch(rf"gpu/(\d+)/{re.escape(figure)}", one.name) for one in listed)
    if not (found := [match for match in matches if match]):
        raise NotFoundError(f"worker {worker} has no GPU with the figure {figure}")
    return max(found, key=lambda match: int(match[1]))[0]


def open_source(store: Store, run: str, worker: int, address: str) -> Source:
    """``address`` is one of ``CurveQuery.series``."""
    origin, _, name = address.partition(":")
    kind, _, statistic = origin.partition(".")
    if origin == "system" and name.startswith(OWN_GPU):
        name = _of_own_gpu(store, run, worker, name.removeprefix(OWN_GPU))
    if not statistic:
        return StoredSeries(store, run, worker, cast(Scope, origin), name)
    query = TensorQuery.model_construct(kind=cast(Kind, kind), name=name, worker=worker)
    return TensorSeries(store, run, query, statistic)


def open_axis(store: Store, run: str, worker: int, x: str) -> Callable[[Records], Floats]:
    """Returns a function that maps points to their x values, or to NaN where there is none. Points
    must be passed in step order, also from one call to the next.
    """
    if x == "step":
        return lambda points: points["step"].astype(float)
    if x in ("time", "clock"):
        zero = store.runs.get(run).started if x == "time" else 0.0
        return lambda points: points["time"] / 1e6 - zero
    address = f"metric:{metrics.EPOCH}" if x == "epoch" else x
    try:
        pieces = open_source(store, run, worker, address).pieces()
    except NotFoundError:
        pieces = iter(())
    sample = Sampler(epoch_starts(pieces) if x == "epoch" else pieces, hold=x != "epoch")
    return lambda points: sample(points["step"])
