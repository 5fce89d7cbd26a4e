"""Keeps a worker's stored data in line with its timeline, while its reports arrive."""

from typing import TypeVar

from sqlalchemy import Connection, func, select

from trainmon.reports import limits
from trainmon.reports.base import Report
from trainmon.reports.lifecycle import LoopReport
from trainmon.reports.metrics import LOSS
from trainmon.reports.stats import StatsReport
from trainmon.storage.attempts.rows import AttemptRow, save_attempt
from trainmon.storage.attempts.supersede import find_passings
from trainmon.storage.attempts.timeline import (
    FOREVER,
    Loop,
    Timeline,
    loops_of,
    main_loops,
    set_loops,
)
from trainmon.storage.codec import microseconds
from trainmon.storage.diagnoses import update_health
from trainmon.storage.schema import series
from trainmon.storage.series.writer import SeriesWriter

R = TypeVar("R", bound=Report)

# A report that is at most this old when it arrives comes from a process that is still alive.
_LIVE_SECONDS = 60.0


def shifted(report: R, seconds: float) -> R:
    """Returns a copy of ``report`` whose times are later by ``seconds``."""

    def later(time: float) -> float:
        return min(time + seconds, limits.MAX_TIME)

    changes: dict[str, object] = {"time": later(report.time)}
    if isinstance(report, StatsReport):
        changes["scalars"] = [
            table.model_copy(update={"times": [later(time) for time in table.times]})
            for table in report.scalars
        ]
    elif isinstance(report, LoopReport) and report.guessed_until:
        changes["guessed_until"] = later(report.guessed_until)
    return report.model_copy(update=changes)


class Rewinding:
    """Covers one attempt in one batch. Create it before them, then call ``finish``."""

    def __init__(
        self,
        connection: Connection,
        writer: SeriesWriter,
        attempt: AttemptRow,
        own: list[AttemptRow],
    ) -> None:
        """``own`` holds all attempts of the worker."""
        self._connection, self._series, self._attempt, self._own = connection, writer, attempt, own
        timeline = Timeline(own)
        self._windows, self._cutting = set(timeline.windows()), timeline.cutting
        self._uncut = len(timeline.segments) <= 1
        self._new_loop = False
        self.reordered = False
        """An attempt that already has data has changed its place or its role."""
        self.judged = False
        """The batch may change which findings count."""

    def add_loop(self, report: LoopReport) -> bool:
        """Returns False if the attempt has reached its limit of loops."""
        loops = loops_of(self._attempt)
        if len(loops) >= limits.LOOPS:
            return False
        time, until = microseconds([report.time, report.guessed_until or report.time]).tolist()
        new = Loop(time, report.step, report.metric, report.guessed, until)
        set_loops(self._attempt, [*loops, new])
        self._attempt.first_step = main_loops(self._attempt)[0].step
        self._new_loop = True
        return True

    def finish(self) -> None:
        """Supersedes what the batch has abandoned. The caller saves the batch's own attempt."""
        attempt, connection = self._attempt, self._connection
        if len(self._own) == 1 and not attempt.loops:
            return
        if len(self._own) == 1 and self._uncut and not (self._new_loop or self.reordered):
            return
        self._order_by_steps()
        self._find_side_attempts()
        timeline = Timeline(self._own)
        changed = self._new_loop or self.reordered
        due = (each for each in timeline.segments if changed or each.attempt is attempt)
        for other in find_passings(connection, due):
            save_attempt(connection, other)
        windows = set(timeline.windows())
        if self.reordered:
            self._series.reconsider(attempt.worker)
        elif (windows, timeline.cutting) != (self._windows, self._cutting):
            starts = (
                window.start or self._start_of(window.attempt) for window in windows - self._windows
            )
            self._series.reconsider(attempt.worker, min(starts, default=FOREVER))
        if self._new_loop and not attempt.beside:
            self._find_last_step()
        if len(self._own) > 1 and (changed or self.judged):
            update_health(connection, self._own)

    def _find_last_step(self) -> None:
        """The steps before the attempt's latest loop no longer say how far it has come."""
        attempt, loop = self._attempt, loops_of(self._attempt)[-1]
        since = (series.c.last_time * 1e6 >= loop.time - 1) & (series.c.scope == "metric")
        found = select(func.max(series.c.last_step)).filter_by(
            run=attempt.run, worker=attempt.worker
        )
        reached = self._connection.scalar(found.where(since))
        attempt.last_step = max(loop.step, min(reached or 0, attempt.last_step or 0))

    def _start_of(self, key: int) -> int:
        return int(microseconds(next(each.started for each in self._own if each.key == key)))

    def _order_by_steps(self) -> None:
        """Corrects the order of attempts that knew nothing of each other.

        An attempt that starts in the middle of the training cannot be the first one, if another
        attempt has trained up to that step. Its machine's clock must have been behind.
        """
        main = sorted((each for each in self._own if not each.beside), key=lambda each: each.order)
        if not (main and _resumes_unseen(main[0])):
            return
        step, metric = main[0].first_step or 0, _metric_of(main[0])
        for index, other in enumerate(main):
            if other.found_earlier or other.first_step is None or _metric_of(other) != metric:
                continue
            if other.first_step < step <= (other.last_step or 0) + 1:
                for place, moved in enumerate(main[:index], 1):
                    moved.position = other.order[0] + place / 1e4
                    save_attempt(self._connection, moved)
                self.reordered = True
                return

    def _find_side_attempts(self) -> None:
        """Finds the attempts that seemed to resume this one, but have opened beside it.

        An attempt on another machine cannot know whether the earlier one is dead. The earlier one
        was alive if it sends a report with a later time.
        """
        speaker = self._attempt
        if speaker.beside:
            return
        live = speaker.status == "running" and abs(speaker.seen - speaker.updated) < _LIVE_SECONDS
        for other in self._own:
            overlaps = speaker.order < other.order and other.started < speaker.updated
            if not overlaps or other.beside or other.position is not None:
                continue
            # Two clocks that were never compared prove nothing about two trainers.
            unseen = _resumes_unseen(speaker) or _resumes_unseen(other)
            if live or not (unseen and _metric_of(speaker) == _metric_of(other)):
                other.beside = self.reordered = True
                save_attempt(self._connection, other)


def _resumes_unseen(attempt: AttemptRow) -> bool:
    """Whether the attempt's loop starts after step 0, though it found no earlier attempt."""
    return attempt.found_earlier is False and bool(attempt.loops and attempt.first_step)


def _metric_of(attempt: AttemptRow) -> str:
    return next((loop.metric for loop in main_loops(attempt)), LOSS)
