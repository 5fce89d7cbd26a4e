import math
from collections import deque
from itertools import pairwise
from operator import sub
from statistics import median

from trainmon.diagnosis.builtin import Group, Threshold
from trainmon.diagnosis.curve import jitter
from trainmon.diagnosis.rules._loss import SETTLED, LossRule
from trainmon.diagnosis.spikes import BEFORE
from trainmon.diagnosis.wording import plural
from trainmon.reports.base import Document
from trainmon.reports.spikes import SpikeReport

# A spike is brief, so it is measured in this share of the level.
_SHARE = 0.25
# The loss of small batches has a long tail, but a new record is less than this many times the last.
_OVER_NOISE = 3
# After only this many values, the tail may be twice as long as it looks.
_UNSEEN = 80
# A record is remembered for about this share of the run, and for at least this many blocks.
_MEMORY_SHARE, _MEMORY_BLOCKS = 0.25, 10
# Fewer values than this often look steady by chance.
_FOR_NOISE = 30
# An optimizer's first steps often overshoot, so the first blocks are measured in whole scales.
_FIRST_BLOCKS = 3
# A validation loss swings early in a healthy run too, but by less than this many scales.
_VALIDATION_SCALES = 1.5
_RECORDS = 32
_CAUSES = {
    "": (
        "A batch with corrupt or extreme data, or a learning rate at the edge of stability.",
        "Check the data of that step. If it is sound, clip the gradients or lower the rate.",
    ),
    "data": (
        "Bad data: a few examples made the spike.",
        "Open the record of step {step}, which names those examples. Mend or drop them.",
    ),
    "instability": (
        "Instability, since most examples got worse at once; or else the whole batch is bad.",
        "Open the record of step {step} to see which layers' gradients rose. Clip the gradients, "
        "or lower the rate.",
    ),
    "unclear": (
        "A batch with corrupt or extreme data, or a learning rate at the edge of stability.",
        "Open the record of step {step}. If its data is sound, clip or lower the rate.",
    ),
    "validation": (
        "The weights may be unstable, or the validations may not all measure the same thing.",
        "Validate that checkpoint again. Check the validation data, and any running statistics.",
    ),
}


class LossSpike(LossRule):
    """One loss is far above its neighbours.

    It is more than `loss_spike` units above the median of the ten values before it, and has risen
    by half of that in one step. Here a steady loss's unit is a quarter of its level. The excess is
    also at least three times the largest of about the last quarter of the run. In the first 30
    values, and after the learning rate was raised, the unit is a whole scale.

    A validation loss that has fallen has a spike if it jumps by 1.5 of its own scales, or if it
    has been steady and then doubles.

    Where the step has a [record](spikes.md), the finding says what its examples show.
    """

    code = "loss_spike"
    evidence = ("loss", "norm", "rate")
    order = 150
    group = Group.UNSTABLE
    explains = (Group.STUCK, Group.UNITS, "exploding_gradients", "updates_too_large")
    cause, advice = _CAUSES[""]
    limit = Threshold(
        "loss_spike",
        1.0,
        "The excess of one loss over the median before it, in units. "
        "A language model's batches differ by up to 0.5.",
    )

    def __init__(self) -> None:
        self._record = 0.0
        """The largest excess that was no spike. It fades, because noise shrinks in training."""
        self._rates: list[float] = []
        self._before_spike = (math.inf, 0.0)
        """The level before the first spike, and the unit there."""
        self._spikes, self._last_spike = 0, -1
        self._validation_spike = -1
        self._worst = (0.0, "", range(0))
        """The largest spike's excess, its description, and the steps that may hold its record."""
        self._records: deque[SpikeReport] = deque(maxlen=_RECORDS)
        self._worst_record: SpikeReport | None = None
        self._steps = (0, 0)
        """The first and last step of the latest spike."""
        self._has_passed = False

    def on_document(self, report: Document) -> None:
        if isinstance(report, SpikeReport) and report.loss and report.loss.spiked:
            brief: dict[str, list[object]] = {"layers": [], "losses": [], "examples": []}
            self._records.append(report.model_copy(update=brief))
            # From a device, the record comes some steps after the loss.
            if not self._worst_record and report.step in self._worst[2] and self.checked:
                self._flag()
                if self._has_passed:
                    self.resolve()

    def on_losses(self) -> None:
        loss = self.run.loss
        if loss.recent is None or not self.loss_should_fall():
            return
        self._rates = [*self._rates[-_FIRST_BLOCKS:], self.run.rate.value]
        level, unit = self._before_spike
        if not self._check_block() and loss.recent.level < level + SETTLED * unit / _SHARE:
            self._has_passed = True
            self.resolve()

    def finish(self) -> None:
        if len(self.run.loss.values) < self.run.loss.block_size and self.loss_should_fall():
            self._check_block()

    def on_validation(self, step: int, value: float) -> None:
        validation = self.run.validation
        before = [each for _, each in validation.window[-1 - 2 * BEFORE : -1]]
        if len(before) < 2 or self.run.moving_objective:
            return
        first, level = validation.head[0], min(before[-_FIRST_BLOCKS:])
        scale = max(abs(first), first - level)
        least = _VALIDATION_SCALES * scale
        if len(before) >= BEFORE:
            swing = max(abs(after - one) for one, after in pairwise(before[-BEFORE:]))
            least = min(least, max(validation.unit(level, swing), _OVER_NOISE**2 * swing))
        jump = value - before[-1]
        # A spike of the training loss since the last validation is the same event.
        repeats = self._last_spike >= validation.window[-2][0]
        if first - level > SETTLED * scale and jump > self.limit * least > 0 and not repeats:
            self.cause, self.advice = _CAUSES["validation"]
            self._validation_spike = step
            self.flag(
                f"The validation loss jumped from {before[-1]:.3g} to {value:.3g}.",
                step=step,
                key="validation",
                value=jump / least,
                threshold=self.limit,
            )
        elif value <= level + SETTLED * scale and value <= first:
            self.resolve("validation")

    def _check_block(self) -> bool:
        """Returns whether the latest block has a spike."""
        loss, limit = self.run.loss, self.limit
        start = max(len(loss.window) - len(loss.values), BEFORE)
        points = loss.window[start:]
        if not points:
            return False
        self.checked |= loss.count > 2 * loss.block_size
        span = max(2 * BEFORE, _FIRST_BLOCKS * loss.block_size)
        before = [value for _, value in loss.window[max(0, start - span) : start]]
        longer = [value for _, value in loss.window[max(0, start - _FOR_NOISE) : start]]
        level = median(before[-loss.block_size :])
        lately = jitter(before)
        noise = max(lately, jitter(longer), self._record)
        unit = loss.unit(level, max(lately, self._record / _OVER_NOISE), _SHARE)
        early = loss.count <= _FIRST_BLOCKS * loss.block_size
        if early or (self._rates and self._rates[-1] > 2 * min(self._rates)):
            unit = loss.scale
        if early and loss.recent:
            noise = max(noise, loss.recent.noise)
        bar = level + max(limit * unit, _OVER_NOISE * (1 + _UNSEEN / loss.count) * noise)
        values = [value for _, value in points]
        top = max(values)
        # A steady climb is left to `diverging`.
        abrupt = max(map(sub, values, [before[-1], *values])) > limit * unit / 2
        if not (top > bar and abrupt) or self._is_part_of_the_objective():
            memory = max(_MEMORY_BLOCKS, _MEMORY_SHARE * loss.blocks)
            excess = top - max(level, median(loss.values))
            self._record = max(self._record * (1 - 1 / memory), excess)
            return False
        steps = [step for step, value in points if value > bar]
        self.checked = True
        self._spikes, self._last_spike = self._spikes + len(steps), steps[-1]
        if self._validation_spike >= steps[0]:
            self.findings.forget(self._finding_id("validation"))
        self._before_spike = min(self._before_spike, (level, unit))
        jump = f"The loss jumped from {level:.3g} to {top:.3g}"
        if (excess := (top - level) / unit) > self._worst[0]:
            self._worst = excess, jump, range(loss.window[start - 1][0], steps[-1] + 1)
            self._worst_record = None
        self._steps, self._has_passed = (steps[0], steps[-1]), False
        self._flag()
        return True

    def _flag(self) -> None:
        excess, jump, steps = self._worst
        records = (each for each in self._records if each.step in steps)
        # The first record shows the cause, and later ones what it has led to.
        record = self._worst_record = self._worst_record or next(records, None)
        message = f"{jump}; it was far above its level in {plural(self._spikes, 'step')}."
        self.cause, self.advice = _CAUSES[record.verdict if record else ""]
        if record:
            self.advice = self.advice.format(step=record.step)
            if record.verdict != "unclear":
                message += f" Step {record.step}: {record.message}"
        first, last = self._steps
        self.flag(
            message, step=first, onset=first - 1, last_step=last, value=excess, threshold=self.limit
        )

    def _is_part_of_the_objective(self) -> bool:
        since = self.run.first_step
        if self.has_fallen():
            return False
        return self.is_excused(since, rising=False) or bool(self.run.objective.doubt(since))
