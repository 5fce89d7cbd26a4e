"""The bounded queues between the training thread, the writer thread and the analysis thread.

The writer thread takes everything from ``incoming``. It journals the scalars itself, so that no
slow work stands between a value and the disk. Then it passes everything on to ``outgoing``, where
the analysis thread builds the expensive reports and runs the diagnosis.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from trainmon.listener.base.channel import Work
from trainmon.listener.base.guard import Guard
from trainmon.listener.base.rows import Entry, Row, Table
from trainmon.listener.base.threads import Wakeup
from trainmon.listener.delivery.backpressure import Backpressure
from trainmon.listener.delivery.sink import SAMPLES

if TYPE_CHECKING:
    from trainmon.listener.delivery._steady import Flow

# Soft and hard limits, in points. The soft one is what the writer thread journals in about 5 ms.
_ROW_LIMITS = 8192, 400_000
ROW_WEIGHT = 2
"""A row counts as this many points besides its values."""
# Soft and hard limits, in bytes.
_JOB_LIMITS = 32 << 20, 256 << 20
_TABLE_LIMITS = 1 << 20, 64 << 20
REPORT_BYTES = 4096


class Job(NamedTuple):
    work: Work
    weight: int
    is_sample: bool = False
    is_barrier: bool = False
    """It runs only after everything before it, also what is still on a device."""


class Tables(NamedTuple):
    """Scalars that are in the journal, and wait for the diagnosis."""

    tables: list[Table]
    weight: int


class ReportQueue:
    """The ``Sink`` of the process that made the listener. It is thread-safe."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.incoming: deque[Entry | Job] = deque()
        self.outgoing: deque[Tables | Job] = deque()
        self.writer_wakeup, self.analysis_wakeup = Wakeup(), Wakeup()
        self.rows = Backpressure(*_ROW_LIMITS, 1.0, self._hurry_writer)
        self.jobs = Backpressure(*_JOB_LIMITS, 3.0, self.analysis_wakeup.send)
        self.tables = Backpressure(*_TABLE_LIMITS, 3.0, self.analysis_wakeup.send)
        self.writer_is_asleep = False
        """The writer thread has found nothing to do, and waits to be woken."""
        self.flow: Flow | None = None
        """It journals steady rows for the writer thread, and is told of each new entry."""
        self.is_urgent = False
        """Something waits for the writer thread, so it must not gather more rows first."""
        self.samples_can_wait = False
        """The analysis thread will soon look again, so a sample need not wake it."""
        self.device_deadline = math.inf
        """The ``time.monotonic`` after which values that are still on a device are given up."""
        self._late_at = math.inf
        self.stopped = False

    def put(self, step: int, clock: float, row: Row) -> None:
        if self.rows.take(len(row) + ROW_WEIGHT):
            self.incoming.append((step, clock, row))
            if flow := self.flow:
                flow.follow()
            elif self.writer_is_asleep:
                self.writer_is_asleep = False
                self.writer_wakeup.send()
        else:
            self._guard.lose("scalars", len(row))
            self._guard.warn("stalled", "The disk does not answer, so values are being dropped.")
        if self.rows.crowded:
            self.rows.wait()
            self.tables.wait()

    def submit(self, work: Work, nbytes: int = 0, what: str = "other reports") -> None:
        weight = nbytes + REPORT_BYTES
        if not self.jobs.take(weight):
            self._guard.lose(what)
            return
        self.incoming.append(Job(work, weight, is_sample=what == SAMPLES))
        if flow := self.flow:
            flow.follow()
        elif self.writer_is_asleep:
            self.writer_is_asleep = False
            self.writer_wakeup.send()

    def wait_for_space(self) -> None:
        if self.jobs.crowded:
            self.jobs.wait()

    def is_late(self) -> bool:
        return time.monotonic() >= self._late_at

    def drain(self, timeout: float | None, then: Callable[[], None]) -> bool:
        """Waits until all that is queued is journaled and diagnosed, and the analysis thread has
        called ``then``. Returns False if ``timeout`` came first."""
        done = threading.Event()

        def finish() -> None:
            try:
                then()
            finally:
                done.set()

        self.incoming.append(Job(finish, 0, is_barrier=True))
        self._hurry_writer()
        return done.wait(timeout)

    def close(self, deadline: float, device_deadline: float, then: Callable[[], None]) -> bool:
        """Like ``drain``, but it also stops both threads."""
        left = max(deadline - time.monotonic(), 0)
        self.device_deadline = device_deadline
        self._late_at = (device_deadline + deadline) / 2

        def finish() -> None:
            self.stopped = True
            self._hurry_writer()
            then()

        return self.drain(left, finish)

    def _hurry_writer(self) -> None:
        self.is_urgent = True
        if flow := self.flow:
            flow.end()
        self.writer_wakeup.send()
