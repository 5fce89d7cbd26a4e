"""Reads many series of a run in a few queries. It knows nothing of what a fork inherits."""

from collections.abc import Collection, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from trainmon.reports.limits import MAX_STEP
from trainmon.storage.codec import Records, decode_pieces
from trainmon.storage.schema import series
from trainmon.storage.series.parts import within

_SERIES_A_QUERY = 400
# SQLAlchemy would compile a list of values anew for each query, which takes longer than running it.
_FROM_STEPS = """
WITH wanted (series, low) AS (VALUES {})
SELECT chunks.series, chunks.data FROM wanted JOIN chunks ON chunks.series = wanted.series
AND chunks.last_step >= wanted.low AND chunks.first_step >= coalesce((
    SELECT max(first_step) FROM chunks AS earlier
    WHERE earlier.series = wanted.series AND earlier.first_step <= wanted.low
), 0)
ORDER BY chunks.series, chunks.first_step
"""


class Head(NamedTuple):
    """The row of a series."""

    key: int
    worker: int
    name: str
    points: int
    first_step: int
    last_step: int
    non_finite: int
    superseded: int
    merged_time: float | None


_c = series.c
_HEADS = select(*(_c["count" if name == "points" else name] for name in Head._fields))


def load_heads(connection: Connection, run: int, *wanted: ColumnElement[bool]) -> list[Head]:
    """Those of the series that have points."""
    rows = connection.execute(_HEADS.where(_c.run == run, _c["count"] > 0, *wanted)).all()
    return list(map(Head._make, rows))


def points_from(connection: Connection, lows: Mapping[int, int]) -> Iterator[tuple[int, Records]]:
    """Given a step for each series' key, yields the keys with their points from that step on."""
    pairs = [f"({key:d}, {low:d})" for key, low in lows.items()]
    for start in range(0, len(pairs), _SERIES_A_QUERY):
        query = _FROM_STEPS.format(", ".join(pairs[start : start + _SERIES_A_QUERY]))
        for key, rows in groupby(connection.exec_driver_sql(query).all(), itemgetter(0)):
            points = decode_pieces(row[1] for row in rows)
            yield (
                key,
                within(points, lows[key], MAX_STEP) if points.item(0)[0] < lows[key] else points,
            )


def last_points(connection: Connection, heads: Collection[Head], most: int) -> dict[int, Records]:
    """The last ``most`` points of each series, by its key."""
    found: dict[int, Records] = {}
    reach = most
    while heads:
        # Steps may count tokens, so the guess is in the usual gap between steps.
        lows = {
            head.key: max(head.last_step - reach * _gap(head), head.first_step) for head in heads
        }
        found |= {key: points[-most:].copy() for key, points in points_from(connection, lows)}
        heads = [h for h in heads if len(found[h.key]) < most and lows[h.key] > h.first_step]
        reach *= 4
    return found


def _gap(head: Head) -> int:
    return max((head.last_step - head.first_step) // max(head.points - 1, 1), 1)
