"""Decides which records of a series are shown, and which are superseded."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, select

from trainmon.reports.limits import MAX_STEP
from trainmon.storage.attempts.rows import INHERITED, AttemptRow
from trainmon.storage.attempts.timeline import Segment, Timeline, Window
from trainmon.storage.codec import Records, decode_points, microseconds
from trainmon.storage.schema import chunks, name_hash, series, superseded_chunks


class Rewinds:
    """The resumes and rollbacks, as they apply to one series.

    A resumed attempt that does not continue an earlier loop rewinds each series separately, from
    its own first point in that series. That is also the rule for senders that report no loops.
    """

    def __init__(
        self, timeline: Timeline, windows: list[Window], first_steps: Mapping[int, int]
    ) -> None:
        """``first_steps`` holds the step of each attempt's first point, by the attempt's key."""
        self._timeline, self._windows = timeline, windows
        # The resumes that have points, oldest first, and for each attempt the first one after it.
        resumes: list[AttemptRow] = []
        self._next_resume: dict[int, int] = {}
        for attempt in timeline.attempts:
            if attempt.beside:
                continue
            rewinds = attempt.key in first_steps and attempt.key not in timeline.cutting
            if self._next_resume and rewinds:
                resumes.append(attempt)
            self._next_resume[attempt.key] = len(resumes)
        self._beside = [attempt.key for attempt in timeline.attempts if attempt.beside]
        self._started = microseconds([resume.started for resume in resumes])
        # The last step that each resume and all later ones keep. At the end: with no resume.
        last_kept = [*(first_steps[resume.key] - 1 for resume in resumes), MAX_STEP]
        self._last_kept = np.minimum.accumulate(np.array(last_kept, np.int64)[::-1])[::-1]

    def hides(self, points: Records) -> NDArray[np.bool_]:
        """Marks the abandoned records. They need the fields ``step``, ``time`` and ``attempt``."""
        hidden = self._timeline.hides(points, self._windows)
        if not (none := len(self._started)):
            return hidden
        keys, places = np.unique(points["attempt"], return_inverse=True)
        since = np.array([self._next_resume.get(key, none) for key in keys.tolist()], int)[places]
        # An evaluator may outlive a resume. What it logs after the resume is kept.
        beside = np.isin(keys, self._beside)[places]
        since[beside] = np.searchsorted(self._started, points["time"][beside], "right")
        return np.asarray(hidden | (points["step"] > self._last_kept[since]))

    def split(self, points: Records) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Returns the indexes of the shown and of the superseded records, both in step order.

        Of several records at one step, the latest is shown. Equal times go by place in ``points``.
        """
        order = np.lexsort((points["time"], points["attempt"] != INHERITED, points["step"]))
        shown = ~self.hides(points)[order]
        left = np.flatnonzero(shown)
        steps = points["step"][order[left]]
        shown[left[:-1][steps[:-1] == steps[1:]]] = False
        return order[shown], order[~shown]


@lru_cache(maxsize=4096)
def first_steps_of(starts: str) -> Mapping[int, int]:
    """Parses the column ``series.starts``."""
    return {int(attempt): step for attempt, step in json.loads(starts).items()}


def find_passings(connection: Connection, segments: Iterable[Segment]) -> list[AttemptRow]:
    """Looks up when the segments reached the step at which they are cut, unless that is known.

    It sets ``passed`` in the segments and their attempts, and returns the attempts that changed.
    """
    changed = []
    for segment in segments:
        if segment.cut is not None and segment.passed is None:
            segment.passed = _passing(connection, segment, segment.cut)
            if segment.passed is not None:
                attempt = segment.attempt
                known = json.loads(attempt.passed or "{}")
                attempt.passed = json.dumps(known | {segment.label: segment.passed})
                changed.append(attempt)
    return changed


def _passing(connection: Connection, segment: Segment, step: int) -> int | None:
    attempt = segment.attempt
    key = connection.scalar(
        select(series.c.key).filter_by(
            run=attempt.run,
            worker=attempt.worker,
            scope="metric",
            name_hash=name_hash(segment.metric),
        )
    )
    times: list[int] = []
    for table in (chunks, superseded_chunks):
        beyond = select(table.c.data).where(table.c.series == key, table.c.last_step >= step)
        for blob in connection.scalars(beyond).all():
            points = decode_points(blob)
            time = points["time"][(points["attempt"] == attempt.key) & (points["step"] >= step)]
            times += np.sort(time[(time >= segment.start) & (time < segment.end)])[:1].tolist()
    return min(times, default=None)
