"""Answers a query for curves. A mean over one run's workers comes from a tally, if it can."""

from contextlib import suppress
from typing import cast

import numpy as np

from trainmon.app.curves.build import Line, breaks_of, combine, read_lines, trend_of
from trainmon.app.curves.tallies import Tallies
from trainmon.app.curves.views import Curve, CurveQuery
from trainmon.storage.errors import NotFoundError
from trainmon.storage.store import Store
from trainmon.storage.views import Scope

# Up to this many workers, one that lacks a step is interpolated there. That reads all their points.
_MOST_INTERPOLATED = 64
# Workers take their system figures at different moments. This is longer than a heartbeat's pause.
_SYSTEM_SLOT_MS = 10_000
_OUTLIER_POINTS = 500


def read_curves(store: Store, tallies: Tallies, query: CurveQuery) -> list[Curve]:
    curves = []
    # NaN and infinity are valid data here, so NumPy must not warn about them.
    with np.errstate(all="ignore"):
        for series in query.series:
            mean, outliers = _tallied(store, tallies, query, series)
            if mean:
                curves.append(mean)
            elif not query.combine:
                curves.extend(line.curve() for line in read_lines(store, query, series))
            elif lines := list(read_lines(store, query, series)):
                curves.append(combine(lines, query))
            for worker in outliers:
                most = min(query.points, _OUTLIER_POINTS)
                curves.append(Line(store, query, query.run[0], worker, series, most).curve())
    return curves


def _tallied(
    store: Store, tallies: Tallies, query: CurveQuery, series: str
) -> tuple[Curve | None, list[int]]:
    """The mean, unless it must be made from whole lines, and the workers that stand out."""
    (run, *others), (scope, _, name) = query.run, series.partition(":")
    workers = None if query.all_workers else frozenset(query.worker)
    several = workers is None or len(workers) == len(query.worker) > 1
    if not (query.combine and several and scope in ("metric", "system")) or others:
        return None, []
    width = _SYSTEM_SLOT_MS if scope == "system" else 1
    with (
        suppress(NotFoundError),
        tallies.use((run, series, workers), query.smoothing, width) as tally,
    ):
        with store.across.snapshot(run, cast(Scope, scope), name, workers) as snapshot:
            tally.update(snapshot)
        if not tally.heads:
            return None, []
        outliers = tally.outliers(query.outliers) if query.outliers else []
        if snapshot.inherits or not (len(tally.heads) > _MOST_INTERPOLATED or tally.is_aligned()):
            return None, outliers
        line = Line(store, query, run, min(tally.heads), series, query.points, tally)
        steps, values = line.points["step"], line.points["value"]
        mean = Curve.model_construct(
            run=None,
            worker=None,
            series=series,
            steps=steps.tolist(),
            x=line.x.tolist(),
            values=values.tolist(),
            trend=trend_of(query, steps, line.x, values),
            breaks=breaks_of([line], steps),
        )
        return mean.model_copy(update=tally.at(steps)), outliers
    return None, []
