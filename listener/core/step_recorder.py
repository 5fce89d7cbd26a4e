"""Turns the user's ``step`` and ``log`` calls into rows of scalars, and queues them.

This runs at every step, with cold CPU caches, where each call costs about a microsecond. So the
usual case makes few calls, and the unusual ones have methods of their own.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from trainmon.listener.base.errors import Stop
from trainmon.listener.base.guard import refuse
from trainmon.listener.base.rows import Row, plain_copy
from trainmon.listener.configuration import StatsUpdateConfiguration
from trainmon.listener.core.adapter import Adapter, Services
from trainmon.listener.core.builders import media_builder, sample_builder
from trainmon.listener.core.loop import Guess, LoopTracker, Turn, loop_metric
from trainmon.listener.core.reporter import Reporter
from trainmon.listener.core.step_counter import StepCounter
from trainmon.listener.core.thinning import LONG_STEP
from trainmon.listener.core.tokens import TokenRecorder
from trainmon.listener.core.values import take_count, take_metrics, take_value
from trainmon.listener.delivery.sink import SAMPLES
from trainmon.listener.media.values import Media
from trainmon.listener.stats.sample import Sample
from trainmon.listener.stats.statistics import SAMPLE_SIZE
from trainmon.reports import metrics as names
from trainmon.reports.lifecycle import NoticeReport
from trainmon.reports.limits import MAX_STEP

_Logged = tuple[float, Row, dict[str, Media]]
_MOST_HELD = 1000
_MOST_BEHIND = 16
_LIGHT_STEPS = (
    "The steps are short, so from step {:,} on only some have gradient norms and phase times. "
    "Your own values are complete. `StatsUpdateConfiguration(budget=...)` allows more."
)


class StepRecorder:
    """Its caller is inside the guard."""

    def __init__(
        self,
        adapter: Adapter,
        services: Services,
        reporter: Reporter,
        counter: StepCounter,
        loop: LoopTracker,
        updates: StatsUpdateConfiguration,
        *,
        watches_loss: bool,
    ) -> None:
        """With ``watches_loss``, a non-finite loss in ``log`` is eventful, as it is in ``step``."""
        self.adapter = adapter
        self._guard, self._budget, self._totals = services.guard, services.budget, services.totals
        self._iteration, self._reporter, self._counter = services.iteration, reporter, counter
        self._updates, self._watches_loss = updates, watches_loss
        # Re-entrant, because a user's signal handler may log in the middle of a call of ours.
        self._lock = threading.RLock()
        self._epoch: int | None = None
        self._loss_name, self._epoch_name = names.LOSS, names.EPOCH
        self._held: list[_Logged] = []
        """What was logged in the current iteration, and waits to learn its step."""
        self._loop = loop
        self._tokens: TokenRecorder | None = None
        self._first_step: int | None = None
        self._last_step = -1
        self._logged_step: int | None = None
        self._behind: dict[int, float] = {}
        """When the current iteration first logged at each step before the last one."""
        self._ended_at = time.perf_counter()
        self._has_thinned, self._is_timed = False, self._updates.timing
        self._is_bare = False
        """Since the last step but one, the user has given nothing but a loss."""
        self._budget.thinning.on_change = self._gap_changed

    def start(self, tokens: TokenRecorder) -> None:
        """Attaches the adapter, and begins the first iteration."""
        self._tokens = tokens
        self.watch(self.adapter, "")

    def watch(self, adapter: Adapter, prefix: str) -> None:
        """Attaches ``adapter``. ``prefix`` goes before the names of the loss and the epoch."""
        self.adapter = adapter
        self._loss_name, self._epoch_name = prefix + names.LOSS, prefix + names.EPOCH
        self.adapter.attach()
        self.adapter.begin_iteration(sample=self._budget.sampled, audit=self._budget.audited)
        self._ended_at = time.perf_counter()

    def log(self, metrics: Any, step: Any, walltime: Any = None) -> None:
        began = clock = time.perf_counter()
        self._is_bare = False
        if walltime is not None:
            clock += self._offset_of(walltime)
        row, media = plain_copy(metrics), None
        if row is None:
            row, media = take_metrics(metrics, self._guard)
        if step is None:
            step = self._place(clock, row, media or {})
        else:
            if type(step) is not int or not 0 <= step <= MAX_STEP:
                step = self._checked_step(step, len(row) + len(media or ()))
            if step is not None and step < (self._logged_step or 0) and walltime is None:
                clock = _later_than(clock)
            if step is not None and step < self._last_step and len(self._behind) < _MOST_BEHIND:
                self._behind.setdefault(step, clock)
        self._logged_step = step
        if step is None:
            pass
        elif media or not row or self._watches_loss:
            self._emit(step, clock, row, media or {})
        else:
            self._reporter.sink.put(step, clock, row)
        self._totals.listener_time += time.perf_counter() - began

    def step(
        self,
        loss: Any,
        metrics: Any,
        step: Any,
        epoch: Any,
        examples: Any,
        arrays: Callable[[], Sample] | None,
        tokens: Any,
    ) -> None:
        """Ends the iteration. ``arrays`` returns the measurements of the user's own arrays."""
        clock = time.perf_counter()
        guard, counter, iteration = self._guard, self._counter, self._iteration
        row, media = ({}, {}) if metrics is None else take_metrics(metrics, guard)
        if type(loss) is float:
            row[self._loss_name] = loss
        elif loss is not None:
            take_value(row, self._loss_name, loss, guard)
        if epoch is not None:
            take_value(row, self._epoch_name, epoch, guard)
        with self._lock:
            logged = [*row, *media]
            self._is_bare = step is None and logged == [self._loss_name] and counter.is_quiet
            if step is None:
                step = counter.first_step(logged) if counter.last is None else counter.next
            elif type(step) is not int or not 0 <= step <= MAX_STEP:
                step = self._checked_step(step, len(logged))
            iteration.final_step = counter.next if step is None else step
            iteration.loss = row.get(self._loss_name)
            sample = stop = None
            try:
                try:
                    sample = self.adapter.end_iteration(loss)
                except Stop as error:
                    stop = error  # People will look for the step that stopped the run.
                except Exception as error:
                    if not guard.absorbs(error):
                        raise
                if arrays:
                    with guard:
                        sample = (sample or Sample()) | arrays()
                self._count(examples, clock - self._ended_at)
                if step is not None:
                    if step < self._last_step or self._first_step is None:
                        self._turn(step, clock, row)
                    self._last_step = step
                    if self._behind or self._loop.guesses:
                        self._behind.clear()
                        self._loop.guesses.clear()
                    if self._held:
                        self.release(step)
                    counter.finish(step, logged)
                    if (iteration.tokens or tokens is not None) and self._tokens:
                        self._tokens.record(step, iteration.tokens, tokens, iteration.values)
                    thinned = self._totals.detail_gap > 1 and not iteration.light
                    details = self._take_details() if thinned else None
                    row.update(iteration.values)
                    loss = row.get(self._loss_name)
                    if media or type(loss) is not float or not math.isfinite(loss):
                        self._emit(step, clock, row, media)
                    else:
                        self._reporter.sink.put(step, clock, row)
                    if details:
                        self._reporter.sink.put(step, clock, details)
                    if sample:
                        self._emit_sample(step, sample)
            finally:
                iteration.values, iteration.examples, iteration.tokens = {}, None, None
                iteration.training, iteration.final_step, iteration.loss = False, None, None
                if self._reporter.postponed:
                    self._reporter.submit_postponed()
                budget = self._budget
                budget.advance(clock - self._ended_at)
                if type(epoch) is int and epoch != self._epoch:
                    self._epoch = epoch
                    budget.begin_epoch()
                self._totals.steps += 1
                self.adapter.begin_iteration(sample=budget.sampled, audit=budget.audited)
                self._ended_at = clock
                self._totals.listener_time += time.perf_counter() - clock
        if stop:
            raise stop

    def pass_on(self, loss: object) -> bool:
        """Does what ``step`` does between two light iterations with nothing but a loss, at a third
        of the cost. Returns False, having done nothing, if there is any more to do."""
        clock = time.perf_counter()
        budget, counter, iteration = self._budget, self._counter, self._iteration
        step, seconds, pass_on = counter.next, clock - self._ended_at, iteration.pass_on
        stays_light = budget.iteration + 1 < budget.light_until and seconds < LONG_STEP
        if not (pass_on and stays_light and self._is_bare) or self._reporter.postponed:
            return False
        if (value := pass_on(loss, step)) is None:
            return False
        row = {self._loss_name: value, **iteration.rates}
        if self._is_timed:
            row[names.STEP_TIME] = seconds
        self._reporter.sink.put(step, clock, row)
        totals = self._totals
        totals.examples = (totals.examples or 0) + (iteration.examples or 0)
        iteration.examples, iteration.training = None, False
        counter.last = self._last_step = step
        counter.next, self._ended_at = step + 1, clock
        budget.iteration += 1
        totals.steps += 1
        totals.listener_time += time.perf_counter() - clock
        return True

    def step_for(self, given: Any) -> int | None:
        """The step of a file or an alert: the given one, or the last that has values. Returns
        None, with a warning, for a bad one."""
        if given is not None:
            return self._checked_step(given, 1)
        last = self._logged_step if self._counter.last is None else self._counter.last
        return self._counter.next if last is None else last

    def release(self, step: int | None = None) -> None:
        """Queues the values that were waiting for their step. By default it is the guessed one."""
        with self._lock:
            held, self._held = self._held, []
            for logged in held:
                self._emit(self._counter.next if step is None else step, *logged)

    def close(self) -> None:
        """Lets go of the model."""
        self.release()
        adapter, self.adapter = self.adapter, Adapter()
        self._budget.thinning.is_possible = bool
        adapter.close()

    def after_fork(self) -> None:
        """In a forked child. The parent sends whatever was pending, and no model is watched."""
        self._lock, self._held = threading.RLock(), []
        self._iteration.reset()
        adapter, self.adapter = self.adapter, Adapter()
        adapter.mute()

    def _turn(self, step: int, clock: float, row: Row) -> None:
        """Tells the loop tracker that the loop starts at ``step``, or goes back to it."""
        metric, stride = loop_metric(row, self._iteration.values), 0.0
        if metric is None:
            return
        if self._first_step is None:
            self._first_step = step
        else:
            stride = max((self._last_step - self._first_step) / max(self._totals.steps - 1, 1), 1)
        # What this iteration has already logged at its new step is not abandoned.
        early = [at for logged, at in self._behind.items() if step - 1 <= logged <= step]
        began = min([clock, *early, *(at for at, _, _ in self._held)])
        self._loop.turns.append(Turn(step, began, metric, stride, tuple(self._loop.guesses), clock))

    def _count(self, examples: Any, seconds: float) -> None:
        """Records the iteration's examples and its time."""
        counted, values = self._iteration.examples, self._iteration.values
        if examples is not None:
            try:
                counted = take_count(examples)
            except ValueError as error:
                refuse(self._guard, "examples", str(error))
        if counted is not None:
            self._totals.examples = (self._totals.examples or 0) + counted
        # The adapter may already have the step's time from a device's clock.
        if self._updates.timing and names.STEP_TIME not in values:
            values[names.STEP_TIME] = seconds
            if (waited := values.get(names.DATA_TIME)) is not None:
                values[names.COMPUTE_TIME] = max(seconds - waited, 0.0)

    def _take_details(self) -> Row:
        """They get a row of their own, so that all losses stay in one table, in their order."""
        values = self._iteration.values
        details = {name: values[name] for name in values if name.startswith(names.DETAILS)}
        self._iteration.values = {name: values[name] for name in values if name not in details}
        return details

    def _gap_changed(self, gap: int) -> None:
        first, self._has_thinned, self._totals.detail_gap = not self._has_thinned, True, gap
        if first:
            step, envelope = self._reporter.step, self._reporter.envelope
            message = _LIGHT_STEPS.format(step)
            notice = NoticeReport(**envelope, name=names.LIGHT_STEPS, step=step, message=message)
            self._reporter.submit(notice)

    def _emit(self, step: int, clock: float, row: Row, media: dict[str, Media]) -> None:
        reporter = self._reporter
        if row:
            if type(loss := row.get(names.LOSS)) is float and not math.isfinite(loss):
                reporter.eventful = True
            reporter.sink.put(step, clock, row)
        for name, value in media.items():
            is_late = reporter.sink.is_late
            build = media_builder(reporter.envelope, step, name, value, self._guard, is_late)
            # In this order, a large item is not waited for until the next one comes.
            reporter.sink.wait_for_space()
            reporter.sink.submit(build, value.nbytes, "media")

    def _emit_sample(self, step: int, sample: Sample) -> None:
        reporter = self._reporter
        build = sample_builder(
            reporter.envelope, step, sample, self._updates, self._budget, self._guard
        )
        reporter.eventful = True
        reporter.sink.submit(build, len(sample) * SAMPLE_SIZE, SAMPLES)
        reporter.sink.wait_for_space()

    def _place(self, clock: float, row: Row, media: dict[str, Media]) -> int | None:
        """Returns the step of values that came without one, or holds them and returns None."""
        with self._lock:
            guess = self._counter.next
            logged = {**row, **media} if media else row
            step = self._counter.place(logged, training=self._iteration.training)
            if self._held and (guess != self._counter.next or len(self._held) > _MOST_HELD):
                self.release(guess)
            if step is None:
                self._held.append((clock, row, media))
            elif step == self._counter.next and self._counter.guessing:
                self._loop.guesses.append(Guess(step, row, media))
            return step

    def _checked_step(self, step: Any, values: int) -> int | None:
        try:
            return take_count(step)
        except ValueError as error:
            self._guard.lose("invalid values", values)
            topic = f"step {type(step)}"
            self._guard.warn(topic, f"Values with a bad step are not recorded: {error}.")
            return None

    def _offset_of(self, walltime: Any) -> float:
        if isinstance(walltime, int | float) and 1 <= walltime < 2**35:
            return walltime - time.time()
        self._guard.warn("walltime", "A walltime that is not in epoch seconds is ignored.")
        return 0.0


def _later_than(clock: float) -> float:
    """A reading of the clock that is stored as a later microsecond, so that a loop which goes back
    is told from the one before it. The wait is bounded, because a test may freeze the clock."""
    for _ in range(100):
        if (now := time.perf_counter()) > clock + 1.5e-6:
            break
    return now
