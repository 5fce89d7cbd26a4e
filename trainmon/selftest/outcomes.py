"""How a check ends in another way than by passing."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainmon.selftest.report import Outcome


class Failed(Exception):
    """The listener has broken a promise."""


class NotApplicable(Exception):
    """The check means nothing on this device. The message says why."""

    outcome: Outcome = "not applicable"


class Unsettled(Exception):
    """A measurement is too close to its target to decide."""

    outcome: Outcome = "unsettled"


def require(holds: object, otherwise: str) -> None:
    """Unlike ``assert``, it also works under ``python -O``."""
    if not holds:
        raise Failed(otherwise)


@contextmanager
def control(work: str) -> Iterator[None]:
    """Surrounds work with no listener. If that fails, nothing can be learned about the listener."""
    try:
        yield
    except Exception as error:
        said = str(error).strip().partition("\n")[0]
        raise NotApplicable(f"Even with no listener, {work} fails here: {said}") from error
