"""Scalars on their way from the training thread to the journal."""

from typing import Any, TypedDict

from trainmon.reports import limits
from trainmon.reports.base import clean_text

Row = dict[str, Any]
"""Numbers or deferred numbers, by name. The writer thread checks the names. A deferred number
that turns out to be None is left out."""

Entry = tuple[int, float, Row]
"""A step, a reading of ``time.perf_counter``, and the values."""


class Table(TypedDict):
    """The fields of a valid ``Scalars``."""

    steps: list[int]
    times: list[float]
    values: dict[str, list[float]]


def _plain_copy(metrics: object, /) -> Row | None:
    """A copy of a dict that holds only floats and ints. Returns None for anything else."""
    if type(metrics) is not dict:
        return None
    row = metrics.copy()
    for value in row.values():
        if type(value) is not float and type(value) is not int:
            return None
    return row


def _table_of(entries: list[Entry], epoch: float, /) -> Table | None:
    """Returns None unless the rows have plain numbers, under the same strings in the same order.
    ``epoch`` is added to their clocks."""
    names = list(entries[0][2]) if entries else []
    steps, times, numbers = [], [], list[Any]()
    for step, clock, row in entries:
        if list(row) != names:
            return None
        steps.append(step)
        times.append(epoch + clock)
        numbers += row.values()
    if not ({*map(type, names)} <= {str} and {*map(type, numbers)} <= {float, int}):
        return None
    try:
        numbers = list(map(float, numbers))
    except OverflowError:
        return None
    values = {name: numbers[at :: len(names)] for at, name in enumerate(names)}
    return {"steps": steps, "times": times, "values": values}


try:
    from trainmon.listener.base import _rows

    plain_copy, table_of = _rows.plain_copy, _rows.table_of
except ImportError:  # Installed without a C compiler.
    plain_copy, table_of = _plain_copy, _table_of


def clean_name(name: object) -> str:
    """Returns ``name`` as it is stored. Raises ``ValueError`` if it is empty or too long."""
    text = clean_text(str(name))
    if not 0 < len(text) <= limits.NAME_LENGTH:
        raise ValueError(f"a name must have 1 to {limits.NAME_LENGTH:,} characters")
    return text


def is_clean(name: object) -> bool:
    """Whether ``name`` is stored as it is."""
    try:
        return type(name) is str and clean_name(name) == name
    except ValueError:
        return False
