"""Keeps the tallies of the charts that were asked for last, so that a refresh reads little."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from trainmon.app.curves.tally import Tally

# A slot takes 88 bytes, and a worker about as much as eight slots.
_MOST_SLOTS = 1_000_000
_SLOTS_A_WORKER, _SLOTS_A_TALLY = 8, 1000


class Tallies:
    """Thread-safe. A tally is compared with the database at each use, so it is never stale."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[Hashable, tuple[threading.Lock, Tally]] = OrderedDict()

    @contextmanager
    def use(self, name: Hashable, smoothing: float, width: int) -> Iterator[Tally]:
        """No other thread has the tally meanwhile."""
        key = name, smoothing, width
        with self._lock:
            if key not in self._kept:
                self._kept[key] = threading.Lock(), Tally(smoothing, width)
            self._kept.move_to_end(key)
            lock, tally = self._kept[key]
        try:
            with lock:
                yield tally
        finally:
            with self._lock:
                held = sum(_size(each) for _, each in self._kept.values())
                while held > _MOST_SLOTS and len(self._kept) > 1:
                    held -= _size(self._kept.popitem(last=False)[1][1])


def _size(tally: Tally) -> int:
    return len(tally.steps) + _SLOTS_A_WORKER * len(tally.heads) + _SLOTS_A_TALLY
