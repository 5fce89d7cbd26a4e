"""Decides which step a value belongs to, when the user gives none."""

from collections.abc import Callable, Collection

from trainmon.reports.limits import MAX_STEP


class StepCounter:
    """It is not thread-safe: the step recorder holds a lock around it."""

    def __init__(self, on_overwrite: Callable[[str], None]) -> None:
        """``on_overwrite`` is told a name that gets two values in one step."""
        self.next = 0
        """The step of the current iteration, unless ``listener.step`` is given another."""
        self.last: int | None = None
        """The step of the last finished iteration."""
        self.guessing = False
        """Whether the user's next step may turn out to be lower than ``next``."""
        self._on_overwrite = on_overwrite
        self._last_names: set[str] = set()
        self._names: set[str] = set()
        # Whether `next` can be trusted. It cannot when the user's steps count tokens, say.
        self._predictable = False

    def start_at(self, step: int) -> None:
        self.next = min(step, MAX_STEP)
        self.guessing = step > 0

    def place(self, names: Collection[str], *, training: bool) -> int | None:
        """Returns the step for a ``log``, or None if only the end of the iteration will tell.

        ``training`` says whether the iteration's training forward pass has begun.
        """
        if self.last is None:
            # A loop that never calls `step` moves on whenever a name repeats.
            if not self._names.isdisjoint(names):
                self.next, self._predictable = min(self.next + 1, MAX_STEP), True
                self.guessing = False
                self._names.clear()
            self._names.update(names)
            return None if training and not self._predictable else self.next
        if not training and self._last_names.isdisjoint(names):
            self._last_names.update(names)
            return self.last
        if not self._names.isdisjoint(names):
            self._report_overwrite(names)
        self._names.update(names)
        return self.next if self._predictable else None

    @property
    def is_quiet(self) -> bool:
        """Whether an iteration has ended before, and ``place`` has given this one no name."""
        return self.last is not None and not self._names

    def first_step(self, names: Collection[str]) -> int:
        """The step for the first ``listener.step``. It follows a ``log`` of the same names."""
        return min(self.next + (not self._names.isdisjoint(names)), MAX_STEP)

    def finish(self, step: int, names: Collection[str]) -> None:
        """Ends the iteration at ``step``."""
        if self._names and self.last is not None and not self._names.isdisjoint(names):
            self._report_overwrite(names)
        self._names.update(names)
        # One correct guess may be chance: a count of tokens also starts at 0.
        self._predictable = step == self.next and self.last is not None
        self.last, self._last_names, self._names = step, self._names, set()
        self.next, self.guessing = min(step + 1, MAX_STEP), True

    def _report_overwrite(self, names: Collection[str]) -> None:
        self._on_overwrite(next(name for name in names if name in self._names))
