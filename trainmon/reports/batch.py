"""The body of ``POST /api/v1/reports``, and its answer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from trainmon.reports import limits
from trainmon.reports.alerts import AlertReport
from trainmon.reports.base import Count, Id, Model, Report, Step, Time
from trainmon.reports.definitions import MetricReport
from trainmon.reports.files import FileReport
from trainmon.reports.findings import DiagnosisReport
from trainmon.reports.graph import GraphReport
from trainmon.reports.incidents import IncidentReport
from trainmon.reports.initialization import StatsInitializationReport
from trainmon.reports.lifecycle import (
    ConfigReport,
    EndReport,
    LoopReport,
    LossesReport,
    NoticeReport,
    StartReport,
)
from trainmon.reports.media import MediaReport
from trainmon.reports.observations import AuditReport, ObservationsReport
from trainmon.reports.profiles import ProfilingReport
from trainmon.reports.provenance import CheckpointReport, FingerprintReport, ProvenanceReport
from trainmon.reports.sources import SourceReport
from trainmon.reports.spikes import SpikeReport
from trainmon.reports.stats import StatsReport
from trainmon.reports.tables import TableReport
from trainmon.reports.unknown import UnknownReport
from trainmon.reports.workers import WorkersReport

AnyReport = Annotated[
    StartReport
    | LoopReport
    | ConfigReport
    | EndReport
    | StatsInitializationReport
    | ProvenanceReport
    | CheckpointReport
    | FingerprintReport
    | StatsReport
    | DiagnosisReport
    | WorkersReport
    | LossesReport
    | NoticeReport
    | SourceReport
    | ObservationsReport
    | AuditReport
    | IncidentReport
    | SpikeReport
    | GraphReport
    | MediaReport
    | TableReport
    | FileReport
    | MetricReport
    | AlertReport
    | ProfilingReport
    | UnknownReport,
    Field(discriminator="type"),
]

_Number = Annotated[int, Field(ge=0, le=2**62)]


class Batch(Model):
    """Numbered reports. Those that the server already has take no effect."""

    stream: Id | None = None
    """Names the sequence that the numbers belong to. Without it, every report is taken as new."""
    first: _Number = 0
    """The number of the first report."""
    opened: Time | None = None
    """When the stream began. A stream that began before a run was deleted cannot recreate it."""
    sent: Time | None = None
    """The sender's clock, so that the server can allow for its offset."""
    reports: Annotated[list[AnyReport], Field(max_length=limits.BATCH_REPORTS)]
    completes: list[_Number] | None = None
    """Says that this server took these reports in part, while it knew only format 1. It now stores
    what it left out then. The list has each report's number, and takes the place of ``first``."""

    @property
    def numbering(self) -> Sequence[int]:
        return self.completes or range(self.first, self.first + len(self.reports))

    @property
    def end(self) -> int:
        """The number after that of the last report."""
        return self.numbering[-1] + 1 if self.reports else self.first

    def reports_from(self, number: int) -> list[Report]:
        """What there is to store, if the server already has the reports before ``number``."""
        return [each for at, each in zip(self.numbering, self.reports, strict=True) if at >= number]

    def model_dump_json(self, **options: Any) -> str:
        """Leaves out an absent ``completes``, which a server of format 1 would refuse."""
        absent = {"completes"} if self.completes is None else None
        options.setdefault("exclude", absent)
        return super().model_dump_json(**options)

    @model_validator(mode="after")
    def _check_numbers(self) -> Self:
        if self.completes is not None and (
            len(self.completes) != len(self.reports)
            or any(one >= following for one, following in pairwise(self.completes))
        ):
            raise ValueError("completes must have one number for each report, in rising order")
        return self

    @model_validator(mode="after")
    def _check_attempts(self) -> Self:
        senders = {(report.run, report.worker, report.attempt) for report in self.reports}
        if len(senders) > limits.BATCH_ATTEMPTS:
            raise ValueError(f"the reports belong to over {limits.BATCH_ATTEMPTS:,} attempts")
        return self


class Receipt(Model):
    """Says that the batch is stored durably. A sender ignores fields that it does not know."""

    next: Count
    """The stream's first number that the server does not have."""
    deleted: bool = False
    """The run was deleted, so its reports were discarded."""
    pause: float = 0.0
    """Seconds that a sender with no backlog should let pass before its next batch."""
    profile_steps: int | None = None
    """Someone has asked for a profile of this many steps."""
    left_out: str | None = None
    """What a stream's batch had beyond a run's limits. All else is stored."""
    keeps_unknown: bool = False
    """The server keeps fields and kinds that it does not know. One of format 1 refuses them."""
    unpacks: bool = False
    """The server takes tensor samples in the packed form that they have in a journal."""


class ResumePoint(Model):
    """Where a new attempt of a run would continue."""

    last_step: Step | None = None
    started: Time | None = None
    """When the attempt that reached ``last_step`` began."""
    time: Time | None = None
    """The present time by the clock of the worker's earlier attempts, or a little less."""
    deleted: Time | None = None
    """When a run with this id was last deleted."""
