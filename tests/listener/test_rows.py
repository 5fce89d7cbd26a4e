"""The compiled loops over logged values, and their versions in Python."""

import math
import random
import sys

import numpy as np
import pytest

from trainmon.listener.base import _rows, rows

COPIERS, TABLERS = [_rows.plain_copy, rows._plain_copy], [_rows.table_of, rows._table_of]


@pytest.mark.parametrize("copy", COPIERS)
def test_only_a_dict_of_plain_numbers_is_copied(copy):
    metrics = {"a": 1.5, "b": 2, "c": math.inf}
    assert copy(metrics) == metrics and copy(metrics) is not metrics
    for other in (True, np.float64(1), "1", None, {"d": 1.0}):
        assert copy({**metrics, "d": other}) is None
    assert copy(type("Derived", (dict,), {})(metrics)) is copy([1.0]) is None


@pytest.mark.parametrize("table_of", TABLERS)
@pytest.mark.parametrize("seed", range(20))
def test_rows_become_columns_unless_one_of_them_differs(table_of, seed):
    draw = random.Random(seed)
    width, count = draw.randint(2, 12), draw.randint(2, 40)
    cells = [
        [draw.choice([draw.random(), 2**62 + 1, -3]) for _ in range(width)] for _ in range(count)
    ]
    entries = [(7 * n, n / 4, {f"m{k}": v for k, v in enumerate(cells[n])}) for n in range(count)]
    table = table_of(entries, 100.0)
    assert table == {
        "steps": list(range(0, 7 * count, 7)),
        "times": (100 + np.arange(count) / 4).tolist(),
        "values": {f"m{k}": own for k, own in enumerate(np.array(cells, float).T.tolist())},
    }
    assert {type(value) for column in table["values"].values() for value in column} == {float}
    step, clock, row = entries[at := draw.randrange(count)]
    renamed = {(5 if name == "m0" else name): value for name, value in row.items()}
    odd = [{**row, "m1": value} for value in (10**400, "1", None, np.float32(1))]
    for other in (*odd, {}, {**row, "more": 1.0}, dict(reversed(row.items())), renamed):
        assert table_of([*entries[:at], (step, clock, other), *entries[at + 1 :]], 0.0) is None


def test_the_compiled_loops_keep_no_reference():
    name, value = "".join(["lo", "ss"]), random.random()
    before = sys.getrefcount(name), sys.getrefcount(value)
    for last in (1.0, None, 10**400):
        _rows.plain_copy({name: value, "last": last})
        _rows.table_of([(0, 0.0, {name: value, "last": each}) for each in (1.0, last)], 0.0)
    assert (sys.getrefcount(name), sys.getrefcount(value)) == before
