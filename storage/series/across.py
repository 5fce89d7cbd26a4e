"""Follows one series of many workers, by reading only what is new since the last look."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import Connection, select

from trainmon.storage.codec import Records
from trainmon.storage.database import Database
from trainmon.storage.lookup import run_key
from trainmon.storage.schema import name_hash, runs, series
from trainmon.storage.series.bulk import Head, load_heads, points_from
from trainmon.storage.views import Scope

OWN_GPU = "gpu/*/"
_POINTS_AT_ONCE = 250_000


@dataclass
class Snapshot:
    """One series of many workers, at one moment."""

    connection: Connection
    heads: dict[int, Head]
    """By worker."""
    inherits: bool
    """The run is a fork, and so it may show more points than these."""

    def follows(self, before: Mapping[int, Head]) -> bool:
        """Whether nothing but appending has happened since ``before``."""
        for worker, old in before.items():
            new = self.heads.get(worker)
            if new != old and (
                new is None
                or (new.key, new.first_step) != (old.key, old.first_step)
                or (new.superseded, new.merged_time) != (old.superseded, old.merged_time)
                or new.last_step <= old.last_step
            ):
                return False
        return True

    def since(self, before: Mapping[int, Head]) -> Iterator[list[tuple[int, Records]]]:
        """Yields the workers with the points that they have appended, in bounded portions."""
        lows: dict[int, int] = {}
        workers, size = {}, 0
        for worker, head in self.heads.items():
            if (old := before.get(worker)) == head:
                continue
            lows[head.key], workers[head.key] = old.last_step + 1 if old else 0, worker
            size += head.points - (old.points if old else 0)
            if size >= _POINTS_AT_ONCE:
                yield [(workers[key], new) for key, new in points_from(self.connection, lows)]
                lows, size = {}, 0
        if lows:
            yield [(workers[key], new) for key, new in points_from(self.connection, lows)]


class AcrossStore:
    """Thread-safe. Raises ``NotFoundError`` for an unknown run."""

    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def snapshot(
        self, run: str, scope: Scope, name: str, workers: Collection[int] | None
    ) -> Iterator[Snapshot]:
        """``workers`` of None means all. ``gpu/*/NAME`` is that figure of each one's last GPU."""
        with self._database.read() as connection:
            key = run_key(connection, run)
            if scope == "system" and name.startswith(OWN_GPU):
                heads = _of_gpus(connection, key, name.removeprefix(OWN_GPU))
            else:
                named = series.c.name_hash == name_hash(name)
                heads = load_heads(connection, key, series.c.scope == scope, named)
            parent = connection.scalar(select(runs.c.parent).where(runs.c.key == key))
            chosen = {each.worker: each for each in heads if not workers or each.worker in workers}
            yield Snapshot(connection, chosen, parent is not None and scope == "metric")


def _of_gpus(connection: Connection, run: int, figure: str) -> list[Head]:
    """In the order of the GPUs' numbers."""
    ending = series.c.name.endswith(f"/{figure}", autoescape=True)
    heads = load_heads(connection, run, series.c.scope == "system", ending)
    pattern = re.compile(rf"gpu/(\d+)/{re.escape(figure)}")
    numbered = ((int(match[1]), head) for head in heads if (match := pattern.fullmatch(head.name)))
    return [head for _, head in sorted(numbered)]
