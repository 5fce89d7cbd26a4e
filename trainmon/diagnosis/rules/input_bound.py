from collections import deque
from dataclasses import dataclass
from operator import add

from trainmon.diagnosis.builtin import NEEDS_MODEL, BuiltinRule, Threshold, Topic
from trainmon.reports import metrics
from trainmon.reports.observations import Share
from trainmon.reports.stats import Scalars

# If a step waits for fewer seconds than this, the loader is not slow: the model is tiny.
_LEAST_WAIT = 1e-3
# Times are summed over stretches of steps, because loaders stall in bursts.
_STRETCH_STEPS, _FEWEST_STRETCHES, _MOST_STRETCHES = 20, 3, 50


@dataclass(slots=True)
class _Stretch:
    first_step: int
    steps: int = 0
    waiting: float = 0.0
    total: float = 0.0


class InputBound(BuiltinRule):
    """The loop spends most of its time waiting for data.

    In the last 1,000 timed steps or fewer, the wait is more than `input_bound` of the time, and
    more than 1 ms a step. Validation and the longest pause are left out.
    """

    code = "input_bound"
    evidence = ("time",)
    unit = "share"
    topic = Topic.MACHINE
    order = 200
    needs_finite = False
    routine = True
    cause = "The data arrives more slowly than the model can use it."
    advice = "Give the DataLoader more workers and persistent_workers=True, or cache the data."
    needs = f"{NEEDS_MODEL}, and 60 timed steps"
    limit = Threshold(
        "input_bound",
        0.5,
        "The share of the step time that is spent waiting for data. "
        "At a half, a faster loader would double the speed.",
        Share,
    )

    def __init__(self) -> None:
        self._stretches: deque[_Stretch] = deque(maxlen=_MOST_STRETCHES)
        self._open: _Stretch | None = None

    def on_table(self, table: Scalars) -> None:
        waits, totals = table.values.get(metrics.DATA_TIME), table.values.get(metrics.STEP_TIME)
        rests = table.values.get(metrics.COMPUTE_TIME)
        if (
            waits and rests and totals is None
        ):  # Among light steps, these have a table to themselves.
            totals = list(map(add, waits, rests))
        if waits is None or totals is None:
            return
        validations = table.values.get(metrics.VALIDATION_TIME) or [0.0] * len(waits)
        at = 0
        while at < len(waits):
            stretch = self._open = self._open or _Stretch(table.steps[at])
            part = slice(at, min(len(waits), at + _STRETCH_STEPS - stretch.steps))
            stretch.steps += part.stop - at
            stretch.waiting += sum(waits[part])
            stretch.total += sum(totals[part]) - sum(validations[part])
            at = part.stop
            if stretch.steps == _STRETCH_STEPS:
                self._stretches.append(stretch)
                self._open = None
                self._check(table.steps[at - 1])

    def _check(self, step: int) -> None:
        if len(self._stretches) < _FEWEST_STRETCHES:
            return
        self.checked = True
        # Leave out the worst stretch. A single pause is a checkpoint, or the loader's start.
        kept = sorted(self._stretches, key=lambda stretch: stretch.waiting)[:-1]
        waiting, total = sum(each.waiting for each in kept), sum(each.total for each in kept)
        share, limit = waiting / total if total > 0 else 0.0, self.limit
        wait = waiting / (len(kept) * _STRETCH_STEPS)
        if share > limit and wait > _LEAST_WAIT:
            if "reward" in self.run.policy.traces:
                self.cause = "The samples and their rewards come more slowly than they are used."
                self.advice = "Time the reward function, and whatever generates the samples."
            self.flag(
                f"{share:.0%} of the training time goes by waiting for data: "
                f"{wait * 1e3:,.1f} ms a step.",
                step=self._stretches[0].first_step,
                last_step=step,
                value=share,
                threshold=limit,
            )
        elif share < 0.8 * limit:
            self.resolve(harmless=True)
