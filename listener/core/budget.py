"""Decides the kind of each iteration, so that the listener's cost stays within its budget.

An *ordinary* iteration records scalars and little else. A *sampled* one measures tensors. An
*audited* one looks at the batch, the loss and the optimizer. An iteration can be both sampled and
audited. The time of both is charged here, so a new check makes them rarer, not the run slower.
"""

import math
import time
from collections import deque
from itertools import pairwise
from statistics import median_low

from trainmon.listener.core.disk import least_stride

FIRST_STRIDE = 10
OPENING_SECONDS = 1.0
SHARE = 0.01
"""Samples and audits may cost the opening seconds, plus this share of the run's time. The first
audits load much code, so they have as many seconds again."""

FIRST_AUDITS = 3
"""An attempt's first iterations are audited. That includes the first ones after a resume."""
# Later audits fall on samples. The gap, counted in samples, doubles from the first to the last.
_AUDIT_GAPS = 4, 64
# While samples thin out, the next one is audited if the run has grown this many times as long.
_AUDIT_GROWTH = 3
_AUDITED_EPOCHS = 3
# An iteration that earns this much pays for the short looks several times over.
_LOOK_SECONDS = 0.002
# While there is no room, the looks that cannot pause are about this far apart.
_SECONDS_BETWEEN_LOOKS = 1.0


class Budget:
    """The stride between samples is 10 times a power of two, so that ranks with different strides
    still sample some of the same steps."""

    def __init__(self, frequency: int | None) -> None:
        """A ``frequency`` fixes the stride, whatever the samples cost."""
        self.stride = frequency or FIRST_STRIDE
        self.sampled = self.audited = True
        """The kind of the current iteration."""
        self.look_gap = 0
        """The iterations to leave between short looks in ordinary iterations. It is 0 while the
        budget has room. Otherwise the looks that can pause do so."""
        self.samples = 1
        """How many sampled iterations have begun."""
        self.sample_bytes = 0
        """What the last sample takes in the database. The analysis thread sets it."""
        self._adapts = frequency is None
        self._iteration = self._epochs = 0
        self._audit_gap = _AUDIT_GAPS[0]
        self._next_audit = self.samples + self._audit_gap
        self._audit_due = math.inf
        self._began = time.perf_counter()
        self._spent = self._spent_in_background = self._first_audits = 0.0
        # The iteration, the time and the total cost at the start of the last few samples.
        self._marks = deque([(0, self._began, 0.0)], maxlen=4)

    def charge(self, seconds: float) -> None:
        self._spent += seconds

    def charge_background(self, seconds: float) -> None:
        """For the analysis thread, whose total is apart so that no update is lost in a race."""
        self._spent_in_background += seconds

    def advance(self) -> None:
        """Moves on to the next iteration, and decides its kind."""
        self._iteration += 1
        if self._iteration == FIRST_AUDITS:
            self._first_audits = self._spent + self._spent_in_background
        if self._adapts and self._iteration % self.stride == 0:
            self._adapt()
        self.sampled = self._iteration % self.stride == 0
        self.audited = self._iteration < FIRST_AUDITS
        if self.sampled:
            self.samples += 1
            if self.samples >= self._next_audit or self._iteration > self._audit_due:
                self.audited, self._audit_due = True, _AUDIT_GROWTH * self._iteration
                self._audit_gap = min(2 * self._audit_gap, _AUDIT_GAPS[1])
                self._next_audit = self.samples + self._audit_gap

    def begin_epoch(self) -> None:
        """The last iteration was an epoch's first. Early epochs' audits show the data's order."""
        self._epochs += 1
        self.audited |= 1 < self._epochs <= _AUDITED_EPOCHS

    def _adapt(self) -> None:
        """Doubles or halves the stride, by what recent samples have cost."""
        now, spent = time.perf_counter(), self._spent + self._spent_in_background
        marks = [*self._marks, (self._iteration, now, spent)]
        # The mean would let the first sample's imports set the stride, and the minimum would
        # overrun the budget.
        cost = median_low(after[2] - before[2] for before, after in pairwise(marks))
        first_iteration, first_time, first_spent = marks[0]
        working = max(now - first_time - (spent - first_spent), (now - first_time) / 10)
        earned_per_iteration = SHARE * working / (self._iteration - first_iteration)
        earned = earned_per_iteration * self.stride
        opening = OPENING_SECONDS + min(self._first_audits, OPENING_SECONDS)
        left = opening + SHARE * (now - self._began) - spent
        # The first sample's cost says little about the next one's.
        expected = cost if len(marks) > 2 else 0.0
        has_room = left > cost or earned_per_iteration > _LOOK_SECONDS
        seconds = max(earned_per_iteration / SHARE, 1e-6)
        self.look_gap = 0 if has_room else math.ceil(_SECONDS_BETWEEN_LOOKS / seconds)
        if expected > left and cost > earned and self._iteration > self.stride:
            # Double only once, and never past the iteration: samples thin out, and do not stop.
            self.stride *= 2
        elif self.stride > FIRST_STRIDE and cost < earned / 2 and cost < left:
            self.stride //= 2
        self.stride = max(self.stride, least_stride(self._iteration, self.sample_bytes))
        if self._iteration % self.stride == 0:
            self._marks.append(marks[-1])
