"""The short cuts past the driver and SQLAlchemy give what the ordinary way gives."""

import random
import sqlite3

import pytest
from sqlalchemy import Boolean, Column, Double, Integer, LargeBinary, MetaData, Table, Text, select

from trainmon.storage.at_once import AtOnce
from trainmon.storage.bulk import insert_rows
from trainmon.storage.database import Database
from trainmon.storage.errors import UnavailableError

KINDS = {"key": Integer, "time": Double, "flag": Boolean, "text": Text, "blob": LargeBinary}
things = Table("things", MetaData(), *(Column(name, kind) for name, kind in KINDS.items()))
TEXTS = [None, "", "null", '{"a": [1]}', "'\"\\\n\t\x01", "损失 😀", "007"]


@pytest.mark.parametrize("count", [0, 500])
def test_rows_that_come_at_once_are_the_stored_ones(store, count):
    rng = random.Random(0)
    rows = [
        [
            key,
            rng.choice([None, 0.0, 1000.0, rng.uniform(0, 2e9), rng.uniform(-1, 1)]),
            rng.choice([None, False, True]),
            rng.choice(TEXTS),
            rng.randbytes(rng.randrange(40)),
        ]
        for key in range(count)
    ]
    with store._database.write() as connection:
        things.create(connection)
        insert_rows(connection, things, tuple(KINDS), [tuple(row) for row in rows])
        found = AtOnce(select(things)).rows(connection, {})
        things.drop(connection)
    for got, row in zip(sorted(map(list, found)), rows, strict=True):
        assert list(map(type, got)) == list(map(type, row))
        assert got == [row[0], row[1] and pytest.approx(row[1], rel=3e-16, abs=0), *row[2:]]


def test_a_full_disk_in_a_bulk_statement_makes_the_database_unavailable(tmp_path):
    database = Database(str(tmp_path / "full.db"))

    def fill():
        with database.write() as connection:
            things.create(connection)
            connection.exec_driver_sql("PRAGMA max_page_count=1")
            insert_rows(connection, things, ("blob",), [(bytes(1 << 20),)])

    with pytest.raises(UnavailableError, match="disk is full") as raised:
        fill()
    assert isinstance(raised.value.__cause__.orig, sqlite3.OperationalError)
    database.close()
