"""The mean and range of one series over many workers, which grows as their points arrive."""

from collections.abc import Iterator, Mapping
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from trainmon.app.curves.numerics import Floats, Smoother, Steps, make_points
from trainmon.reports.limits import MAX_STEP
from trainmon.storage.codec import POINT, Records, join
from trainmon.storage.series import downsample
from trainmon.storage.series.across import Snapshot
from trainmon.storage.series.bulk import Head

# Sums are kept scaled, so that they cannot overflow. A power of two changes no digit.
_SCALE = 2.0**-21
_EMPTY = {
    "lines": 0.0,
    "time": 0.0,
    "finite": 0.0,
    "sum": 0.0,
    "smoothed": 0.0,
    "lower": np.nan,
    "upper": np.nan,
    "low": np.nan,
    "high": np.nan,
    "bad": 0.0,
}
"""A slot's figures. ``lower`` and ``upper`` are smoothed, and ``bad`` sums the non-finite."""


class Tally:
    """Has a slot for each step that any worker has. It is a ``Source`` of the mean.

    With a ``width``, that many steps share a slot. Not thread-safe.
    """

    def __init__(self, smoothing: float, width: int = 1) -> None:
        self._smoothing, self._width = smoothing, width
        self._clear()

    def _clear(self) -> None:
        self.heads: Mapping[int, Head] = {}
        self.steps: Steps = np.empty(0, np.int64)
        self._slots: dict[str, Floats] = {name: np.empty(0) for name in _EMPTY}
        self._smoothers: dict[int, Smoother] = {}
        self._own: dict[int, tuple[float, float, float, float]] = {}
        """Each worker's scaled sum, and its lowest, highest and last value."""

    def update(self, snapshot: Snapshot) -> None:
        if not snapshot.follows(self.heads):
            self._clear()
        try:
            for portion in snapshot.since(self.heads):
                self._add(portion)
        except BaseException:
            self._clear()
            raise
        expected = sum(head.points for head in snapshot.heads.values())
        if self.heads and self._slots["lines"].sum() != expected:
            self._clear()  # Points were put between the old ones.
            self.update(snapshot)
        self.heads = snapshot.heads

    def is_aligned(self) -> bool:
        """Whether every worker has each step between its first and last, so that none is missed."""
        spans = np.array([(h.first_step, h.last_step, h.points) for h in self.heads.values()])
        first, last = np.searchsorted(self.steps, spans[:, :2].T)
        return self._width == 1 and bool((last - first + 1 == spans[:, 2]).all())

    def outliers(self, most: int) -> list[int]:
        """Workers with a non-finite value, and those with an extreme mean, value or last value."""
        workers = np.array(list(self._own))
        sums, lowest, highest, last = np.array(list(self._own.values())).T
        heads = [self.heads[worker] for worker in self._own]
        bad = np.array([head.non_finite for head in heads])
        means = sums / (np.array([head.points for head in heads]) - bad)
        # The worker with the most non-finite values had them first.
        broken = np.argsort(-bad, kind="stable")[: min(np.count_nonzero(bad), most // 2 + 1)]
        figures = (-means, means, -highest, lowest, -last, last)
        ranked = np.array([np.argsort(each, kind="stable")[:most] for each in figures])
        chosen = dict.fromkeys(workers[[*broken, *ranked.T.flat]].tolist())
        return sorted(list(chosen)[:most])

    def at(self, steps: Steps) -> dict[str, list[float | None] | None]:
        """The fields of a combined ``Curve``, at some of the steps."""
        places = np.searchsorted(self.steps, steps)
        slots = {name: column[places] for name, column in self._slots.items()}
        some = slots["finite"] > 0
        left = some & (slots["finite"] < slots["lines"])
        fields = {name: np.where(some, slots[name], slots["bad"]) for name in ("lower", "upper")}
        if self._smoothing:
            fields["smoothed"] = _mean(slots, "smoothed")
        pairs = zip(left.tolist(), slots["bad"].tolist(), strict=True)
        left_out = [bad if is_left else None for is_left, bad in pairs]
        lists = {name: column.tolist() for name, column in fields.items()}
        return {"left_out": left_out if left.any() else None, **lists}

    def outline(self, most: int, start: int = 0, stop: int = MAX_STEP) -> Records:
        """Keeps each bucket's lowest and highest point of any worker, and its first non-finite."""
        span = slice(np.searchsorted(self.steps, start), np.searchsorted(self.steps, stop, "right"))
        steps, slots = self.steps[span], {name: own[span] for name, own in self._slots.items()}
        if len(steps) > most:
            places = _extremes(steps, slots, most)
            steps, slots = steps[places], {name: own[places] for name, own in slots.items()}
        return make_points(steps, _mean(slots, "sum"), slots["time"] / slots["lines"] / 1e6)

    def pieces(self, start: int = 0, stop: int = MAX_STEP) -> Iterator[Records]:
        if len(points := self.outline(len(self.steps), start, stop)):
            yield points

    def superseded(self, most: int | None) -> Records:
        return np.empty(0, POINT)

    def _add(self, portion: list[tuple[int, Records]]) -> None:
        points = join([own for _, own in portion], POINT)
        values = shown = np.ascontiguousarray(points["value"])
        if self._smoothing:
            shown = np.concatenate([self._smoother(w)(own["value"]) for w, own in portion])
        places = self._places(points["step"] - points["step"] % self._width)
        finite = np.isfinite(values)
        good, smooth = np.where(finite, values, np.nan), np.where(finite, shown, np.nan)
        scaled = np.where(finite, values * _SCALE, 0.0)
        changes = {
            "lines": (np.add, np.ones(len(values))),
            "time": (np.add, points["time"].astype(float)),
            "finite": (np.add, finite.astype(float)),
            "sum": (np.add, scaled),
            "smoothed": (np.add, np.where(finite, shown * _SCALE, 0.0)),
            "lower": (np.fmin, smooth),
            "upper": (np.fmax, smooth),
            "low": (np.fmin, good),
            "high": (np.fmax, good),
            "bad": (np.add, np.where(finite, 0.0, values)),
        }
        for name, (operation, operands) in changes.items():
            operation.at(self._slots[name], places, operands)
        ends = np.cumsum([len(own) for _, own in portion])
        starts, workers = np.append(0, ends[:-1]), [worker for worker, _ in portion]
        before = np.array([self._own.get(each, (0.0, np.nan, np.nan, 0.0)) for each in workers]).T
        after = (
            before[0] + np.add.reduceat(scaled, starts),
            np.fmin(before[1], np.fmin.reduceat(good, starts)),
            np.fmax(before[2], np.fmax.reduceat(good, starts)),
            good[ends - 1],
        )
        self._own.update(zip(workers, map(tuple, np.transpose(after).tolist()), strict=True))

    def _smoother(self, worker: int) -> Smoother:
        if worker not in self._smoothers:
            self._smoothers[worker] = Smoother(self._smoothing)
        return self._smoothers[worker]

    def _places(self, steps: Steps) -> NDArray[np.intp]:
        """The slots of ``steps``. It adds those that are missing."""
        places = np.searchsorted(self.steps, steps)
        known = places < len(self.steps)
        known[known] = self.steps[places[known]] == steps[known]
        if known.all():
            return places
        new = np.unique(steps[~known])
        gaps = np.searchsorted(self.steps, new)
        self.steps = np.insert(self.steps, gaps, new)
        for name, empty in _EMPTY.items():
            self._slots[name] = np.insert(self._slots[name], gaps, empty)
        return np.searchsorted(self.steps, steps)


def _mean(slots: Mapping[str, Floats], name: str) -> Floats:
    return np.where(slots["finite"] > 0, slots[name] / slots["finite"] / _SCALE, slots["bad"])


def _extremes(steps: Steps, slots: Mapping[str, Floats], most: int) -> NDArray[np.intp]:
    broken = np.flatnonzero(slots["finite"] < slots["lines"])
    buckets = downsample.bucket_count(most, non_finite=bool(len(broken)))
    bucket = steps >> downsample.shift_for(int(steps[0]), int(steps[-1]), buckets)
    starts = np.append(0, np.flatnonzero(bucket[1:] != bucket[:-1]) + 1)
    ends = [np.array([0, len(steps) - 1]), broken[np.unique(bucket[broken], return_index=True)[1]]]
    peaks = (
        downsample.first_extremes(np.where(slots["finite"] > 0, slots[name], never), starts, which)
        for name, which, never in (("low", np.minimum, np.inf), ("high", np.maximum, -np.inf))
    )
    return np.unique(np.concatenate(list(chain(ends, peaks))))
