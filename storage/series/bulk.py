"""Reads many series of a run in a few queries. It knows nothing of what a fork inherits."""

import json
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, select, text

from trainmon.reports.limits import MAX_STEP
from trainmon.storage.at_once import AtOnce
from trainmon.storage.codec import Records, decode_pieces
from trainmon.storage.schema import chunks, series
from trainmon.storage.series.parts import within

# Each series may bring a whole chunk, however few of its points are wanted.
_SERIES_A_QUERY = 200
_FROM_STEPS = """
SELECT chunks.series, chunks.first_step, chunks.data
FROM (SELECT CAST(key AS BIGINT) AS series, CAST(value AS BIGINT) AS low FROM {}) AS wanted
JOIN chunks ON chunks.series = wanted.series
AND chunks.last_step >= wanted.low AND chunks.first_step >= coalesce((
    SELECT max(first_step) FROM chunks AS earlier
    WHERE earlier.series = wanted.series AND earlier.first_step <= wanted.low
), 0)
"""
# A list of values would make a new statement of each query, which takes longer than running it.
_PAIRS = {"sqlite": "json_each(:lows)", "postgresql": "json_each_text(CAST(:lows AS json))"}
_COLUMNS = chunks.c["series", "first_step", "data"]
_CHUNKS = {
    dialect: AtOnce(select(text(_FROM_STEPS.format(pairs)).columns(*_COLUMNS).subquery()))
    for dialect, pairs in _PAIRS.items()
}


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
    found = AtOnce(_HEADS.where(_c.run == run, _c["count"] > 0, *wanted))
    return sorted(map(Head._make, found.rows(connection, {})))


def points_from(connection: Connection, lows: Mapping[int, int]) -> Iterator[tuple[int, Records]]:
    """Given a step for each series' key, yields the keys with their points from that step on."""
    query, pairs = _CHUNKS[connection.dialect.name], list(lows.items())
    for start in range(0, len(pairs), _SERIES_A_QUERY):
        some = json.dumps(dict(pairs[start : start + _SERIES_A_QUERY]))
        found = sorted(query.rows(connection, {"lows": some}), key=itemgetter(0, 1))
        for key, rows in groupby(found, itemgetter(0)):
            points, low = decode_pieces(map(itemgetter(2), rows)), lows[key]
            yield key, within(points, low, MAX_STEP) if points.item(0)[0] < low else points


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
