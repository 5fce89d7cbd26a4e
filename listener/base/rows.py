"""Scalars on their way from the training thread to the journal."""

from typing import Any

from trainmon.reports import limits
from trainmon.reports.base import clean_text

Row = dict[str, Any]
"""Numbers or deferred numbers, by name. The writer thread checks the names. A deferred number
that turns out to be None is left out."""

Entry = tuple[int, float, Row]
"""A step, a reading of ``time.perf_counter``, and the values."""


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
