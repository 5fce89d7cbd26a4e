"""The analysis thread's own work: it runs the diagnosis and sends heartbeats."""

import time
from collections.abc import Callable

from trainmon.diagnosis import Diagnoser, DiagnosisConfiguration, RuleSet
from trainmon.listener.base.guard import Guard
from trainmon.listener.core import overseer
from trainmon.listener.core.alerts import Alerts
from trainmon.listener.core.history_file import HistoryFile
from trainmon.listener.core.rewinding_diagnoser import RewindingDiagnoser
from trainmon.listener.delivery.report_writer import ReportWriter
from trainmon.listener.system import launchers
from trainmon.listener.system.monitor import SystemMonitor
from trainmon.listener.system.progress import Progress
from trainmon.reports.base import Report
from trainmon.reports.findings import DiagnosisReport, Finding
from trainmon.reports.lifecycle import EndReport, LossesReport
from trainmon.reports.stats import StatsReport

# The first heartbeats come sooner, so that even a short run has system charts.
_FIRST_HEARTBEAT_SECONDS = 0.5
_SAVES_APART, _LONGEST_UNSAVED_SECONDS = 10, 30.0


class Analysis:
    """``findings`` may be read from any thread."""

    def __init__(
        self,
        writer: ReportWriter,
        guard: Guard,
        monitor: SystemMonitor,
        progress: Progress,
        diagnosis: DiagnosisConfiguration | None,
        rules: RuleSet,
        heartbeat: float,
        file: HistoryFile,
        pause_after: Callable[[float], float],
    ) -> None:
        """``pause_after`` is the budget's."""
        self._pause_after, self._save_at = pause_after, 0.0
        self._writer, self._guard, self._monitor = writer, guard, monitor
        self._diagnoser = diagnosis and RewindingDiagnoser(
            lambda: Diagnoser(diagnosis, rules), file.load
        )
        self._file, self._progress = file, progress
        self._codes = rules.codes
        self._alerts = Alerts()
        # Asked now, because a script may destroy its process group before the listener closes.
        self._one_worker = launchers.is_one_of_several()
        self._heartbeat, self._interval = heartbeat, min(heartbeat, _FIRST_HEARTBEAT_SECONDS)
        self._heartbeat_at = time.monotonic() + self._interval
        self._changed = False
        self._lost: dict[str, int] = {}
        self.findings: list[Finding] = []
        self.fresh: list[Finding] = []
        """Those that this attempt has shown itself. The others may have been mended."""

    def analyse(self, report: Report) -> None:
        if self._diagnoser and self._diagnoser.feed(report):
            self._take_findings(self._diagnoser)

    def tick(self) -> float:
        """Returns the seconds until the next heartbeat."""
        if time.monotonic() >= self._heartbeat_at:
            self._interval = min(2 * self._interval, self._heartbeat)
            self._heartbeat_at = time.monotonic() + self._interval
            self._send_heartbeat()
            self._writer.journal.sync()
            if time.monotonic() >= self._save_at:
                began = time.thread_time()
                self.save()
                # After a kill the server has the history too, so it need not be fresh.
                pause = _SAVES_APART * self._pause_after(time.thread_time() - began)
                self._save_at = time.monotonic() + min(pause, _LONGEST_UNSAVED_SECONDS)
        self._write_diagnosis()
        return self._heartbeat_at - time.monotonic()

    def flush(self) -> None:
        """Journals what would otherwise wait for the next tick or heartbeat."""
        self._write_diagnosis()
        if (lost := self._guard.lost) != self._lost:
            self._lost = lost
            self._writer.write(LossesReport(**self._writer.envelope, dropped=lost))

    def save(self) -> None:
        """Does what ``flush`` does, and saves the history for a later attempt."""
        self.flush()
        if self._diagnoser and (history := self._diagnoser.unsaved_history()):
            self._file.save(history)

    def catch_up(self) -> None:
        """Does what ``save`` does, and sends the progress without waiting for a heartbeat."""
        if figures := self._progress.read():
            self._writer.write(StatsReport(**self._writer.envelope, system=figures))
        self.save()

    def finish(self, end: EndReport) -> None:
        with self._guard.background:
            self._send_heartbeat()
        self._monitor.close()
        if diagnoser := self._diagnoser:
            with self._guard.background:
                diagnoser.finish(cut_short=overseer.current.cut_short)
                self._take_findings(diagnoser)
                self.save()
                self._file.prune()
                if self._writer.envelope["worker"] == 0:
                    checks = diagnoser.checked, diagnoser.unchecked
                    self._alerts.summarize(self.findings, *checks, end, one_worker=self._one_worker)
        else:
            # The server diagnoses a run that has no diagnosis, so send an empty one.
            unchecked: dict[str, str] = dict.fromkeys(self._codes, "switched off")
            self._writer.write(DiagnosisReport(**self._writer.envelope, unchecked=unchecked))
        self.flush()

    def _take_findings(self, diagnoser: RewindingDiagnoser) -> None:
        self.findings, self.fresh, self._changed = diagnoser.findings, diagnoser.fresh, True

    def _send_heartbeat(self) -> None:
        report = StatsReport(**self._writer.envelope)
        with self._guard.background:
            report.system = self._monitor.read() | self._progress.read()
        self._writer.write(report)
        self.analyse(report)
        self.flush()

    def _write_diagnosis(self) -> None:
        if self._changed and (diagnoser := self._diagnoser):
            self._changed = False
            # Announced here and not in `analyse`: the next report may name the op behind a NaN.
            self._alerts.announce(self.findings)
            self._writer.write(
                DiagnosisReport(
                    **self._writer.envelope,
                    findings=diagnoser.own,
                    checked=diagnoser.checked,
                    unchecked=diagnoser.unchecked,
                    loss=diagnoser.loss,
                    validation_loss=diagnoser.validation_loss,
                )
            )
