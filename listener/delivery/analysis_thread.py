"""The thread that builds expensive reports, journals them, and feeds the diagnosis."""

import time
from collections.abc import Callable

from trainmon.listener.base.guard import Guard
from trainmon.listener.base.rows import Table
from trainmon.listener.base.totals import Totals
from trainmon.listener.delivery.queue import Job, ReportQueue
from trainmon.listener.delivery.report_writer import ReportWriter
from trainmon.listener.delivery.scalar_tables import joined
from trainmon.reports.base import Report
from trainmon.reports.stats import Scalars, StatsReport

# Samples less than this far apart are encoded together, while the CPU caches are warm.
_GATHER_SECONDS = 0.25
_JOINED_BYTES = 128 << 10


class AnalysisThread:
    def __init__(
        self,
        queue: ReportQueue,
        writer: ReportWriter,
        guard: Guard,
        totals: Totals,
        *,
        analyse: Callable[[Report], None],
        tick: Callable[[float], float],
    ) -> None:
        """``analyse`` gets every report. ``tick`` is called after each turn, with the CPU time
        that it took, and returns the seconds until it must be called again."""
        self._queue, self._writer, self._guard, self._totals = queue, writer, guard, totals
        self._analyse, self._tick = analyse, tick

    def run(self) -> None:
        queue, pause = self._queue, _GATHER_SECONDS
        while not queue.stopped:
            queue.analysis_wakeup.wait(
                min(pause, _GATHER_SECONDS) if queue.samples_can_wait else pause
            )
            pause, began = _GATHER_SECONDS, time.thread_time()
            with self._guard.background:
                queue.samples_can_wait = self._take_all()
                if not queue.stopped:
                    pause = self._tick(time.thread_time() - began)
            self._totals.background_time["analysis"] = time.thread_time()

    def _take_all(self) -> bool:
        """Returns whether there was a sample."""
        outgoing = self._queue.outgoing
        tables: list[Table] = []
        weight, sampled = 0, False
        for _ in range(len(outgoing)):
            item = outgoing.popleft()
            if not isinstance(item, Job):
                tables, weight = tables + item.tables, weight + item.weight
            if isinstance(item, Job) or weight >= _JOINED_BYTES:
                self._analyse_rows(tables, weight)
                tables, weight = [], 0
            if isinstance(item, Job):
                self._do(item)
                sampled |= item.is_sample
        self._analyse_rows(tables, weight)
        return sampled

    def _do(self, job: Job) -> None:
        with self._guard.background:
            report = job.work if isinstance(job.work, Report) else job.work()
            if report is not None:
                self._writer.write(report)
                self._analyse(report)
        self._queue.jobs.give_back(job.weight)

    def _analyse_rows(self, tables: list[Table], weight: int) -> None:
        """The writer thread's small tables are joined, because one large table costs far less."""
        if tables:
            with self._guard.background:
                scalars = [Scalars.model_construct(**table) for table in joined(tables)]
                latest = max(table.times[-1] for table in scalars)
                self._analyse(StatsReport(**self._writer.envelope, time=latest, scalars=scalars))
        if weight:
            self._queue.tables.give_back(weight)
