"""Turns logged rows into the tables of a ``StatsReport``.

They are plain data: the writer thread makes about 25 a second, with cold CPU caches, and
pydantic models would double its cost.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from operator import itemgetter

from trainmon.listener.base.deferred import Deferred
from trainmon.listener.base.guard import Guard, refuse
from trainmon.listener.base.rows import Entry, Row, Table, clean_name, is_clean, table_of
from trainmon.reports.metrics import DETAILS

# Keeps a record small enough for any proxy.
_POINTS_A_REPORT = 2048
_COLUMNS = 512
_row = itemgetter(2)


def tabulate(entries: list[Entry], epoch: float, guard: Guard) -> Iterator[list[Table]]:
    """The tables of one report at a time. ``epoch`` is the UTC time at which the clock read 0."""
    for part in _parts(entries):
        try:
            tables = _tables(part, epoch)
        except (TypeError, ValueError, OverflowError):
            tables = _tables([(step, at, clean_row(row, guard)) for step, at, row in part], epoch)
        if narrow := [table for table in tables if 0 < len(table["values"]) <= _COLUMNS]:
            yield narrow
        for table in tables:
            if len(table["values"]) > _COLUMNS:
                columns = list(table["values"].items())
                for first in range(0, len(columns), _COLUMNS):
                    yield [{**table, "values": dict(columns[first : first + _COLUMNS])}]


def alike_tables(entries: list[Entry], epoch: float) -> list[Table]:
    """The usual case of ``tabulate``: rows of plain numbers under the same names. Each table makes
    a report. For any other rows there is none."""
    names = tuple(entries[0][2])
    if not (0 < len(names) <= _COLUMNS and _are_clean(names)):
        return []
    tables, rows = [], _POINTS_A_REPORT // len(names)
    for first in range(0, len(entries), rows):
        table = table_of(entries[first : first + rows], epoch)
        if table is None or (first and tuple(table["values"]) != names):
            return []
        tables.append(table)
    return tables


def joined(tables: list[Table]) -> list[Table]:
    """Appends each table to the one before it, in place, where their columns are the same.

    The figures that light steps lack come last, so that they do not part the others.
    """
    result: list[Table] = []
    for table in sorted(tables, key=_has_only_details):
        if result and result[-1]["values"].keys() == table["values"].keys():
            last = result[-1]
            # The parts of a wide table share these two lists.
            last["steps"] = last["steps"] + table["steps"]
            last["times"] = last["times"] + table["times"]
            for name, column in last["values"].items():
                column += table["values"][name]
        else:
            result.append(table)
    return result


def count_points(entries: Iterable[Entry]) -> int:
    return sum(map(len, map(_row, entries)))


def _has_only_details(table: Table) -> bool:
    return all(name.startswith(DETAILS) for name in table["values"])


def _parts(entries: list[Entry]) -> list[list[Entry]]:
    if count_points(entries) <= _POINTS_A_REPORT:
        return [entries]
    totals, cuts = list(accumulate(map(len, map(_row, entries)), initial=0)), [0]
    while cuts[-1] < len(entries):
        cuts.append(bisect_left(totals, totals[cuts[-1]] + _POINTS_A_REPORT))
    return [entries[start:end] for start, end in pairwise(cuts)]


def _tables(entries: list[Entry], epoch: float) -> list[Table]:
    """Returns one table for each set of names."""
    groups: dict[tuple[str, ...], list[Entry]] = {}
    for entry in entries:
        groups.setdefault(tuple(entry[2]), []).append(entry)
    tables: list[Table] = []
    for names, group in groups.items():
        if not _are_clean(names):
            raise ValueError("a name has to be cleaned")
        # Row after row, so that a column is a slice. Transposing would wake the garbage collector.
        numbers = list(map(float, chain.from_iterable(map(dict.values, map(_row, group)))))
        tables.append(
            {
                "steps": [step for step, _, _ in group],
                "times": [epoch + clock for _, clock, _ in group],
                "values": {name: numbers[at :: len(names)] for at, name in enumerate(names)},
            }
        )
    return tables


@lru_cache(maxsize=64)
def _are_clean(names: tuple[str, ...]) -> bool:
    return all(map(is_clean, names))


def clean_row(row: Row, guard: Guard) -> Row:
    """Reads deferred values, and leaves out bad ones. It is slow, so only rows that need it do."""
    cleaned = {}
    for name, value in row.items():
        try:
            number = value() if isinstance(value, Deferred) else float(value)
            if number is not None:
                cleaned[clean_name(name)] = number
        except (ValueError, OverflowError, RuntimeError) as error:
            refuse(guard, str(name), str(error))
    return cleaned
