import math
from collections import defaultdict, deque
from statistics import median
from typing import Any

from trainmon.diagnosis.builtin import BuiltinRule, Group, Threshold, Topic
from trainmon.diagnosis.curve import summarize
from trainmon.diagnosis.history import CONTINUITY, drop_one
from trainmon.diagnosis.names import Role
from trainmon.diagnosis.rules._fingerprints import Fingerprint, checkpoint_step, lost_weights
from trainmon.diagnosis.run import layer_of
from trainmon.reports.stats import Scalars

# The losses that are compared, before and after the resume, and the fewest that are enough.
_BEFORE, _AFTER, _FEWEST = 20, 5, 3
# A jump of less than this many scales is none, however small the loss has become.
_SMALLEST_JUMP = 0.05
# A schedule is known by this many first rates. One that differs by this share has moved on.
_FIRST_RATES, _MOVED = 3, 0.2
# A rate under this share of the first one has ended its cycle, and may be meant to start again.
_CYCLE_END = 0.02
_LOAD = "Save `{0}.state_dict()` with each checkpoint, and call `{0}.load_state_dict(...)`{1}."


class ResumeMismatch(BuiltinRule):
    """A resume or a fork does not go on from where the run was.

    Weights are back at their initial values, or have nothing in common with the earlier ones. That
    is an error. Or the optimizer has lost its state, or the learning rate's schedule has started
    again. Or the first losses are more than `resume_jump` above the level that the loss had in the
    last half of the run, and above its noise.

    An older checkpoint, another optimizer, and a rate that was changed on purpose are no problem.
    """

    code = "resume_mismatch"
    evidence = ("loss", "rate")
    topic = Topic.OPTIMIZER
    order = 1
    explains = (
        *(Group.STUCK, Group.UNSTABLE, Group.UNITS),
        *("overfitting", "resume_mismatch", "schedule_misstepped"),
    )
    observes = (CONTINUITY,)
    applicable = False
    needs_finite = False
    needs = "needs some steps before the resume, and some after it"
    limit = Threshold(
        "resume_jump",
        0.25,
        "The rise of the loss at a resume, as a share of its level. Another order of the data "
        "causes far less.",
    )

    def __init__(self) -> None:
        self._audits: dict[str, list[Fingerprint]] = defaultdict(list)
        self._resumes = 0
        """How many of ``run.resumes`` have come."""
        self._step = self._onset = 0
        """The latest resume, and a step before all that it may cause."""
        self._checkpoint = math.inf
        """The step of the weights that were loaded, or an earlier one."""
        self._losses: deque[tuple[int, float]] = deque(maxlen=_BEFORE)
        self._new_losses: list[float] | None = None
        self._first_rates: list[tuple[int, float]] = []
        self._rate = (0, math.nan)
        self._rate_left: int | None = None
        """When the rate first differed from the first ones."""
        self._rate_returned = False
        self._new_rates: list[float] | None = None

    def on_audited(self, name: str, step: int, result: Any) -> None:
        self._reach(step)
        for key, found in result.items():
            earlier, now = self._audits[key], Fingerprint(step, found)
            if found["first"] and earlier:
                self.checked = True
                self._check_weights(earlier, now)
                self._check_state(key, earlier[-1], now)
            earlier.append(now)
            drop_one(earlier)

    def on_column(self, role: Role, name: str, table: Scalars) -> None:
        if role != "loss":
            return
        first = -_BEFORE if self._new_losses is None and not self._is_due(table.steps[-1]) else 0
        for step, value in zip(table.steps[first:], table.values[name][first:], strict=True):
            self._reach(step)
            if math.isfinite(value) and self._new_losses is not None and step >= self._step:
                self._new_losses.append(value)
                if len(self._new_losses) == _AFTER:
                    self._check_loss()
            elif math.isfinite(value):
                self._losses.append((step, value))

    def on_table(self, table: Scalars) -> None:
        rates = table.values.get(min(self.run.rate.metrics, default=""), ())
        for step, value in zip(table.steps, rates, strict=False):
            self._reach(step)
            if self._new_rates is not None and step >= self._step:
                self._new_rates.append(value)
                if len(self._new_rates) == _FIRST_RATES:
                    self._check_rate()
            else:
                self._follow_rate(step, value)

    def finish(self) -> None:
        self._check_loss()

    def _is_due(self, step: int) -> bool:
        resumes = self.run.resumes
        return self._resumes < len(resumes) and resumes[self._resumes] <= step

    def _reach(self, step: int) -> None:
        while self._is_due(step):
            self._step, self._resumes = self.run.resumes[self._resumes], self._resumes + 1
            self._onset = min([self._step, *(step for step, _ in self._losses)])
            self._new_losses, self._new_rates, self._checkpoint = [], [], math.inf
            self.applicable = True

    def _check_weights(self, earlier: list[Fingerprint], now: Fingerprint) -> None:
        self._checkpoint = checkpoint_step(earlier, now)
        reset, foreign = lost_weights(earlier, now)
        if lost := reset or foreign:
            self.cause = "The checkpoint was not loaded, or `strict=False` hides keys that differ."
            self.advice = "Call `model.load_state_dict(checkpoint, strict=True)` before training."
            what = f"is as it was at step {earlier[0].step:,}" if reset else "is new"
            self._flag_mismatch(
                "weights",
                f"The run resumes without its weights: `{lost[0]}` {what}. That holds for "
                f"{len(lost)} of the {len(now.weights)} tensors that were compared.",
                line=now.line,
                layer=layer_of(lost[0]),
                value=len(lost),
                threshold=0,
                severity="error",
                onset=self._onset - 1,
            )

    def _check_state(self, key: str, earlier: Fingerprint, now: Fingerprint) -> None:
        if earlier.kind == now.kind and earlier.keeps_state and now.keeps_state and now.is_fresh:
            self.cause = "Without its moments and its momentum, the first steps are the wrong size."
            self.advice = _LOAD.format("optimizer", "")
            self._flag_mismatch(
                f"optimizer{f' {key}' if key else ''}",
                f"The run resumes at step {self._step or now.step:,}, but {now.kind} has no state. "
                f"It had one at step {earlier.step:,}.",
                line=now.line,
                value=0,
                threshold=1,
                onset=self._onset,
            )

    def _follow_rate(self, step: int, value: float) -> None:
        first = self._first_rates
        if len(first) < _FIRST_RATES or step < first[-1][0]:
            first[:] = sorted([*first, (step, value)])[:_FIRST_RATES]
        elif step > self._rate[0] and value != first[-1][1]:
            self._rate_left = self._rate_left or step
        if step > self._rate[0]:
            fell = self._rate[1] < first[-1][1] * (1 - _MOVED) and step > first[-1][0]
            self._rate_returned |= fell and value > self._rate[1]
            self._rate = step, value

    def _check_rate(self) -> None:
        new, self._new_rates = self._new_rates or [], None
        first, last = [value for _, value in self._first_rates], self._rate[1]
        if len(first) < _FIRST_RATES or self._rate_left is None or self._rate_returned:
            return
        # The optimizer's state may bring back the old rate for one step.
        again = all(map(math.isclose, new[1:], first[1:]))
        # A checkpoint from before the rate's first change rightly has the first rate.
        older = self._rate_left > min(self._checkpoint, self._step - 1)
        if again and not older and not math.isclose(new[-1], last, rel_tol=_MOVED):
            self.cause = "The scheduler was made anew, and counts from zero."
            self.advice = _LOAD.format("scheduler", " after the optimizer's")
            self._flag_mismatch(
                "rate",
                f"The learning rate had reached {last:.3g}. After the resume it is {new[-1]:.3g}, "
                "as in the run's first steps.",
                value=new[-1],
                threshold=last,
                doubt="note" if last < _CYCLE_END * first[-1] else None,
                onset=self._onset,
            )

    def _check_loss(self) -> None:
        new, self._new_losses, run = self._new_losses or [], None, self.run
        if min(len(new), len(self._losses)) < _FEWEST or run.moving_objective:
            return
        self.checked = True
        steps, values = zip(*self._losses, strict=True)
        before, after = summarize(steps, values), median(new)
        # The checkpoint may be older than the last step.
        began = run.loss.history[0].first_step if run.loss.history else steps[0]
        since = min(self._checkpoint, (began + self._step) / 2)
        blocks = (b for b in run.loss.history if since <= b.last_step < self._step)
        level = max([before.level, *(block.level for block in blocks)])
        least = max(self.limit * abs(level), 3 * before.noise, _SMALLEST_JUMP * run.loss.scale)
        if after - level > least and after > sorted(values)[-2]:
            self.cause = "The weights, the data or the way the loss is computed are not the same."
            self.advice = "Compare the loss of one batch before saving and after loading."
            self._flag_mismatch(
                "loss",
                f"The loss jumps from {before.level:.3g} to {after:.3g} at the resume.",
                value=(after - before.level) / (abs(before.level) or math.inf),
                threshold=self.limit,
                onset=self._onset + 1,
            )

    def _flag_mismatch(self, key: str, message: str, **details: Any) -> None:
        self.flag(message, step=self._step or None, key=key, **details)
