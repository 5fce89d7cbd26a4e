"""The request and response models of the curves routes."""

from typing import Annotated, Self, get_args

from pydantic import Field, FiniteFloat, model_validator

from trainmon.reports import limits
from trainmon.reports.base import Id, Kind, Model, Number, Worker
from trainmon.reports.statistics import NAME_PATTERN

_SOURCES = rf"metric|system|({'|'.join(get_args(Kind))})\.{NAME_PATTERN}"
_Address = Annotated[str, Field(max_length=limits.NAME_LENGTH + limits.STATISTIC_NAME_LENGTH + 20)]


class CurveQuery(Model):
    """Asks for each series of each worker of each run."""

    run: Annotated[list[Id], Field(min_length=1)]
    series: Annotated[
        list[Annotated[_Address, Field(pattern=rf"^({_SOURCES}):[^\x00]{{1,}}$")]],
        Field(min_length=1),
    ]
    """``metric:NAME``, ``system:NAME`` or ``KIND.STATISTIC:TENSOR``. The statistic ``spread`` is
    the mean, with a band of two standard deviations. ``system:gpu/*/NAME`` is that figure of each
    worker's own GPU, whatever its number."""
    worker: Annotated[list[Worker], Field(max_length=limits.QUERY_CURVES)] = Field(
        default_factory=list
    )
    """By default, each run's first worker."""
    all_workers: bool = False
    """Stands for a ``worker`` for each of the run's."""
    points: Annotated[int, Field(ge=10, le=10_000)] = 1000
    """The most points for the whole curve. As many again may lie between ``low`` and ``high``."""
    x: Annotated[_Address, Field(pattern=r"^(step|time|clock|epoch|metric:[^\x00]+)$")] = "step"
    """``time`` is seconds since the run began, and ``clock`` is seconds since 1970. ``epoch`` grows
    evenly within an epoch. ``metric:NAME`` is that metric's latest value at each step.
    """
    low: FiniteFloat | None = None
    high: FiniteFloat | None = None
    smoothing: Annotated[float, Field(ge=0, le=0.9999)] = 0
    """The weight of a debiased exponential moving average."""
    trend_low: FiniteFloat | None = None
    trend_high: FiniteFloat | None = None
    superseded: bool = False
    combine: bool = False
    """Give one curve per series: the mean of the finite values, with a band over their range."""
    outliers: Annotated[int, Field(ge=0, le=64)] = 0
    """With ``combine`` over the workers of one run: also give the curves of this many that stand
    out. They have non-finite values, or an extreme mean, peak or last value."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.all_workers and self.worker:
            raise ValueError("give either worker or all_workers")
        self.check_size(len(self.run) * max(len(self.worker), 1))
        return self

    def check_size(self, workers: int) -> None:
        """Raises ``ValueError`` if the answer for that many workers of all runs is too large."""
        curves = workers * len(self.series)
        if curves > limits.QUERY_CURVES:
            raise ValueError(f"runs times workers times series is over {limits.QUERY_CURVES:,}")
        if self.combine:
            curves = len(self.series) * (1 + self.outliers)
        if curves * self.points > limits.ANSWER_VALUES:
            raise ValueError(f"curves times points is over {limits.ANSWER_VALUES:,}")


class TableQuery(CurveQuery):
    group: list[Annotated[str, Field(pattern=r"^[^\x00 ]+ [^\x00]*$")]] = Field(
        default_factory=list, max_length=limits.QUERY_CURVES
    )
    """With ``combine``: a mean for each of these, and not one of all runs. Each is run ids with
    commas between them, then a space and a label."""

    def groups(self) -> list[tuple[str, set[str]]]:
        """Each mean's label and runs."""
        named = (each.split(" ", 1) for each in self.group)
        return [(label, set(ids.split(","))) for ids, label in named] or [("mean", set(self.run))]


class Trend(Model):
    """The least-squares line through all finite points in a range, against their steps."""

    first_step: int
    last_step: int
    count: int
    start: Number
    """The line's value at ``first_step``."""
    slope: Number
    slope_error: Number
    """The slope's standard error."""


class Points(Model):
    steps: list[int]
    x: list[Number]
    values: list[Number]


class Curve(Points):
    run: str | None
    """Null for a combined curve. ``worker`` is then null too."""
    worker: int | None
    series: str
    smoothed: list[Number] | None = None
    lower: list[Number] | None = None
    upper: list[Number] | None = None
    left_out: list[Number | None] | None = None
    """Of a combined curve: at each step, a non-finite value that its mean has left out."""
    superseded: Points | None = None
    trend: Trend | None = None
    breaks: list[int] = Field(default_factory=list)
    """On a time axis, the indexes of the points before which the run was not running."""


class Curves(Model):
    curves: list[Curve]
    """A series that a run does not have is left out."""
