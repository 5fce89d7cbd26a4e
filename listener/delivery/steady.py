"""Journals the rows of a fast loop in compiled code, for a second at a time.

Beside such a loop the writer thread looks 25 times a second, each time with cold CPU caches, and
each time the trainer may have to wait for the interpreter lock. A *flow* needs neither Python nor
that lock. It takes rows for as long as they have the same names, finite numbers and rising steps.
They stay in the queue, and afterwards go the usual way, except that they are not written again.
"""

from io import FileIO
from typing import Protocol

from trainmon.listener.base.rows import Entry
from trainmon.listener.delivery.queue import ReportQueue
from trainmon.listener.delivery.report_writer import ReportWriter

try:
    from trainmon.listener.delivery import _steady

    COMPILED = True
except ImportError:  # Installed without a C compiler, or on Windows.
    COMPILED = False

# A flow handles each number twice. Beyond this many, steps and times included, that costs more
# than the looks that it saves.
_NUMBERS_A_SECOND = 2500


class Marker(Protocol):
    """The resume marker, which has to keep up with the journal."""

    @property
    def file(self) -> FileIO | None: ...

    def is_at(self, step: int) -> bool: ...


class SteadyWriter:
    """For the writer thread."""

    def __init__(self, queue: ReportQueue, writer: ReportWriter, marker: Marker) -> None:
        self._queue, self._writer, self._marker = queue, writer, marker

    def journal(self, rows: list[Entry], pause: float, tick: float) -> int | None:
        """Journals the rows that go on as ``rows`` did: after ``pause``, and then every ``tick``.

        Returns how many of the queue's first entries it has written, or None if it has not waited.
        """
        queue, writer, marker = self._queue, self._writer, self._marker
        step, clock, last = rows[-1]
        numbers = (len(rows) - 1) * (len(last) + 2)
        if numbers > _NUMBERS_A_SECOND * (clock - rows[0][1]) or not marker.is_at(step):
            return None
        names = tuple(last)
        flow = _steady.Flow(queue.incoming, names, writer.pieces(names), step, writer.fresh_epoch())
        queue.flow = flow
        try:
            # Checked after the flow is in place, so that a caller who hurries us finds it.
            if queue.is_urgent or not flow.follow():
                return None
            return writer.journal.lend(
                flow, lambda file: flow.journal(file, marker.file, pause, tick)
            )
        finally:
            queue.flow = None
