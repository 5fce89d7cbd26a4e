"""Removes old samples of one run, from its sample rows and from its tiles."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, delete, func, insert, select

from trainmon.storage.codec import microseconds
from trainmon.storage.schema import samples, tensors, tiles
from trainmon.storage.tensors.blocks import Block
from trainmon.storage.tensors.writer import of_kind, tile_row

# A part reads about this many records, or deletes this many rows. That takes a part of a second.
_RECORDS_A_PART = 8192
_ROWS_A_PART = 256
# What is left of several tiles is joined into tiles of this many records.
_JOINED_RECORDS = 256

_Steps = dict[int, list[int]]
"""By the key of an attempt."""


@dataclass(frozen=True, kw_only=True)
class Thinning:
    before: float
    """Samples from this time on stay."""
    keep_every: int | None = None
    """In each window of this many steps, each attempt's first sample stays too. So the same
    thinning removes nothing the second time, and a resume still supersedes what it did."""


class Thinner:
    """Plans the removal. All samples of the run must be folded before its parts are done."""

    def __init__(self, connection: Connection, run: int, thinning: Thinning) -> None:
        self.run = run
        self._doomed: dict[tuple[int, str], _Steps] = defaultdict(lambda: defaultdict(list))
        place = samples.c["worker", "kind", "attempt", "step"]
        found = select(*place, func.max(samples.c.time).label("time")).where(samples.c.run == run)
        before, window = int(microseconds(thinning.before)), None
        for row in connection.execute(found.group_by(*place).order_by(*place)):
            worker, kind, attempt, step = row.worker, row.kind, row.attempt, row.step
            last, window = window, (worker, kind, attempt, step // (thinning.keep_every or 1))
            if row.time < before and (window == last or not thinning.keep_every):
                self._doomed[worker, kind][attempt].append(step)
        by_attempt = (steps for own in self._doomed.values() for steps in own.values())
        self.steps = len({step for steps in by_attempt for step in steps})
        """At how many steps something is to be removed."""
        listed = select(*tensors.c["worker", "kind", "key"]).filter_by(run=run).order_by("key")
        self._tensors = [row for row in connection.execute(listed) if row[:2] in self._doomed]
        self._before = before
        self._last_tile: int | None = None

    def parts(self) -> Iterator[Callable[[Connection], None]]:
        """Yields the work. Do each part in a transaction of its own, before asking for the next.

        The sample rows go last, so that a new plan finds whatever an interrupted one has left.
        """
        for worker, kind, tensor in self._tensors:
            after: int | None = 0
            while after is not None:
                yield partial(self._thin_tiles, tensor, after, self._doomed[worker, kind])
                after = self._last_tile
        for (worker, kind), doomed in self._doomed.items():
            for attempt, steps in doomed.items():
                for start in range(0, len(steps), _ROWS_A_PART):
                    some = steps[start : start + _ROWS_A_PART]
                    yield partial(self._delete_rows, worker, kind, attempt, some)

    def _thin_tiles(self, tensor: int, after: int, doomed: _Steps, connection: Connection) -> None:
        """Thins some tiles whose keys are above ``after``, and notes where to go on."""
        spanned = (tiles.c.first_step <= max(steps[-1] for steps in doomed.values())) & (
            tiles.c.last_step >= min(steps[0] for steps in doomed.values())
        )
        found = select(*tiles.c["key", "stats", "histograms"]).where(
            tiles.c.tensor == tensor, tiles.c.key > after, spanned
        )
        rows = connection.execute(found.order_by(tiles.c.key).limit(_ROWS_A_PART)).all()
        keys, kept, read = [], [], 0
        self._last_tile = rows[-1].key if len(rows) == _ROWS_A_PART else None
        for key, *blobs in rows:
            block = Block.decode(*blobs)
            records = block.records
            gone = np.zeros(len(records), bool)
            for attempt in doomed.keys() & set(records["attempt"].tolist()):
                gone |= (records["attempt"] == attempt) & _among(records["step"], doomed[attempt])
            if (gone := gone & (records["time"] < self._before)).any():
                keys.append(key)
                kept.append(block.take(np.flatnonzero(~gone)))
            if (read := read + len(records)) >= _RECORDS_A_PART:
                self._last_tile = key
                break
        if keys:
            block = Block.join(kept)
            if count := len(block.records):
                joined = block.split(np.arange(_JOINED_RECORDS, count, _JOINED_RECORDS))
                connection.execute(insert(tiles), [tile_row(tensor, tile) for tile in joined])
            connection.execute(delete(tiles).where(tiles.c.key.in_(keys)))

    def _delete_rows(
        self, worker: int, kind: str, attempt: int, steps: list[int], connection: Connection
    ) -> None:
        own = of_kind(samples, self.run, worker, kind) & (samples.c.attempt == attempt)
        old = samples.c.step.in_(steps), samples.c.time < self._before
        connection.execute(delete(samples).where(own, *old))


def _among(steps: NDArray[np.int64], ordered: list[int]) -> NDArray[np.bool_]:
    """``np.isin``, which reads only the part of ``ordered`` that ``steps`` span."""
    first, last = bisect_left(ordered, steps.min()), bisect_right(ordered, steps.max())
    return np.isin(steps, np.array(ordered[first:last], np.int64))
