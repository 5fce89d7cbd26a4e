"""Puts reports into the journal, and counts what does not fit."""

import time
from collections.abc import Iterator

from pydantic_core import to_json

from trainmon.listener.base.channel import Envelope
from trainmon.listener.base.guard import Guard
from trainmon.listener.base.rows import Entry, Table
from trainmon.listener.delivery.journal.writer import Journal
from trainmon.listener.delivery.scalar_tables import alike_tables, tabulate
from trainmon.reports import limits
from trainmon.reports.base import FORMAT_VERSION, Document, Report
from trainmon.reports.findings import DiagnosisReport
from trainmon.reports.lifecycle import EndReport, LossesReport, StartReport
from trainmon.reports.packing import pack
from trainmon.reports.stats import StatsReport, TensorSample

# Keeps a record small enough for any proxy.
_BINS_A_RECORD = 2048
_VITAL = (StartReport, EndReport, LossesReport)


class ReportWriter:
    """It is thread-safe."""

    def __init__(self, journal: Journal, envelope: Envelope, guard: Guard) -> None:
        self.journal, self.envelope, self._guard = journal, envelope, guard
        self._epoch = time.time() - time.perf_counter()
        self._head = {"version": FORMAT_VERSION, **envelope, "type": "stats"}

    def write_rows(self, entries: list[Entry]) -> list[Table]:
        written = []
        for tables in tabulate(entries, self.fresh_epoch(), self._guard):
            self._write_tables(tables, max([table["times"][-1] for table in tables]))
            written += tables
        return written

    def write_alike(self, entries: list[Entry]) -> list[Table]:
        """Writes the rows if they are alike, which takes far fewer calls. Otherwise it returns no
        tables, and has written nothing."""
        tables = alike_tables(entries, self.fresh_epoch())
        for table in tables:
            self._write_tables([table], table["times"][-1])
        return tables

    def pieces(self, names: tuple[str, ...]) -> tuple[bytes, ...]:
        """The JSON of a report with one table: what comes around its time and its columns."""
        head = to_json(self._head)[:-1] + b',"time":'
        first, *others = (to_json(name) + b":[" for name in names)
        table = b',"scalars":[{"steps":[', b'],"times":[', b'],"values":{' + first
        return head, *table, *(b"]," + each for each in others), b"]}}]}"

    def fresh_epoch(self) -> float:
        """Times come from the steady clock, which keeps points in order. Its offset from UTC is
        set again only after the machine has slept."""
        epoch = time.time() - time.perf_counter()
        if epoch > self._epoch + 1:
            self._epoch = epoch
        return self._epoch

    def time_of(self, clock: float) -> float:
        """Returns the time that a row gets, given its reading of ``time.perf_counter``."""
        return self._epoch + clock

    def tables_of(self, entries: list[Entry]) -> list[Table]:
        """The tables that ``write_rows`` would return, without writing them."""
        return alike_tables(entries, self._epoch) or [
            table for part in tabulate(entries, self._epoch, self._guard) for table in part
        ]

    def write(self, report: Report) -> None:
        if isinstance(report, StatsReport) and report.samples:
            self._write_samples(report)
        elif isinstance(report, Document):
            kept = not report.thinnable or self.journal.admits(f"{report.type} {report.name}")
            if not (kept and self._append(report)):
                self._lose(f"{report.type} reports")
        elif not self._append(report):
            self._lose("diagnoses" if isinstance(report, DiagnosisReport) else "other reports")

    def _write_tables(self, tables: list[Table], latest: float) -> None:
        report = {**self._head, "time": latest, "scalars": tables}
        if not self.journal.append(to_json(report, inf_nan_mode="strings")):
            self._lose("scalars", sum(len(t["steps"]) * len(t["values"]) for t in tables))

    def _write_samples(self, report: StatsReport) -> None:
        kept = self.journal.admits("tensors")
        for samples in _by_record(report.samples):
            part = report.model_copy(update={"samples": samples})
            if not (kept and self._append(part, pack(part))):
                self._lose("tensor statistics", sum(len(sample.tensors) for sample in samples))

    def _append(self, report: Report, packed: bytes | None = None) -> bool:
        payload = packed or report.__pydantic_serializer__.to_json(report)
        fits = len(payload) <= limits.RECORD_BYTES
        return fits and self.journal.append(payload, vital=isinstance(report, _VITAL))

    def _lose(self, what: str, count: int = 1) -> None:
        self._guard.lose(what, count)
        self._guard.warn(
            what, f"The journal has no room for all {what}. The run's page counts what is left out."
        )


def _by_record(samples: list[TensorSample]) -> Iterator[list[TensorSample]]:
    """Yields the samples of one record at a time. A large sample is split over several."""
    record: list[TensorSample] = []
    room = _BINS_A_RECORD
    for sample in samples:
        bins = max([16, *(len(t.histogram.counts) for t in sample.tensors if t.histogram)])
        most = max(_BINS_A_RECORD // bins, 1)
        names = sample.names()
        for first in range(0, len(names), most):
            part = names[first : first + most]
            if record and bins * len(part) > room:
                yield record
                record, room = [], _BINS_A_RECORD
            record.append(sample if len(names) <= most else sample.only(set(part)))
            room -= bins * len(part)
    if record:
        yield record
