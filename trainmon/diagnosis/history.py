"""Keeps a run's past in bounded memory, so that a new diagnosis can read it again."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from operator import lt
from typing import TypeVar

from trainmon.diagnosis import names
from trainmon.reports import metrics
from trainmon.reports.base import Report
from trainmon.reports.findings import Finding
from trainmon.reports.history import History, Points
from trainmon.reports.observations import AuditReport
from trainmon.reports.stats import Scalars, StatsReport

T = TypeVar("T")

CONTINUITY = "continuity"
"""The audit whose results are kept."""
MOST_AUDITS = 16

# A series keeps its first and its last points, and about as many as the third number in between.
_HEAD, _TAIL, _MIDDLE = 64, 512, 1024
_NAMES_A_ROLE = 3
_MOST_NAMES = 50_000
# No rule reads these. A later attempt counts on from them.
_TOTALS = {metrics.TOKENS, metrics.PADDED_TOKENS, metrics.WATCHED_STEP}


class HistoryRecorder:
    def __init__(self, reads: Callable[[str], bool], past: History | None = None) -> None:
        """``reads`` says which metrics the rules have a use for."""
        self._reads, self._history = reads, past or History()
        self._kinds = Counter(map(_kind, self._history.series.keys() - _TOTALS))
        self._refused: set[str] = set()

    def wants(self, name: str) -> bool:
        """Whether the metric is kept. Only the first few of each role are."""
        series = self._history.series
        if name in series or name in self._refused:
            return name in series
        role = names.role(name)
        plain = name.removeprefix(metrics.PREFIX)
        useful = plain == metrics.EPOCH or (role != "column" and self._reads(name))
        if name in _TOTALS:
            series[name] = Points()
        elif useful and (plain in metrics.LOOP_NAMES or self._kinds[_kind(name)] < _NAMES_A_ROLE):
            self._kinds[_kind(name)] += 1
            series[name] = Points()
        elif len(self._refused) < _MOST_NAMES:
            self._refused.add(name)
        self._history.counts_steps |= name == metrics.STEP_TIME
        return name in series

    def add(self, report: Report) -> None:
        if isinstance(report, StatsReport):
            # Columns, because a pair for each point would keep the garbage collector busy.
            found: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
            for table in report.scalars:
                for name in filter(self.wants, table.values):
                    found[name][0].extend(table.steps)
                    found[name][1].extend(table.values[name])
            for name, (steps, values) in found.items():
                if all(map(lt, steps, steps[1:])):
                    self._extend(name, steps, values)
                else:
                    self.extend(name, sorted(zip(steps, values, strict=True)))
        elif isinstance(report, AuditReport) and CONTINUITY in report.results:
            results = {CONTINUITY: report.results[CONTINUITY]}
            audits = self._history.audits
            audits.append(report.model_copy(update={"results": results, "unsupported": {}}))
            drop_one(audits)

    def extend(self, name: str, points: Sequence[tuple[int, float]]) -> None:
        """Adds sorted points to a metric that is wanted. Steps that it has passed are left out."""
        self._extend(name, [step for step, _ in points], [value for _, value in points])

    def history(self, findings: Sequence[Finding]) -> History:
        """It shares its lists with the recorder."""
        return self._history.model_copy(update={"findings": list(findings)})

    def _extend(self, name: str, steps: list[int], values: list[float]) -> None:
        history = self._history
        own = history.series[name]
        if (first := bisect_right(steps, own.steps[-1]) if own.steps else 0) < len(steps):
            history.last_step = max(history.last_step or 0, steps[-1])
            finite = list(map(math.isfinite, values[first:]))
            own.steps.extend(compress(steps[first:], finite))
            own.values.extend(compress(values[first:], finite))
        if len(own.steps) > _HEAD + 2 * _MIDDLE + _TAIL:
            _thin(own)


def before(history: History, step: int) -> History:
    """A copy without what happened from ``step`` on."""
    series = {}
    for name, points in history.series.items():
        if end := bisect_left(points.steps, step):
            series[name] = Points.model_construct(
                steps=points.steps[:end], values=points.values[:end]
            )
    return History.model_construct(
        last_step=max((points.steps[-1] for points in series.values()), default=None),
        series=series,
        counts_steps=history.counts_steps,
        audits=[audit for audit in history.audits if audit.step < step],
        findings=[finding for finding in history.findings if finding.step < step],
    )


def tables_of(history: History, time: float) -> Iterator[Scalars]:
    """The series as tables, in the order of their steps. All rows have the same ``time``."""
    rows: dict[int, dict[str, float]] = defaultdict(dict)
    for name, points in history.series.items():
        for step, value in zip(points.steps, points.values, strict=True):
            rows[step][name] = value
    if history.counts_steps:
        # The diagnoser knows by this column that the first losses are no averages.
        for step in sorted(rows)[:_HEAD]:
            rows[step][metrics.STEP_TIME] = 0.0
    table = None
    for step, row in sorted(rows.items()):
        if table is None or table.values.keys() != row.keys():
            yield from [table] if table else []
            table = Scalars.model_construct(steps=[], times=[], values={name: [] for name in row})
        table.steps.append(step)
        table.times.append(time)
        for name, value in row.items():
            table.values[name].append(value)
    yield from [table] if table else []


def drop_one(audits: list[T]) -> None:
    """Keeps a list of audits short. The first one stays, because it has the initial weights."""
    if len(audits) > MOST_AUDITS:
        del audits[1]


def _kind(name: str) -> tuple[str | None, int]:
    """The terms of a loss or a reward are counted apart, so that they cannot crowd out the sum."""
    kind = names.role(name) or names.witness(name) or names.signal(name)
    return kind, names.is_whole_reward(name) or names.preference(name)[0]


def _thin(points: Points) -> None:
    """Keeps one point from each stretch of the middle. The stretches double as the run grows."""
    steps, end = points.steps, len(points.steps) - _TAIL
    width = 2 ** math.ceil(math.log2(max((steps[end] - steps[_HEAD]) / _MIDDLE, 1)))
    middle = {steps[at] // width: at for at in range(_HEAD, end)}
    kept = [*range(_HEAD), *middle.values(), *range(end, len(steps))]
    points.steps[:] = [steps[at] for at in kept]
    points.values[:] = [points.values[at] for at in kept]
