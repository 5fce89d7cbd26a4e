"""The report, as a file and on the terminal."""

import textwrap
from collections import Counter
from typing import Literal

from pydantic import BaseModel, Field

Outcome = Literal["passed", "failed", "not applicable", "unsettled", "not run"]
Figures = dict[str, bool | int | float | str | None]


class Result(BaseModel):
    name: str
    outcome: Outcome
    reason: str = ""
    """Why it has not passed."""
    seconds: float = 0.0
    figures: Figures = Field(default_factory=dict)
    traceback: str = ""
    output: str = ""
    """The end of what the check has printed, such as warnings, or the stacks of a hang."""

    @property
    def is_failure(self) -> bool:
        return self.outcome in ("failed", "not run")

    def as_text(self) -> str:
        figures = ", ".join(f"{name}={value}" for name, value in self.figures.items())
        outcome = self.outcome.upper() if self.is_failure else self.outcome
        lines = [f"{self.name:<20}{outcome:<15}{self.seconds:5.1f} s"]
        for detail in (self.reason.partition("\n")[0], figures):
            lines += textwrap.wrap(detail, 96, initial_indent="    ", subsequent_indent="    ")
        return "\n".join(lines)


class Report(BaseModel):
    format: Literal[1] = 1
    date: str
    versions: dict[str, str | None]
    checks: list[Result]
    """The first one's figures describe the device and its driver."""

    @property
    def has_failure(self) -> bool:
        return any(result.is_failure for result in self.checks)

    def tally(self) -> str:
        counts = Counter(result.outcome for result in self.checks)
        return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
