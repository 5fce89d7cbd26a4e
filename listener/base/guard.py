"""The one boundary at which the listener's own errors stop, and its warnings."""

import logging
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType

from trainmon.listener.base.errors import DeviceError, Stop

logger = logging.getLogger("trainmon")

_MOST_WARNINGS = 100


def say(text: str) -> None:
    """Prints a line to standard error, if there is one."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"trainmon: {text}\n")
        sys.stderr.flush()


class _Fallback(logging.Handler):
    """Prints our log records for as long as the program has set up no logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and logging.root.handlers):
            say(self.format(record))


logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


class _Boundary:
    def __init__(self, absorbs: Callable[[BaseException], bool]) -> None:
        self._absorbs = absorbs

    def absorbs(self, error: BaseException) -> bool:
        return self._absorbs(error)

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        return error is not None and self._absorbs(error)


class Guard(_Boundary):
    """``with guard:`` logs an error of ours once and counts it, instead of raising it.

    A ``Stop``, Ctrl-C and ``SystemExit`` pass. In strict mode, which the tests use, every error
    passes. The guard is thread-safe.
    """

    def __init__(self, *, strict: bool) -> None:
        super().__init__(self.absorbs)
        self.strict = strict
        self._said: set[str] = set()
        self._lost: Counter[str] = Counter()
        self.background = _Boundary(self._absorbs_in_background)
        """The same boundary for our own threads, which have no caller to raise to. In strict
        mode it keeps the first error for ``check``."""
        self.background_error: Exception | None = None

    def absorbs(self, error: BaseException) -> bool:
        """Returns False if ``error`` must be raised. Code that runs at every step calls this
        from a ``try``, which is free, while a ``with`` costs two calls."""
        expected = isinstance(error, DeviceError)
        return (expected or not self.strict) and self._absorbs_in_background(error)

    def check(self) -> None:
        """In strict mode, raises the error that a background thread has met."""
        if error := self.background_error:
            self.background_error = None
            raise error

    def warn(self, topic: str, message: str) -> None:
        """Logs ``message`` the first time that ``topic`` comes up."""
        if self._is_new(topic):
            logger.warning("%s", message)

    def lose(self, what: str, count: int = 1) -> None:
        """Counts something that was not recorded. The run's page shows the counts."""
        self._lost[what] += count

    @property
    def lost(self) -> dict[str, int]:
        return dict.copy(self._lost)

    def _absorbs_in_background(self, error: BaseException) -> bool:
        if not isinstance(error, Exception) or isinstance(error, Stop):
            return False
        if isinstance(error, DeviceError):
            self.warn(str(error), f"Some values are not recorded, because {error}.")
            return True
        if self.strict and self.background_error is None:
            self.background_error = error
        self.lose("internal errors")
        frame = error.__traceback__
        while frame and frame.tb_next:
            frame = frame.tb_next
        if self._is_new(f"{type(error)} {frame and (frame.tb_frame.f_code, frame.tb_lineno)}"):
            logger.warning("An error in trainmon was ignored; training goes on.", exc_info=error)
        return True

    def _is_new(self, topic: str) -> bool:
        # Only warnings about the user's values are capped. They can be endless, and must not
        # silence the other warnings.
        if topic in self._said or (
            topic.startswith("value ") and len(self._said) >= _MOST_WARNINGS
        ):
            return False
        self._said.add(topic)
        return True


def refuse(guard: Guard, name: str, reason: str, count: int = 1) -> None:
    """Counts a value that cannot be recorded, and warns once for its name."""
    guard.lose("invalid values", count)
    guard.warn(f"value {name}", f"{name[:200]!r} is not recorded: {reason}.")
