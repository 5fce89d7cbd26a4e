"""Reads a row for each of many workers, for readers that share the process with their batches.

SQLite's driver gives up the interpreter lock at every row. On a busy server, getting it back takes
far longer than the row. So there SQLite puts all rows into one JSON text, and needs no lock for it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json
from sqlalchemy import (
    Boolean,
    ColumnElement,
    Connection,
    Double,
    LargeBinary,
    Select,
    case,
    func,
    text,
)


class AtOnce:
    """A query whose rows come in no order.

    Its floats must be finite. They pass through text, which an old SQLite on some processors gets
    wrong in the last bit, so do not write them back.
    """

    def __init__(self, query: Select[Any]) -> None:
        columns = list(query.selected_columns)
        self._query = query
        self._blobs = [at for at, each in enumerate(columns) if isinstance(each.type, LargeBinary)]
        rows = func.json_group_array(func.json_array(*map(_as_json, columns)))
        self._packed = query.with_only_columns(rows, maintain_column_froms=True)

    def rows(
        self, connection: Connection, parameters: Mapping[str, object]
    ) -> Sequence[Sequence[Any]]:
        if connection.dialect.name != "sqlite":
            return connection.execute(self._query, parameters).all()
        rows: list[list[Any]] = from_json(connection.scalars(self._packed, parameters).one())
        for at in self._blobs:
            for row in rows:
                row[at] = bytes.fromhex(row[at])
        return rows


def _as_json(column: ColumnElement[Any]) -> ColumnElement[Any]:
    if isinstance(column.type, LargeBinary):
        return func.hex(column)
    if isinstance(column.type, Double):
        # JSON by itself would keep 15 digits.
        exact = func.json(func.printf(text("'%!.20e'"), column))
        return case((column != text("0"), exact), else_=column)
    if isinstance(column.type, Boolean):
        return func.json(case((column, text("'true'")), (~column, text("'false'"))))
    return column
