"""Keeps all that the listener does within one share of the run's time.

An *ordinary* iteration records scalars and little else. A *sampled* one measures tensors. An
*audited* one looks at the batch, the loss and the optimizer. An iteration can be both sampled and
audited. A *light* one is an ordinary one without gradient norms and phase times.

The user's values come first, then the per-step figures and the background threads' turns, and
samples and audits get the rest. So a new check makes them rarer, not the run slower.
"""

import math
import time
from collections import deque
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from trainmon.listener.base.totals import Totals
from trainmon.listener.configuration import BUDGET
from trainmon.listener.core import thinning
from trainmon.listener.core.disk import least_stride
from trainmon.listener.core.thinning import LONG_STEP, Thinning

FIRST_STRIDE = 10
OPENING_SECONDS = 1.0
"""Under the default budget, samples and audits may cost this much more, and so may all the rest.
The first audits load much code, so they have as many seconds again."""

FIRST_AUDITS = 3
"""An attempt's first iterations are audited. That includes the first ones after a resume."""
# Later audits fall on samples. The gap, counted in samples, doubles from the first to the last.
_AUDIT_GAPS = 4, 64
# While samples thin out, the next one is audited if the run has grown this many times as long.
_AUDIT_GROWTH = 3
_AUDITED_EPOCHS = 3
# An iteration that earns this much pays for the short looks several times over.
_LOOK_SECONDS = 0.002
# While there is no room, the looks that cannot pause are about this many seconds apart. The second
# figure is for a run with light iterations.
_SECONDS_BETWEEN_LOOKS = 1.0, 4.0
# After a spike or a NaN, this many iterations are not light.
_AFTERMATH = 20
# Samples and per-step figures each keep this part of the budget, whatever the rest costs.
_RESERVE = 0.1
# Once the budget is spent, each periodic job of the background threads gets this part.
_JOB_PART = 0.05


class _Mark(NamedTuple):
    iteration: int
    time: float
    charged: float
    """What samples and audits have cost so far."""
    stepping: float
    """What else the training thread has spent."""
    background: float
    """What else the other threads have."""


class Budget:
    """The stride between samples is 10 times a power of two, so that ranks with different strides
    still sample some of the same steps."""

    def __init__(
        self, frequency: int | None, share: float = BUDGET, totals: Totals | None = None
    ) -> None:
        """A ``frequency`` fixes the stride, whatever the samples cost."""
        self.stride = frequency or FIRST_STRIDE
        self.sampled = self.audited = True
        self.light = False
        """The kind of the current iteration."""
        self.look_gap = 0
        """The iterations to leave between short looks in ordinary iterations. It is 0 while the
        budget has room. Otherwise the looks that can pause do so."""
        self.samples = 1
        """How many sampled iterations have begun."""
        self.sample_bytes = 0
        """What the last sample takes in the database. The analysis thread sets it."""
        self.thinning = Thinning()
        self._share, self._totals = share, totals or Totals()
        self._adapts = frequency is None
        self.iteration = self.light_until = 0
        """Before ``light_until``, ``advance`` only counts the short iterations."""
        self._epochs = self._detailed_until = 0
        self._audit_gap = _AUDIT_GAPS[0]
        self._next_audit = self.samples + self._audit_gap
        self._audit_due = math.inf
        self._began = time.perf_counter()
        self._spent = self._spent_in_background = self._first_audits = self._earned = 0.0
        self._opening_is_over = False
        self._stretch = self._adapted = self._mark()
        """The start of the present stretch of light or detailed iterations, and the last time
        that the stride was reviewed."""
        self._marks = deque([self._stretch], maxlen=4)
        """The starts of the last few samples."""

    def charge(self, seconds: float) -> None:
        """For samples and audits."""
        self._spent += seconds

    def charge_background(self, seconds: float) -> None:
        """For the analysis thread, whose total is apart so that no update is lost in a race."""
        self._spent_in_background += seconds

    def charge_device(self, seconds: float) -> None:
        self._totals.device_time += seconds
        self._spent += seconds

    def pause_after(self, seconds: float) -> float:
        """How long a periodic job should wait after a turn that took this much CPU. It is 0 while
        the budget has room. Any thread may call it."""
        allowed = self._opening + self._share * (time.perf_counter() - self._began)
        return seconds / (_JOB_PART * self._share) if self._totals.cost > allowed else 0.0

    def advance(self, seconds: float = 0.0) -> None:
        """Moves on from an iteration that took ``seconds``, and decides the next one's kind."""
        self.iteration = now = self.iteration + 1
        if now < self.light_until and seconds < LONG_STEP:
            return
        if now == FIRST_AUDITS:
            self._first_audits = self._spent + self._spent_in_background
        if self._adapts and now % self.stride == 0:
            self._adapt()
        self.sampled = now % self.stride == 0
        self.audited = now < FIRST_AUDITS
        if self.sampled:
            self.samples += 1
            if self.samples >= self._next_audit or now > self._audit_due:
                self.audited, self._audit_due = True, _AUDIT_GROWTH * now
                self._audit_gap = min(2 * self._audit_gap, _AUDIT_GAPS[1])
                self._next_audit = self.samples + self._audit_gap
        if self.light or self.thinning.gap > 1 or now % FIRST_STRIDE == 0:
            self._thin(seconds)

    def begin_epoch(self) -> None:
        """The last iteration was an epoch's first. Early epochs' audits show the data's order."""
        self._epochs += 1
        if 1 < self._epochs <= _AUDITED_EPOCHS:
            self.audited, self.light, self.light_until = True, False, 0

    def keep_detail(self) -> None:
        """Something has gone wrong, so the next iterations are not light."""
        self._detailed_until, self.light_until = self.iteration + 1 + _AFTERMATH, 0

    @property
    def _opening(self) -> float:
        return OPENING_SECONDS * self._share / BUDGET

    def _mark(self) -> _Mark:
        totals = self._totals
        return _Mark(
            self.iteration,
            time.perf_counter(),
            self._spent + self._spent_in_background,
            totals.listener_time + totals.device_time - self._spent,
            totals.background - self._spent_in_background,
        )

    def _thin(self, seconds: float) -> None:
        """Ends a stretch of iterations, and decides whether the next one is light."""
        start, mark, now = self._stretch, self._mark(), self.iteration
        self._stretch, count, was_light = mark, now - start.iteration, self.light
        cost = max(mark.stepping - start.stepping, 0.0)
        # A lone sampled iteration is charged as a whole, so it tells nothing of an ordinary one.
        if was_light or count > 1 or mark.charged - start.charged < cost:
            working = mark.time - start.time - cost
            self.thinning.observe(working / count, cost / count, light=was_light)
        age, share = mark.time - self._began, self._share
        room = (1 - _RESERVE) * share
        self._opening_is_over |= mark.stepping + mark.background > self._opening + room * age
        if self._opening_is_over and now >= thinning.FIRST_DETAILED and not was_light:
            first = self._marks[0]
            background = (mark.background - first.background) / max(mark.time - first.time, 1e-9)
            self.thinning.review(room - max(background, 0.0), _RESERVE * share)
        gap = self.thinning.gap
        forced = self.sampled or now < self._detailed_until or seconds >= LONG_STEP
        self.light = gap > 1 and not (was_light or forced)
        next_sample = now + -now % self.stride
        self.light_until = min(now + gap - 1, next_sample) if self.light else 0

    def _adapt(self) -> None:
        """Doubles or halves the stride, by what recent samples have cost."""
        mark, first = self._mark(), self._marks[0]
        marks = [*self._marks, mark]
        # The mean would let the first sample's imports set the stride, and the minimum would
        # overrun the budget.
        cost = median_low(after.charged - before.charged for before, after in pairwise(marks))
        elapsed = max(mark.time - first.time, 1e-9)
        others = mark.stepping + mark.background - first.stepping - first.background
        share = max(self._share - max(others, 0.0) / elapsed, _RESERVE * self._share)
        self._earned += share * (mark.time - self._adapted.time)
        self._adapted = mark
        working = max(elapsed - (mark.charged - first.charged), elapsed / 10)
        seconds = working / (self.iteration - first.iteration)
        earned = share * seconds * self.stride
        opening = self._opening + min(self._first_audits, self._opening)
        left = opening + self._earned - mark.charged
        # The first sample's cost says little about the next one's.
        expected = cost if len(marks) > 2 else 0.0
        thinned = self.thinning.gap > 1
        has_room = (left > cost and not thinned) or self._share * seconds > _LOOK_SECONDS
        apart = _SECONDS_BETWEEN_LOOKS[thinned] / max(seconds, 1e-6)
        self.look_gap = 0 if has_room else math.ceil(apart)
        if expected > left and cost > earned and self.iteration > self.stride:
            # Double only once, and never past the iteration: samples thin out, and do not stop.
            self.stride *= 2
        elif self.stride > FIRST_STRIDE and cost < earned / 2 and cost < left:
            self.stride //= 2
        self.stride = max(self.stride, least_stride(self.iteration, self.sample_bytes))
        if self.iteration % self.stride == 0:
            self._marks.append(mark)
