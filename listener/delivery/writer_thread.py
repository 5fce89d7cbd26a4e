"""The thread that journals scalars. It never waits for a device, or for anything slow."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain
from operator import itemgetter
from typing import NamedTuple, cast

from trainmon.listener.base import device_gate
from trainmon.listener.base.channel import Work
from trainmon.listener.base.deferred import Deferred
from trainmon.listener.base.errors import DeviceError
from trainmon.listener.base.guard import Guard
from trainmon.listener.base.rows import Entry, Row, Table
from trainmon.listener.base.totals import Totals
from trainmon.listener.delivery.queue import REPORT_BYTES, ROW_WEIGHT, Job, ReportQueue, Tables
from trainmon.listener.delivery.report_writer import ReportWriter
from trainmon.listener.delivery.scalar_tables import clean_row, count_points
from trainmon.listener.delivery.steady import SteadyWriter

# Together with the wait for the interpreter lock, this keeps what `kill -9` can cost under 50 ms.
TICK_SECONDS = 0.04
_ASLEEP_SECONDS = 60.0
# Rows count as rare once this many looks in a row have found those of one moment.
_LONE_LOOKS = 3
# How often a device is asked while a caller waits for its values.
_POLL_SECONDS = 0.001
_POINT_BYTES = 40
_MOST_WAITING = 100_000
"""Rows and reports that may wait behind a device. Past this, the oldest are given up."""


class _Waiting(NamedTuple):
    """A row whose plain numbers are in the journal, and whose deferred ones are not."""

    step: int
    clock: float
    plain: Row
    deferred: Row


class WriterThread:
    """Plain numbers are journaled at once. Deferred ones follow when they are ready. The diagnosis
    still gets whole rows in their order, so rows wait for it behind one that is not ready."""

    def __init__(
        self,
        queue: ReportQueue,
        writer: ReportWriter,
        guard: Guard,
        totals: Totals,
        split: Callable[[list[Entry]], Iterable[list[Entry] | Work]],
        steady: SteadyWriter | None = None,
    ) -> None:
        """``split`` gets each group of rows. It returns them, and may put reports between them."""
        self._queue, self._writer, self._guard = queue, writer, guard
        self._totals, self._split, self._steady = totals, split, steady
        self._alike: list[Entry] = []
        """The last look's last rows, if they were alike and no one was waiting for them."""
        self._waiting: deque[_Waiting | Job] = deque()
        self._barriers, self._lone_looks = 0, _LONE_LOOKS
        self._has_paused = False
        """The last look found that the rows had stopped coming."""
        self._looked_at = self._advanced_at = time.monotonic()

    def run(self) -> None:
        queue, times = self._queue, self._totals.background_time
        while not queue.stopped:
            try:
                if (written := self._flow()) is None:
                    self._sleep()
                if not self._waiting:
                    self._advanced_at = time.monotonic()
                self._take_incoming(written or 0)
                if self._waiting:
                    self._release_ready()
            except Exception as error:
                if not self._guard.background.absorbs(error):
                    raise
            times["writer"] = time.thread_time()

    def _flow(self) -> int | None:
        """Waits in a flow, if the rows are steady. Returns how many it has journaled."""
        rows, self._alike = self._alike, []
        if not (rows and self._steady) or self._lone_looks or self._waiting:
            return None
        pause = self._looked_at + TICK_SECONDS - time.monotonic()
        return self._steady.journal(rows, pause, TICK_SECONDS)

    def _sleep(self) -> None:
        """A look costs far more than its rows do. So rows that come often are gathered for a whole
        tick, and a rare one is journaled at once, which saves the look that would find nothing."""
        queue, wait = self._queue, self._queue.writer_wakeup.wait
        # Counted from the last look. Behind a busy trainer, each system call since then has
        # waited up to 5 ms for the interpreter lock.
        due = self._looked_at + (_POLL_SECONDS if self._barriers else TICK_SECONDS)
        often = self._lone_looks < _LONE_LOOKS
        expects_more = (often and not self._has_paused) or self._waiting
        if expects_more and (wait(due - time.monotonic()) or self._waiting):
            return
        # Set before the queue is checked, so that a row which comes in between wakes us.
        queue.writer_is_asleep = True
        if not queue.incoming:
            wait(_ASLEEP_SECONDS)
            if often and queue.incoming and type(first := queue.incoming[0]) is tuple:
                due = time.monotonic() + TICK_SECONDS - max(time.perf_counter() - first[1], 0)
        queue.writer_is_asleep = False
        if not queue.is_urgent and (left := due - time.monotonic()) > 0:
            wait(left)

    def _take_incoming(self, written: int) -> None:
        """The first ``written`` entries are rows that are already in the journal."""
        queue, incoming = self._queue, self._queue.incoming
        was_urgent, queue.is_urgent = queue.is_urgent, False
        self._looked_at = time.monotonic()
        if written:
            self._take_rows([cast(Entry, incoming.popleft()) for _ in range(written)], written=True)
        entries: list[Entry] = []
        for _ in range(len(incoming)):
            item = incoming.popleft()
            if isinstance(item, Job):
                self._take_rows(entries)
                self._take_job(item)
                entries = []
            else:
                entries.append(item)
        if entries:
            last = entries[-1][1]
            span = last - entries[0][1]
            lone = span < TICK_SECONDS / 4 and not written
            self._lone_looks = self._lone_looks + 1 if lone else 0
            self._has_paused = (time.perf_counter() - last) * len(entries) > 2 * span
            self._take_rows(entries)
        if was_urgent:
            self._alike = []

    def _take_job(self, job: Job) -> None:
        keeps_order = job.is_barrier or isinstance(job.work, Deferred)
        if keeps_order and (self._waiting or not self._is_ready(job)):
            self._waiting.append(job)
            self._barriers += job.is_barrier
        else:
            self._pass_on(job)

    def _take_rows(self, entries: list[Entry], *, written: bool = False) -> None:
        if not entries:
            return
        self._alike = []
        points = count_points(entries)
        try:
            for part in self._split(entries):
                if not isinstance(part, list):
                    self._take_job(Job(part, 0))
                elif written and part:
                    self._diagnose(self._writer.tables_of(part), count_points(part))
                    self._alike = part
                elif not self._waiting and part and (tables := self._writer.write_alike(part)):
                    self._diagnose(tables, len(part) * len(tables[0]["values"]))
                    self._alike = part
                elif self._waiting or not self._are_ready(part):
                    self._write_plain_numbers(part)
                elif part:
                    self._diagnose(self._writer.write_rows(part), count_points(part))
        except Exception as error:
            if not self._guard.background.absorbs(error):
                raise
        self._queue.rows.give_back(points + ROW_WEIGHT * len(entries))

    def _write_plain_numbers(self, entries: list[Entry]) -> None:
        written: list[Entry] = []
        for step, clock, row in entries:
            deferred = {name: value for name, value in row.items() if type(value) is Deferred}
            plain = clean_row({n: v for n, v in row.items() if n not in deferred}, self._guard)
            written.append((step, clock, plain))
            self._waiting.append(_Waiting(step, clock, plain, deferred))
        self._writer.write_rows(written)

    def _release_ready(self) -> None:
        """Passes on the oldest waiting rows and reports, as far as they are ready."""
        waiting, rows = self._waiting, []
        now = time.monotonic()
        # Values wait for a slow device for as long as it takes, unless a caller waits for them.
        hangs = self._barriers and now > self._advanced_at + device_gate.WAIT_SECONDS
        out_of_time = hangs or now >= self._queue.device_deadline
        while waiting:
            ready = self._is_ready(waiting[0])
            if not (ready or out_of_time or len(waiting) > _MOST_WAITING):
                break
            item, self._advanced_at = waiting.popleft(), now
            if isinstance(item, _Waiting):
                rows.append(item if ready else self._without_unready(item))
                continue
            self._write_deferred_numbers(rows)
            rows = []
            self._barriers -= item.is_barrier
            if ready:
                self._pass_on(item)
            else:
                self._give_up("reports that a device did not finish")
                self._queue.jobs.give_back(item.weight)
        self._write_deferred_numbers(rows)

    def _write_deferred_numbers(self, rows: list[_Waiting]) -> None:
        if not rows:
            return
        with self._guard.background:
            late = [(row.step, row.clock, clean_row(row.deferred, self._guard)) for row in rows]
            self._writer.write_rows(late)
            whole = [
                (step, clock, row.plain | numbers)
                for row, (step, clock, numbers) in zip(rows, late, strict=True)
            ]
            self._diagnose(self._writer.tables_of(whole), count_points(whole))

    def _without_unready(self, row: _Waiting) -> _Waiting:
        ready = {name: value for name, value in row.deferred.items() if self._has_arrived(value)}
        self._give_up("values that a device did not finish", len(row.deferred) - len(ready))
        return row._replace(deferred=ready)

    def _give_up(self, what: str, count: int = 1) -> None:
        self._guard.lose(what, count)
        self._guard.absorbs(DeviceError(device_gate.NO_ANSWER))

    def _diagnose(self, tables: list[Table], points: int) -> None:
        """If the analysis thread is stuck, the diagnosis misses these. They are still journaled."""
        weight = _POINT_BYTES * points + REPORT_BYTES
        if self._queue.tables.take(weight):
            self._queue.outgoing.append(Tables(tables, weight))
        else:
            self._guard.lose("scalars that the diagnosis missed", points)

    def _pass_on(self, job: Job) -> None:
        self._queue.outgoing.append(job)
        if not (job.is_sample and self._queue.samples_can_wait):
            self._queue.analysis_wakeup.send()

    def _are_ready(self, entries: list[Entry]) -> bool:
        values = list(chain.from_iterable(map(dict.values, map(itemgetter(2), entries))))
        if Deferred not in set(map(type, values)):
            return True
        return all(self._has_arrived(v) for v in reversed(values) if type(v) is Deferred)

    def _is_ready(self, item: _Waiting | Job) -> bool:
        if isinstance(item, _Waiting):
            return all(map(self._has_arrived, item.deferred.values()))
        return not isinstance(item.work, Deferred) or self._has_arrived(item.work)

    @staticmethod
    def _has_arrived(value: Deferred[object]) -> bool:
        try:
            return value.ready()
        except RuntimeError:
            return True  # The device has failed. Reading the value reports that.
