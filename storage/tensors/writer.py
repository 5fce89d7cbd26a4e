"""Stores tensor statistics twice, so that a read costs about as much as it returns.

A *sample* row holds all tensors of a kind at one step, and the heat map reads those. Samples are
later *folded*: copied into one *tile* for each tensor, from which a tensor's history is read.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from sqlalchemy import ColumnElement, Connection, Table, false, func, insert, select, update

from trainmon.reports import limits
from trainmon.reports.stats import StatsReport, TensorSample
from trainmon.storage.attempts.rows import AttemptRow
from trainmon.storage.codec import microseconds
from trainmon.storage.schema import name_hash, samples, tensors, tiles
from trainmon.storage.tensors.blocks import Block
from trainmon.storage.tensors.catalog import extend_catalog
from trainmon.storage.tensors.layout import is_newer

TILE_STEPS = 32
# Even with the largest histograms, a tile of this many records stays within `BLOCK_BYTES`.
TILE_RECORDS = 2048


@dataclass
class LeftOut:
    """The names that were not stored, because their kind has reached a limit."""

    tensors: list[str] = field(default_factory=list)
    statistics: list[str] = field(default_factory=list)


def of_kind(table: Table, run: int, worker: int, kind: str) -> ColumnElement[bool]:
    return (table.c.run == run) & (table.c.worker == worker) & (table.c.kind == kind)


def add_samples(
    connection: Connection, attempt: AttemptRow, reports: list[StatsReport], left_out: LeftOut
) -> None:
    """Stores the samples of one attempt's reports, and adds to ``left_out`` what does not fit.

    The parts of a sample become one row.
    """
    by_kind: dict[str, list[tuple[float, TensorSample]]] = defaultdict(list)
    for report in reports:
        for sample in report.samples:
            if sample.tensors or any(each.values for each in sample.extra):
                by_kind[sample.kind].append((report.time, sample))
    for kind, parts in by_kind.items():
        names = dict.fromkeys(name for _, part in parts for name in part.names())
        positions = _positions(connection, attempt, kind, names)
        if beyond := [name for name in names if name not in positions]:
            left_out.tensors += beyond
            parts = [(at, part.only(positions)) for at, part in parts]
        if extra := [each for _, part in parts for each in part.extra if each.values]:
            kept = extend_catalog(connection, attempt.run, attempt.worker, kind, extra, positions)
            if beyond := [each.name for each in extra if each.name not in kept]:
                left_out.statistics += beyond
                parts = [(at, _with_statistics(part, kept)) for at, part in parts]
        by_step: dict[int, list[Block]] = defaultdict(list)
        for at, part in parts:
            block = Block.of(part, positions, time=microseconds(at), attempt=attempt.key)
            if len(block.records):
                by_step[part.step].append(block)
        own = {"run": attempt.run, "worker": attempt.worker, "kind": kind, "attempt": attempt.key}
        rows = [
            {**own, "step": step, "time": int(blocks[-1].records["time"][0]), "folded": False}
            | Block.join(blocks).encode()
            for step, blocks in by_step.items()
        ]
        if rows:
            connection.execute(insert(samples), rows)
            _fold(connection, attempt.run, attempt.worker, kind, TILE_STEPS)


def _with_statistics(sample: TensorSample, names: set[str]) -> TensorSample:
    return sample.model_copy(update={"extra": [e for e in sample.extra if e.name in names]})


def fold_samples(connection: Connection, run: int) -> None:
    """Folds all samples of a run that are not folded yet."""
    loose = select(samples.c.worker, samples.c.kind).distinct()
    for worker, kind in connection.execute(
        loose.where(samples.c.run == run, samples.c.folded == false())
    ).all():
        _fold(connection, run, worker, kind, 1)


def tile_row(tensor: int, tile: Block) -> dict[str, object]:
    steps = tile.records["step"]
    span = {"first_step": int(steps.min()), "last_step": int(steps.max())}
    return {"tensor": tensor, **span, **tile.encode()}


def _positions(
    connection: Connection, attempt: AttemptRow, kind: str, names: Iterable[str]
) -> dict[str, int]:
    """Returns each tensor's number within its kind. New tensors are appended, up to the limit."""
    own = of_kind(tensors, attempt.run, attempt.worker, kind)
    rows = connection.execute(select(tensors.c.name, tensors.c.position).where(own))
    positions: dict[str, int] = dict(rows.all())
    free = range(len(positions), limits.TENSORS)
    new = [
        {"name": name, "name_hash": name_hash(name), "position": position}
        for position, name in zip(free, (n for n in names if n not in positions), strict=False)
    ]
    if new:
        fixed = insert(tensors).values(run=attempt.run, worker=attempt.worker, kind=kind)
        connection.execute(fixed, new)
        return _positions(connection, attempt, kind, ())
    return positions


def _fold(connection: Connection, run: int, worker: int, kind: str, least: int) -> None:
    """Folds the samples that are not folded yet, if there are at least ``least`` of them."""
    loose = of_kind(samples, run, worker, kind) & (samples.c.folded == false())
    if connection.execute(select(func.count()).where(loose)).scalar_one() < least:
        return
    found = select(samples.c.key, samples.c.stats, samples.c.histograms).where(loose)
    rows = connection.execute(found.order_by(samples.c.key)).all()
    # A newer server on the same database can fold its own blocks. They must not stop our ingest.
    if newer := [row.key for row in rows if is_newer(row.stats)]:
        loose &= samples.c.key.not_in(newer)
        if len(rows := [row for row in rows if not is_newer(row.stats)]) < least:
            return
    block = Block.join([Block.decode(row.stats, row.histograms) for row in rows])
    block = block.take(np.argsort(block.records["position"], kind="stable"))
    owners = select(tensors.c.position, tensors.c.key).where(of_kind(tensors, run, worker, kind))
    keys: dict[int, int] = dict(connection.execute(owners).all())
    positions = block.records["position"]
    within_tensor = np.arange(len(positions)) - np.searchsorted(positions, positions)
    connection.execute(
        insert(tiles),
        [
            tile_row(keys[int(tile.records["position"][0])], tile)
            for tile in block.split(np.flatnonzero(within_tensor % TILE_RECORDS == 0)[1:])
        ],
    )
    connection.execute(update(samples).where(loose).values(folded=True, histograms=None))
