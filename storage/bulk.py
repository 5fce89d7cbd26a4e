"""The statements that every batch needs. They skip SQLAlchemy's work on each row and value."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from sqlalchemy import Connection, Table

Rows = Sequence[tuple[Any, ...]]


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
    return connection.exec_driver_sql(query, (*equal.values(), *values)).all()


def insert_rows(connection: Connection, table: Table, columns: tuple[str, ...], rows: Rows) -> None:
    if rows:
        connection.exec_driver_sql(_insert(table.name, columns, _mark(connection)), rows)


def update_rows(connection: Connection, table: Table, columns: tuple[str, ...], rows: Rows) -> None:
    """The last of ``columns`` finds the row, and the others are set."""
    if rows:
        connection.exec_driver_sql(_update(table.name, columns, _mark(connection)), rows)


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
def _insert(table: str, columns: tuple[str, ...], mark: str) -> str:
    names = ", ".join(f'"{name}"' for name in columns)
    return f"INSERT INTO {table} ({names}) VALUES ({', '.join([mark] * len(columns))})"


@cache
def _update(table: str, columns: tuple[str, ...], mark: str) -> str:
    *changes, which = (f'"{name}" = {mark}' for name in columns)
    return f"UPDATE {table} SET {', '.join(changes)} WHERE {which}"
