"""Turns the tables of reports into each series' points."""

from collections.abc import Sequence

import numpy as np

from trainmon.reports.stats import Scalars, StatsReport
from trainmon.storage.codec import POINT, Records, microseconds


def figures_of(report: StatsReport) -> Scalars:
    """Figures taken by the clock are series whose step is the time in milliseconds."""
    return Scalars.model_construct(
        steps=[int(report.time * 1000)],
        times=[report.time],
        values={name: [value] for name, value in report.system.items()},
    )


def points_of(tables: Sequence[Scalars], attempt: int) -> dict[str, Records]:
    """Each metric's points, in the order in which they were logged."""
    columns: dict[str, tuple[list[int], list[float]]] = {}
    for index, table in enumerate(tables):
        for name, column in table.values.items():
            if known := columns.get(name):
                known[0].append(index)
                known[1].extend(column)
            else:
                columns[name] = [index], list(column)
    # Metrics that are in the same tables have the same steps and times, so they share the work.
    together: dict[tuple[int, ...], list[str]] = {}
    for name, (indexes, _) in columns.items():
        together.setdefault(tuple(indexes), []).append(name)
    found: dict[str, Records] = {}
    for shared, names in together.items():
        steps: list[int] = []
        seconds: list[float] = []
        for index in shared:
            steps += tables[index].steps
            seconds += tables[index].times
        block, times = np.empty((len(names), len(steps)), POINT), microseconds(seconds)
        block["step"], block["time"], block["attempt"] = steps, times, attempt
        block["value"] = [columns[name][1] for name in names]
        if (times[1:] < times[:-1]).any():
            block = block.take(np.argsort(times, kind="stable"), axis=1)
        found.update(zip(names, block, strict=True))
    return {name: found[name] for name in columns}
