"""Tells senders how long to wait between batches."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress

from trainmon.storage.errors import UnavailableError
from trainmon.storage.upkeep import Upkeep

# Pauses, in seconds. The longest leaves time to store a point within 5 s of its being logged.
_WATCHED, _UNWATCHED, _LONGEST = 0.3, 3.0, 3.8
_BATCHES_A_SECOND = 25
# How long a sender counts after its last batch, and a viewer after its stream has closed.
_SENDER_SECONDS, _VIEWER_SECONDS = 10.0, 10.0
_LOOK_SECONDS = 1.0
_RUN_LIST = ""
"""Stands among the viewed runs for the list of them all. It is no run's id."""


class _Recent(OrderedDict[str, float]):
    """Names that were noted in the last ``seconds``."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds = seconds

    def note(self, name: str, now: float) -> None:
        self[name] = now
        self.move_to_end(name)

    def expire(self, now: float) -> None:
        while self and next(iter(self.values())) < now - self._seconds:
            self.popitem(last=False)


class _Crowd(_Recent):
    """Senders that take turns, so that those which began together do not stay together."""

    def __init__(self) -> None:
        super().__init__(_SENDER_SECONDS)
        self._free_at = 0.0

    def pause(self, now: float, shortest: float) -> float:
        """Until the next free turn, and never longer than a round."""
        gap = min(1 / _BATCHES_A_SECOND, _LONGEST / len(self))
        pause = max(min(self._free_at - now, gap * len(self)), shortest)
        self._free_at = now + pause + gap
        return pause


class Pacer:
    """Fewer, larger batches cost trainer and server far less a point. So senders are quick only
    while someone watches, and while there are few of them. Those of runs whose pages are open are
    counted apart, so that a crowd of others does not slow them.

    Each process counts its own senders, and hears of the others' viewers through the database.
    Thread-safe; it is only a hint, so a race costs a needless query at worst.
    """

    def __init__(self, upkeep: Upkeep) -> None:
        self._upkeep = upkeep
        self._lock = threading.Lock()
        self._senders, self._viewed_senders = _Crowd(), _Crowd()
        self._viewed = _Recent(_VIEWER_SECONDS)
        self._announced: set[str] = set()
        self._viewed_anywhere: set[str] = set()
        self._announced_at = self._looked_at = -_VIEWER_SECONDS

    def note_viewer(self, runs: Sequence[str]) -> None:
        """Without ``runs``, of the run list. It does not block, so the event loop may call it."""
        now, names = time.monotonic(), runs or [_RUN_LIST]
        with self._lock:
            for name in names:
                self._viewed.note(name, now)
            self._viewed.expire(now)
            wait = _VIEWER_SECONDS / 2 if self._announced.issuperset(names) else _LOOK_SECONDS
            if now < self._announced_at + wait:
                return
            self._announced, self._announced_at = set(self._viewed), now
        threading.Thread(target=self._announce, args=[self._announced], daemon=True).start()

    def pause(self, stream: str, run: str, *, ended: bool) -> float:
        """It may read the database."""
        now = time.monotonic()
        self._look(now)
        with self._lock:
            for recent in (self._viewed, self._senders, self._viewed_senders):
                recent.expire(now)
            if ended:
                self._senders.pop(stream, None)
                self._viewed_senders.pop(stream, None)
                return _WATCHED
            self._senders.note(stream, now)
            if self._is_viewed(run):
                self._viewed_senders.note(stream, now)
                return self._viewed_senders.pause(now, _WATCHED)
            return self._senders.pause(now, _WATCHED if self._is_viewed(_RUN_LIST) else _UNWATCHED)

    def _is_viewed(self, name: str) -> bool:
        return name in self._viewed or name in self._viewed_anywhere

    def _announce(self, names: set[str]) -> None:
        with suppress(UnavailableError):
            self._upkeep.mark_viewed(names, _VIEWER_SECONDS)

    def _look(self, now: float) -> None:
        if now >= self._looked_at + _LOOK_SECONDS:
            self._looked_at = now
            with suppress(UnavailableError):
                self._viewed_anywhere = self._upkeep.viewed()
