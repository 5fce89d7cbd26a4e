"""A session's journal, and the three threads that fill it and send it."""

import secrets
import time
from collections.abc import Callable
from functools import partial

from trainmon.listener.base.channel import Envelope
from trainmon.listener.base.guard import Guard, say
from trainmon.listener.base.threads import start_thread
from trainmon.listener.base.totals import Totals
from trainmon.listener.core import overseer
from trainmon.listener.core.analysis import Analysis
from trainmon.listener.core.budget import Budget
from trainmon.listener.core.history_file import HistoryFile
from trainmon.listener.core.loop import LoopTracker
from trainmon.listener.core.options import Options
from trainmon.listener.core.resume import Start
from trainmon.listener.delivery import steady
from trainmon.listener.delivery.address import journals_in
from trainmon.listener.delivery.analysis_thread import AnalysisThread
from trainmon.listener.delivery.journal.stream import StreamInfo
from trainmon.listener.delivery.journal.writer import Journal
from trainmon.listener.delivery.queue import ReportQueue
from trainmon.listener.delivery.report_writer import ReportWriter
from trainmon.listener.delivery.sender import Sender
from trainmon.listener.delivery.sink import ChildSink
from trainmon.listener.delivery.transport import Transport
from trainmon.listener.delivery.writer_thread import WriterThread
from trainmon.listener.system.monitor import SystemMonitor
from trainmon.listener.system.progress import Progress
from trainmon.reports.batch import Receipt
from trainmon.reports.lifecycle import EndReport
from trainmon.settings import Settings

# A turn of the analysis thread costs the same however little it does, because its CPU caches are
# cold. So turns are rare, unless `stop_on` or the console is waiting for them.
_PROMPT_TURN_SECONDS, _TURN_SECONDS, _LONGEST_TURN_SECONDS = 0.25, 1.0, 2.0


class Background:
    def __init__(
        self,
        found: Start,
        settings: Settings,
        options: Options,
        queue: ReportQueue,
        transport: Transport,
        loop: LoopTracker,
        guard: Guard,
        totals: Totals,
        budget: Budget,
        *,
        on_receipt: Callable[[Receipt], None],
        on_tick: Callable[[], None],
    ) -> None:
        """Starts the threads. The sender calls ``on_receipt``, and the analysis ``on_tick``."""
        start, marker = found.report, found.marker
        prompt = options.stop_on or (options.updates.console and overseer.current.hurries_console)
        self._settings, self._queue, self._marker = settings, queue, marker
        self._guard, self._on_tick, self._budget = guard, on_tick, budget
        self._is_prompt = bool(prompt)
        info = StreamInfo(
            id=secrets.token_hex(16), run=start.run, opened=start.time, url=settings.url
        )
        self._journal = Journal(journals_in(settings.dir), info, settings.journal_limit)
        envelope: Envelope = {"run": start.run, "worker": start.worker, "attempt": start.attempt}
        self._writer = writer = ReportWriter(self._journal, envelope, guard)
        self.analysis = Analysis(
            writer,
            guard,
            SystemMonitor(options.updates, totals),
            Progress(totals, marker.reached),
            options.diagnosis if options.updates.diagnosis else None,
            options.rules,
            settings.heartbeat,
            HistoryFile(settings.dir, found, transport.history),
            budget.pause_after,
        )
        # Written here, because the writer thread would journal the first values before it.
        writer.write(start)
        split = partial(loop.split, start=found, time_of=writer.time_of)
        flows = (
            steady.SteadyWriter(queue, writer, marker) if steady.COMPILED and not prompt else None
        )
        start_thread("writer", WriterThread(queue, writer, guard, totals, split, flows).run)
        analysis = AnalysisThread(
            queue, writer, guard, totals, analyse=self.analysis.analyse, tick=self._tick
        )
        start_thread("analysis", analysis.run)
        self.sender = Sender(
            self._journal, transport, guard, totals, on_receipt, budget.pause_after
        )

    def diagnose(self, timeout: float | None) -> bool:
        """Waits until all that is queued is journaled and diagnosed."""
        return self._queue.drain(timeout, self.analysis.flush)

    def flush(self, timeout: float | None) -> bool:
        """Waits until the server has all that is queued."""
        began = time.monotonic()
        if not self._queue.drain(timeout, self.analysis.catch_up):
            return False
        left = None if timeout is None else max(timeout - (time.monotonic() - began), 0)
        return self.sender.flush(left)

    def end(self, report: EndReport, deadline: float, device_deadline: float) -> bool:
        """Completes the journal. Returns whether that was done by ``deadline``."""

        def finish() -> None:
            self.analysis.finish(report)
            report.time = time.time()
            self._writer.write(report)
            self._journal.close()
            self._marker.close()

        return self._queue.close(deadline, device_deadline, finish)

    def deliver(self, deadline: float, *, complete: bool) -> bool:
        """Sends the rest, or says what is left and how to send it. Returns whether all is sent."""
        journal = self._journal
        if self.sender.finish(deadline) and complete:
            journal.remove_if_delivered()
            return True
        if not complete:
            say("The disk does not answer; the last reports could not be written.")
        elif unwritten := journal.unwritten:
            say(f"{unwritten:,} reports reached neither the disk nor a server, and are lost.")
        left = journal.count - journal.next - journal.unwritten
        if complete and left > 0 and not overseer.current.quiet:
            how = "`trainmon sync`" if self._settings.url else "`trainmon serve` or `trainmon sync`"
            say(f"{left:,} reports wait in {journal.path}; {how} sends them.")
        return False

    def child_sink(self) -> ChildSink:
        """For a forked child. Its journal's id begins with ours, by which our sender finds it."""
        own, settings = self._journal.info, self._settings
        info = own.model_copy(update={"id": f"{own.id}.{secrets.token_hex(8)}", "host": None})
        journal = Journal(journals_in(settings.dir), info, settings.journal_limit)
        return ChildSink(ReportWriter(journal, self._writer.envelope, self._guard))

    def _tick(self, cost: float) -> float:
        """``cost`` is the CPU time that this turn has taken."""
        self._on_tick()
        self._marker.touch()
        turn = _PROMPT_TURN_SECONDS
        if not self._is_prompt:
            turn = min(max(self._budget.pause_after(cost), _TURN_SECONDS), _LONGEST_TURN_SECONDS)
        return min(self.analysis.tick(), turn)
