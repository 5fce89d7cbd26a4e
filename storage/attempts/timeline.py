"""Works out what the resumes and rollbacks of one worker have abandoned.

A *segment* is a part of an attempt in which the training loop's step only rises. Each one starts
with a ``LoopReport``. When a later segment starts at step N, it *cuts* the earlier segments of the
same loop: all that they logged after they passed step N is superseded. The test is by time, because
a metric may have steps of its own, such as epochs or tokens.

The result depends only on what the attempts reported, not on the order in which it arrived.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmon.reports.limits import MAX_STEP
from trainmon.reports.metrics import LOSS
from trainmon.storage.attempts.rows import INHERITED, AttemptRow
from trainmon.storage.codec import Records, microseconds

FOREVER = 2**63 - 1
"""Later than any time. All times here are epoch microseconds."""


class Loop(NamedTuple):
    """A stored ``LoopReport``."""

    time: int
    step: int
    metric: str
    guessed: int | None
    guessed_until: int


def loops_of(attempt: AttemptRow) -> list[Loop]:
    """Returns the attempt's loops, oldest first."""
    return [Loop(*loop) for loop in json.loads(attempt.loops)] if attempt.loops else []


def main_loops(attempt: AttemptRow) -> list[Loop]:
    """Returns the start and the rollbacks of the training loop. An earlier one was a prelude."""
    loops = loops_of(attempt)
    return [loop for loop in loops if loop.metric == loops[-1].metric]


def rollbacks_of(attempt: AttemptRow) -> list[int]:
    """Returns the steps to which the training loop went back."""
    if attempt.loops is None or attempt.loops.count("[") <= 2:
        return []  # The JSON has one loop at most, and is not worth parsing.
    return [loop.step for loop in main_loops(attempt)[1:]]


def set_loops(attempt: AttemptRow, loops: Iterable[Loop]) -> None:
    attempt.loops = json.dumps(sorted({loop.time: loop for loop in loops}.values()))


@dataclass
class Segment:
    attempt: AttemptRow
    metric: str
    step: int | None
    """The first step, or None if the attempt has reported no loop."""
    start: int
    end: int
    cut: int | None = None
    """The lowest step at which a later segment of the same loop starts."""
    cut_time: int = FOREVER
    passed: int | None = None
    """When the segment reached step ``cut``. It is None while no such point is stored."""

    @property
    def label(self) -> str:
        """The key of ``passed`` in ``AttemptRow.passed``."""
        return f"{self.start} {self.cut}"


class Window(NamedTuple):
    """An attempt's records from ``start`` to before ``end``, within a range of steps."""

    attempt: int
    start: int
    end: int
    low: int = 0
    high: int = MAX_STEP


class Timeline:
    """The segments of one worker. With ``until``, it shows the worker as it was at that time."""

    def __init__(self, attempts: Iterable[AttemptRow], until: int = FOREVER) -> None:
        self.until = until
        known = (each for each in attempts if round(each.started * 1e6) <= until)
        self.attempts = sorted(known, key=lambda attempt: attempt.order)
        self.segments: list[Segment] = []
        self.cutting: set[int] = set()
        """The attempts whose loop continues that of an earlier attempt."""
        self._guesses: list[Window] = []
        if any(attempt.loops for attempt in self.attempts):
            for attempt in self.attempts:
                if not attempt.beside:
                    self._add_segments(attempt)
            self._find_cuts()

    def windows(self) -> list[Window]:
        """Returns what is superseded of the records that may have steps of their own."""
        found = list(self._guesses)
        for segment in self.segments:
            if segment.cut is None or segment.passed is None:
                continue
            # The steps before the cut may have been logged within the same microsecond.
            key, after = segment.attempt.key, min(segment.passed + 1, segment.end)
            found.append(Window(key, segment.passed, after, low=segment.cut))
            found.append(Window(key, after, segment.end))
            # An evaluator's results about the abandoned checkpoints are abandoned too.
            since = max(segment.passed, int(microseconds(segment.attempt.started)))
            same_loop = {
                each.attempt.key for each in self.segments if each.metric == segment.metric
            }
            found += [
                Window(other.key, since, segment.cut_time, low=segment.cut)
                for other in self.attempts
                if other.key not in same_loop
            ]
        return found

    def step_windows(self) -> list[Window]:
        """Returns what is superseded of the records that always have the loop's steps."""
        return [
            Window(segment.attempt.key, segment.start, segment.end, low=segment.cut)
            for segment in self.segments
            if segment.cut is not None
        ]

    def hides(self, records: Records, windows: list[Window]) -> NDArray[np.bool_]:
        """Marks the records that lie in one of ``windows``, or that came after ``until``."""
        times, steps, attempts = records["time"], records["step"], records["attempt"]
        hidden: NDArray[np.bool_] = (times > self.until) & (attempts != INHERITED)
        if windows and len(records):
            keys, earliest = set(np.unique(attempts).tolist()), times.min()
            for attempt, start, end, low, high in windows:
                if attempt in keys and end > earliest:
                    during = (attempts == attempt) & (times >= start) & (times < end)
                    hidden |= during & (steps >= low) & (steps <= high)
        return hidden

    def _add_segments(self, attempt: AttemptRow) -> None:
        loops = [loop for loop in loops_of(attempt) if loop.time <= self.until]
        if not loops:
            self.segments.append(Segment(attempt, LOSS, None, 0, FOREVER))
            return
        # The first segment also owns what was logged before the loop.
        starts = [0, *(loop.time for loop in loops[1:])]
        for loop, start, end in zip(loops, starts, [*starts[1:], FOREVER], strict=True):
            self.segments.append(Segment(attempt, loop.metric, loop.step, start, end))
            if loop.guessed is not None:
                steps = loop.guessed, loop.guessed
                self._guesses.append(Window(attempt.key, start, loop.guessed_until, *steps))

    def _find_cuts(self) -> None:
        lowest: dict[str, tuple[int, int]] = {}
        later: dict[str, set[int]] = {}
        passed = {each.key: json.loads(each.passed) for each in self.attempts if each.passed}
        for segment in reversed(self.segments):
            attempt, metric = segment.attempt, segment.metric
            if metric in lowest:
                segment.cut, segment.cut_time = lowest[metric]
                segment.passed = passed.get(attempt.key, {}).get(segment.label)
                if segment.step is not None and segment.cut < segment.step:
                    segment.passed = segment.start
                self.cutting |= later[metric] - {attempt.key}
                later[metric] &= {attempt.key}
            if segment.step is not None:
                later.setdefault(metric, set()).add(attempt.key)
                if segment.cut is None or segment.step < segment.cut:
                    began = segment.start or round(attempt.started * 1e6)
                    lowest[metric] = segment.step, began
