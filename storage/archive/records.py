"""The records of a run's archive, in the order in which they come. Each is a line of JSON.

Records name an attempt by its index in ``Head.attempts``. In a fork, the index after the last one
marks inherited data. That data may follow the fork's own, under a second head with the same name.
Times that are whole numbers are UTC epoch microseconds.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainmon.reports import limits
from trainmon.reports.base import (
    Config,
    Count,
    Id,
    Kind,
    Model,
    Name,
    Number,
    Step,
    Tags,
    Text,
    Time,
    Worker,
)
from trainmon.reports.batch import AnyReport
from trainmon.reports.lifecycle import ForkPoint
from trainmon.storage.attempts.settings import AttemptSettings
from trainmon.storage.team.models import WrittenNote
from trainmon.storage.views import Health, Scope, Status, StoredStatistic

MEMBER_SUFFIX = ".trainmon.jsonl"
"""An archive is a ZIP file. It has one member with this suffix for each run."""
LAST_MICROSECOND = limits.MAX_TIME * 10**6
_Microseconds = Annotated[int, Field(ge=0, le=LAST_MICROSECOND)]


class ArchivedAttempt(Model):
    worker: Worker
    id: Id
    started: Time
    updated: Time
    status: Status
    health: Health
    beside: bool
    announced: bool
    first_step: Step | None
    last_step: Step | None
    traceback: Text | None
    clock_offset: Time = 0.0
    position: Annotated[float, Field(ge=0, le=2 * limits.MAX_TIME)] | None = None
    found_earlier: bool | None = None
    loops: list[tuple[_Microseconds, Step, Name, Step | None, _Microseconds]] = Field(
        default_factory=list, max_length=limits.LOOPS
    )
    """Each loop report's ``time``, ``step``, ``metric``, ``guessed`` and ``guessed_until``."""
    passed: dict[Name, _Microseconds] = Field(default_factory=dict)
    settings: AttemptSettings | None = None


class ArchivedFork(ForkPoint):
    time: Time
    whole: bool
    """The archive holds what the fork inherits. It does not if the parent could not be read."""


class Head(Model):
    type: Literal["run"] = "run"
    format: Literal[1, 2, 3, 4] = 4
    id: Id
    project: Name
    name: Name
    group_name: Name | None
    notes: Text
    archived: bool
    announced: bool
    revision: Annotated[int, Field(ge=0, le=2**53)]
    tags: Tags
    config: Config
    attempts: Annotated[list[ArchivedAttempt], Field(min_length=1, max_length=limits.ATTEMPTS)]
    edited: list[str] = Field(default_factory=list)
    """What users have changed by hand."""
    fork: ArchivedFork | None = None
    baseline: bool = False
    owner: Name | None = None
    step_notes: list[WrittenNote] = Field(default_factory=list, max_length=limits.STEP_NOTES)


class SeriesHead(Model):
    """Opens the series that the following points belong to."""

    type: Literal["series"] = "series"
    scope: Scope
    worker: Worker
    position: Annotated[int, Field(ge=0, lt=limits.METRICS)] | None = None
    """Null for inherited points, whose series goes last unless the fork has it too."""
    name: Name
    starts: dict[Count, Step]
    """The step of each attempt's first point."""


class Points(Model):
    """Superseded points come before those that are shown."""

    type: Literal["points"] = "points"
    steps: Annotated[list[Step], Field(min_length=1)]
    times: list[_Microseconds]
    values: list[Number]
    attempts: list[Count]

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if {len(self.times), len(self.values), len(self.attempts)} != {len(self.steps)}:
            raise ValueError("steps, times, values and attempts must be of one length")
        return self


class Tensors(Model):
    """Opens the tensors that the following blocks belong to."""

    type: Literal["tensors"] = "tensors"
    worker: Worker
    kind: Kind
    names: Annotated[list[Name], Field(min_length=1, max_length=limits.TENSORS)]
    statistics: list[StoredStatistic] = Field(default_factory=list, max_length=limits.STATISTICS)
    """The extra statistics that the blocks may have."""


class PackedBlock(Model):
    """An encoded ``blocks.Block``: all tensors at one step, or as a tile one at many steps."""

    type: Literal["sample", "tile"]
    stats: bytes
    histograms: bytes | None
    """Null for a sample whose histograms are in tiles."""


class Kept(Model):
    type: Literal["report"] = "report"
    report: AnyReport


class Tail(Model):
    """The last record. It shows that the archive is not cut short."""

    type: Literal["end"] = "end"


Record = Annotated[
    Head | SeriesHead | Points | Tensors | PackedBlock | Kept | Tail, Field(discriminator="type")
]


class Restored(Model):
    """What became of one run of an archive."""

    run: str
    outcome: Literal["restored", "updated", "present", "failed"]
    reason: str | None = None


class Restoration(Model):
    runs: list[Restored]
