"""Bounds a queue. A slow consumer makes its producer wait, and only a stuck one loses data."""

import threading
import time
from collections.abc import Callable


class Backpressure:
    """Counts the weight that waits in a queue. Thread-safe."""

    def __init__(self, soft: int, hard: int, patience: float, wake: Callable[[], None]) -> None:
        """Past ``soft`` a producer waits, unless nothing has moved for ``patience`` seconds."""
        self._soft, self._hard, self._patience, self._wake = soft, hard, patience, wake
        self._lock = threading.RLock()
        self._moved = threading.Condition(self._lock)
        self._weight = self._waiters = 0
        self._stuck = False
        self.crowded = False
        """Whether a producer should call ``wait``."""

    def take(self, weight: int) -> bool:
        """Adds ``weight``, or returns False if the queue is full."""
        # No lock is needed: Python switches threads only at calls and loops, and here are none.
        if self._weight > self._hard:
            return False
        self._weight += weight
        self.crowded = self._weight > self._soft and not self._stuck
        return True

    def give_back(self, weight: int) -> None:
        with self._lock:
            self._weight -= weight
            self._stuck = False
            self.crowded = self._weight > self._soft
            if self._waiters:
                self._moved.notify_all()

    def wait(self) -> None:
        """Returns once it is no longer crowded."""
        with self._lock:
            while self.crowded:
                self._wake()
                began = time.monotonic()
                self._waiters += 1
                try:
                    moved = self._moved.wait(self._patience)
                finally:
                    self._waiters -= 1
                if not moved:
                    # A far longer wait means a suspended process, not a stuck consumer.
                    self._stuck = time.monotonic() - began < 2 * self._patience
                    self.crowded = self._weight > self._soft and not self._stuck
