"""The statements that every batch needs. They skip SQLAlchemy's work on each row and value."""

import sqlite3
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Any

from sqlalchemy import Connection, Table, exc

Rows = Sequence[tuple[Any, ...]]
_ROWS_A_STATEMENT = 32


def select_rows(
    connection: Connection,
    table: Table,
    columns: tuple[str, ...],
    equal: Mapping[str, object],
    among: tuple[str, Sequence[object]],
) -> Sequence[Any]:
    """The rows that have the values in ``equal``, and in one more column one of some values."""
    name, values = among
    query = _select(table.name, columns, (*equal, name), len(values), _mark(connection))
    return _fetch(connection, query, (*equal.values(), *values))


def take_rows(
    connection: Connection,
    table: Table,
    columns: tuple[str, ...],
    equal: Mapping[str, object],
    between: tuple[str, int, int] | None = None,
) -> Sequence[Any]:
    """Deletes the rows that have the values in ``equal``, and in one more column a value within a
    range. Returns their ``columns``, in no order."""
    mark = _mark(connection)
    query = _delete(table.name, columns, tuple(equal), between and between[0], mark)
    return _fetch(connection, query, (*equal.values(), *(between[1:] if between else ())))


def insert_rows(connection: Connection, table: Table, columns: tuple[str, ...], rows: Rows) -> None:
    _execute(connection, partial(_insert, table.name, columns), rows)


def update_rows(connection: Connection, table: Table, columns: tuple[str, ...], rows: Rows) -> None:
    """The last of ``columns`` finds the row, and the others are set. No row may come twice."""
    _execute(connection, partial(_update, table.name, columns), rows)


def _execute(connection: Connection, statement: Callable[[str, int], str], rows: Rows) -> None:
    """For each row of an ``executemany``, SQLite's driver gives up the interpreter lock and has to
    get it back. So there, one statement takes many rows."""
    mark = _mark(connection)
    if connection.dialect.name == "sqlite":
        for start in range(0, len(rows), _ROWS_A_STATEMENT):
            some = rows[start : start + _ROWS_A_STATEMENT]
            _fetch(connection, statement(mark, len(some)), tuple(chain.from_iterable(some)))
    elif rows:
        connection.exec_driver_sql(statement(mark, 1), rows)


def _fetch(connection: Connection, statement: str, values: tuple[Any, ...]) -> Sequence[Any]:
    if connection.dialect.name != "sqlite":
        return connection.exec_driver_sql(statement, values).all()
    # SQLAlchemy would take longer than SQLite does.
    driver: sqlite3.Connection = connection.connection.dbapi_connection  # type: ignore[assignment]
    try:
        return driver.execute(statement, values).fetchall()
    except sqlite3.Error as error:
        raise exc.DBAPIError.instance(statement, None, error, sqlite3.Error) from error


def _mark(connection: Connection) -> str:
    return "?" if connection.dialect.paramstyle == "qmark" else "%s"


@lru_cache
def _select(
    table: str, columns: tuple[str, ...], where: tuple[str, ...], choices: int, mark: str
) -> str:
    names = ", ".join(f'"{name}"' for name in columns)
    conditions = [f'"{name}" = {mark}' for name in where[:-1]]
    conditions.append(f'"{where[-1]}" IN ({", ".join([mark] * choices)})')
    return f"SELECT {names} FROM {table} WHERE {' AND '.join(conditions)}"


@cache
def _delete(
    table: str, columns: tuple[str, ...], equal: tuple[str, ...], between: str | None, mark: str
) -> str:
    conditions = [f'"{name}" = {mark}' for name in equal]
    conditions += [f'"{between}" BETWEEN {mark} AND {mark}'] if between else []
    names = ", ".join(f'"{name}"' for name in columns)
    return f"DELETE FROM {table} WHERE {' AND '.join(conditions)} RETURNING {names}"


@cache
def _insert(table: str, columns: tuple[str, ...], mark: str, rows: int) -> str:
    names = ", ".join(f'"{name}"' for name in columns)
    return f"INSERT INTO {table} ({names}) {_values(len(columns), mark, rows)}"


@cache
def _update(table: str, columns: tuple[str, ...], mark: str, rows: int) -> str:
    if rows == 1:
        *changes, which = (f'"{name}" = {mark}' for name in columns)
        return f"UPDATE {table} SET {', '.join(changes)} WHERE {which}"
    *changes, which = (f'"{name}" = given.column{at}' for at, name in enumerate(columns, 1))
    given = _values(len(columns), mark, rows)
    return f"UPDATE {table} SET {', '.join(changes)} FROM ({given}) AS given WHERE {which}"


def _values(width: int, mark: str, rows: int) -> str:
    return "VALUES " + ", ".join([f"({', '.join([mark] * width)})"] * rows)
