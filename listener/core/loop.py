"""Finds out where the training loop starts and where it rolls back, and tells the server.

The loop is the sequence of ``listener.step`` calls. In a script that only calls ``log``, it is the
first metric that gets values at two rising steps.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trainmon.listener.base.channel import Envelope, Work
from trainmon.listener.base.deferred import Deferred
from trainmon.listener.base.guard import Guard
from trainmon.listener.base.rows import Entry, Row, is_clean
from trainmon.listener.core.builders import media_builder
from trainmon.listener.core.resume import Start
from trainmon.listener.delivery.scalar_tables import clean_row
from trainmon.listener.media.values import Media
from trainmon.reports.lifecycle import LoopReport, NoticeReport
from trainmon.reports.metrics import LOSS, STEP_TIME
from trainmon.reports.stats import Scalars, StatsReport

# A script that only calls `log` has rolled back once it repeats this many steps in a row. Fewer
# may be corrections of single values.
_REPEATS = 3
_MOST_NAMES = 10_000
_SHARED = (
    "Another live listener records to this run, and values at the same steps supersede each other. "
    "If this is a separate training, give it a run_id of its own."
)


class Guess(NamedTuple):
    """Values that were logged without a step, and were given the one that we expected next."""

    step: int
    row: Row
    media: dict[str, Media]


class Turn(NamedTuple):
    """The loop starts, or goes back."""

    step: int
    clock: float
    metric: str
    stride: float = 0.0
    """The mean distance between the loop's steps so far."""
    guesses: tuple[Guess, ...] = ()
    known: float | None = None
    """When we learned ``step``, if that was after ``clock``."""


@dataclass(slots=True)
class _Steps:
    """The steps of the rows that begin with one name."""

    last: int
    clock: float
    stride: int = 0
    even: bool = True
    """Every step so far has come one ``stride`` after the one before it."""
    fall: Turn | None = None
    """Where the steps went back, until that has proved to be a rollback."""


class LoopTracker:
    """The step recorder fills ``turns`` and ``guesses``. Only the writer thread calls ``split``."""

    def __init__(self, envelope: Envelope, guard: Guard) -> None:
        self._envelope, self._guard = envelope, guard
        self.turns: deque[Turn] = deque()
        self.guesses: deque[Guess] = deque(maxlen=64)
        """Those of the current iteration. They move to the right step if the guess was wrong."""
        self._names: dict[str, _Steps] = {}
        self._first: Turn | None = None
        self._withheld: LoopReport | None = None
        self._by_step_calls = False
        self._since = -float("inf")
        self._highest = -1

    def split(
        self, entries: list[Entry], start: Start, time_of: Callable[[float], float]
    ) -> Iterator[list[Entry] | Work]:
        """Yields the rows in order, and between them the reports about the loop.

        Afterwards, ``start.marker`` has the step that the loop has reached.
        """
        turns, names, begin = self.turns, self._names, 0
        for index, (step, clock, row) in enumerate(entries):
            reports: tuple[Work, ...] = ()
            while turns and turns[0].clock <= clock:
                self._by_step_calls = True
                reports += tuple(self._turn(turns.popleft(), start, time_of))
            name = LOSS if LOSS in row else next(iter(row), "")
            known = names.get(name)
            if known and step - known.last == known.stride != 0 and not known.fall:
                known.last, known.clock = step, clock
            elif turn := self._note(name, known, step, clock):
                reports += tuple(self._turn(turn, start, time_of))
            if step > self._highest and clock >= self._since:
                self._highest = step
            if reports:
                yield entries[begin:index]
                yield from reports
                begin = index
        yield entries[begin:] if begin else entries
        start.marker.reach(self._highest)

    def _note(self, name: str, known: _Steps | None, step: int, clock: float) -> Turn | None:
        """Handles a row whose step is not the expected one. Returns the turn that it shows."""
        if known is None:
            if len(self._names) < _MOST_NAMES:
                self._names[name] = _Steps(step, clock)
            return None
        before, began = known.last, known.clock
        known.last, known.clock = step, clock
        if step <= before:
            self._warn_of_repeat(name, before, step)
        if self._by_step_calls or (self._first and self._first.metric != name):
            known.stride = max(step - before, 0)
        elif self._first is None:
            if step > before and is_clean(name):
                known.stride = step - before
                return Turn(before, began, name, guesses=tuple(self.guesses))
        elif step - before != known.stride:
            repeats = self._first.step <= step < before and (before - step) % known.stride == 0
            known.even = known.even and repeats and not known.fall
            known.fall = Turn(step, clock, name, known.stride) if known.even else None
        elif known.fall and step >= known.fall.step + (_REPEATS - 1) * known.stride:
            fall, known.fall = known.fall, None
            return fall
        return None

    def _turn(self, turn: Turn, start: Start, time_of: Callable[[float], float]) -> Iterator[Work]:
        first, time = self._first, time_of(turn.clock)
        rolls_back = first is not None and turn.stride > 0
        if rolls_back and turn.step <= max(turn.stride, 1):
            # Such steps count the batches of an epoch, so the earlier epochs were not abandoned.
            yield self._notice(
                "steps",
                f"The step started again at {turn.step:,}, so new values supersede the earlier "
                "ones at the same steps. Pass a step that keeps rising, or none.",
            )
            self._forget_steps()
            return
        if first and not rolls_back and turn.metric == first.metric and turn.step > first.step:
            return  # `listener.step` goes on with the loop that `log` has begun.
        if not rolls_back:
            self._first = turn
        if first is None and self._by_step_calls and start.marker.beside:
            self._guard.warn("beside", _SHARED)
        if not start.reports_loops:
            return
        wrong = [guess for guess in turn.guesses if guess.step > turn.step]
        report = LoopReport(
            **self._envelope,
            time=time,
            step=turn.step,
            metric=self._first.metric if self._first else turn.metric,
            guessed=wrong[0].step if wrong else None,
            guessed_until=time_of(turn.known) if wrong and turn.known else None,
        )
        if rolls_back or turn.step < start.step:
            self._since, self._highest = turn.clock, turn.step
            self._forget_steps()
            if start.last_step is not None or rolls_back:
                self._warn_of_rewind(turn.step, start, rolls_back=rolls_back)
        if first is None and report.metric == LOSS and not start.may_resume:
            # The server assumes this loop. It needs the report only if another one follows.
            self._withheld = report
            return
        # A deferred report keeps its place behind rows that are still on a device.
        yield from (Deferred.of(each) for each in (self._withheld, report) if each)
        self._withheld = None
        for guess in wrong:
            yield from self._repeat(guess, report)
        if not self._by_step_calls:
            self.guesses.clear()

    def _repeat(self, guess: Guess, loop: LoopReport) -> Iterator[Work]:
        """Yields the values of a wrong guess again, at the step at which the loop starts."""
        row = {name: value for name, value in guess.row.items() if name != loop.metric}

        def build() -> StatsReport:
            values = {name: [value] for name, value in clean_row(row, self._guard).items()}
            table = Scalars(steps=[loop.step], times=[loop.time], values=values)
            return StatsReport(**self._envelope, time=loop.time, scalars=[table])

        if row:
            yield Deferred(build, [value for value in row.values() if type(value) is Deferred])
        for name, value in guess.media.items():
            yield media_builder(self._envelope, loop.step, name, value, self._guard)

    def _forget_steps(self) -> None:
        """Every metric's steps go back with the loop's, and that needs no further warning."""
        own = None if self._by_step_calls or not self._first else self._first.metric
        for name in [name for name in self._names if name != own]:
            del self._names[name]

    def _notice(self, topic: str, message: str) -> NoticeReport:
        self._guard.warn(topic, message)
        return NoticeReport(**self._envelope, name=topic, message=message)

    def _warn_of_rewind(self, step: int, start: Start, *, rolls_back: bool) -> None:
        if rolls_back:
            what = f"The step went back to {step:,}"
        else:
            what = f"The run resumes at step {step:,}, but had reached {start.last_step:,}"
        message = f"{what}. What was logged after it first passed that step is now superseded."
        self._guard.warn(f"rewind {rolls_back}", message)

    def _warn_of_repeat(self, name: str, before: int, step: int) -> None:
        if step == before:
            topic, what = "overwrite", f"was logged twice at step {step:,}"
        else:
            topic, what = "steps", f"went back from step {before:,} to {step:,}"
        self._guard.warn(
            topic,
            f"{str(name)[:200]!r} {what}. A later value supersedes an earlier one at the same "
            "step. To keep both, pass a step that keeps rising.",
        )


def loop_metric(row: Row, own: Row) -> str | None:
    """Returns a metric that each ``listener.step`` records, given the first call's values."""
    if LOSS in row:
        return LOSS
    return STEP_TIME if STEP_TIME in own else next(filter(is_clean, row), None)
