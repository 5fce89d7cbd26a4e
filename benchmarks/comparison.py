"""What a monitor adds to a step, from the times of a watched model and its twin."""

import math
from dataclasses import dataclass, field
from statistics import mean, stdev
from typing import NamedTuple


class Estimate(NamedTuple):
    seconds: float
    error: float
    """One standard error."""


@dataclass(frozen=True)
class Comparison:
    """All times are seconds a step. The lists have an entry for each pair of blocks."""

    watched: list[float]
    plain: list[float]
    sampled: list[bool]
    """Whether the monitor recorded tensors in the block's first step."""
    background: float
    """The CPU time of all other threads."""
    own: float
    """The monitor's own count of its time in the training thread."""
    elements: int
    counted: list[float] = field(default_factory=list)
    """The same count for each block, if the monitor keeps one."""

    @property
    def step(self) -> float:
        return mean(self.plain)

    def percent(self, seconds: float) -> float:
        return 100 * seconds / self.step

    def adds(self) -> Estimate:
        differences = [a - b for a, b in zip(self.watched, self.plain, strict=True)]
        return Estimate(mean(differences) + self.background, _error(differences))

    def adds_with(self, quick: "Comparison") -> Estimate:
        """Like ``adds``, but takes the cost of blocks without a sample from ``quick``.

        ``quick`` is the same model on a smaller batch. Such blocks cause nearly all the noise,
        which grows with the step time. What the monitor does more on the full batch is added by its
        own count.
        """
        sampled, others = self._differences(True), quick._differences(False)
        share = len(sampled) / len(self.sampled)
        ordinary = mean(others) + self._counted_without_sample() - quick._counted_without_sample()
        seconds = sum(sampled) / len(self.sampled) + (1 - share) * ordinary + self.background
        # Too few blocks have a sample to estimate their spread, so use that of the others.
        spread = stdev(self._differences(False))
        error = spread * math.sqrt(len(sampled)) / len(self.sampled)
        return Estimate(seconds, math.hypot(error, (1 - share) * _error(others)))

    def _counted_without_sample(self) -> float:
        pairs = zip(self.counted, self.sampled, strict=False)
        return mean([seconds for seconds, flag in pairs if not flag] or [0.0])

    def _differences(self, sampled: bool) -> list[float]:
        pairs = zip(self.watched, self.plain, self.sampled, strict=True)
        return [watched - plain for watched, plain, flag in pairs if flag == sampled]


def pooled(runs: list[Comparison]) -> tuple[Comparison, Estimate]:
    """Merges processes of equal length. The error comes from the spread between processes, which is
    larger than the spread between one process's blocks would suggest.
    """
    whole = Comparison(
        watched=[seconds for run in runs for seconds in run.watched],
        plain=[seconds for run in runs for seconds in run.plain],
        sampled=[flag for run in runs for flag in run.sampled],
        background=mean(run.background for run in runs),
        own=mean(run.own for run in runs),
        elements=runs[0].elements,
    )
    return whole, Estimate(whole.adds().seconds, _error([run.adds().seconds for run in runs]))


def _error(values: list[float]) -> float:
    return stdev(values) / math.sqrt(len(values))
