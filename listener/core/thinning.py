"""Decides how often short steps get the listener's own per-step figures."""

import math
from collections import deque
from collections.abc import Callable
from statistics import median_low

LONG_STEP = 0.05
"""Steps of this many seconds keep all figures."""
FIRST_DETAILED = 1000
"""So do an attempt's first iterations, in which most rules make up their mind."""

# Steps vary. If they usually take less than this, few of them are long.
_SHORT_STEP = 0.8 * LONG_STEP
# Primes, so that the figures do not fall in step with accumulation or with a loader's workers.
_GAPS = 7, 11, 17, 23, 31, 47, 67, 97, 149, 211, 307, 499, 997
_MILD_GAP = 11
_REVIEWS = 5
# The two light iterations beside a detailed one change the hooks, which costs as much again.
_SWITCHING = 2


class Thinning:
    """Learns what detailed and light iterations cost, and sets the gap between detailed ones."""

    def __init__(self) -> None:
        self.gap = 1
        """One iteration in this many is detailed."""
        self.is_possible: Callable[[], bool] = bool
        """An adapter that has light iterations replaces it."""
        self.on_change: Callable[[int], None] | None = None
        self._steps: deque[float] = deque(maxlen=_REVIEWS)
        self._detailed: deque[float] = deque([0.0], maxlen=_REVIEWS)
        self._light: deque[float] = deque([0.0], maxlen=_REVIEWS)

    @property
    def is_mild(self) -> bool:
        """Whether the steps are long enough for light iterations to keep the model's output."""
        return self.gap <= _MILD_GAP

    def observe(self, step: float, cost: float, *, light: bool) -> None:
        """Takes the mean seconds of a stretch of iterations, and our part of them."""
        self._steps.append(step)
        (self._light if light else self._detailed).append(cost)

    def review(self, room: float, least: float) -> None:
        """``room`` is the share of the time that iterations may cost. The detailed ones get
        ``least`` even if the light ones take all of that."""
        step, detailed, light = map(median_low, (self._steps, self._detailed, self._light))
        gap = 1
        # Once thinned, the figures come back in full only if they fit with ease.
        fits = detailed <= max(room, least) * step * (1.0 if self.gap == 1 else 0.8)
        if 0 < step < _SHORT_STEP and not fits and self.is_possible():
            needed = math.ceil(
                (detailed - light) / max(room * step - light, least * step / _SWITCHING)
            )
            gap = next((each for each in _GAPS if each >= needed), _GAPS[-1])
            if self.gap > 1 and self.gap / 2 < needed <= self.gap:
                return
        if gap != self.gap:
            self.gap = gap
            if self.on_change:
                self.on_change(gap)
