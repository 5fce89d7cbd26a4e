"""Stores the batches that wait for the same run in one transaction.

A run has one lock, so its batches must wait for each other anyway. Together they share the commit
and the work on the run's row, and the more of them wait, the less each one costs.
"""

import asyncio
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from anyio import CapacityLimiter, to_thread

from trainmon.app.http.admission import WRITE_TURNS, Ticket
from trainmon.reports.batch import Batch, Receipt
from trainmon.storage.errors import UnavailableError

Outcome = Receipt | Exception
Storer = Callable[[list[Batch]], Sequence[Outcome]]

# Other writers wait for a transaction, so it stays well below a second.
_MOST_BATCHES, _MOST_BYTES = 64, 2 << 20
# A batch that has found others before it waits this long for more, counted from its arrival.
_GATHER_SECONDS = 0.04
# Beyond this many, batches keep their turns. Later ones then wait unparsed, which takes no memory.
_MOST_PARSED = 2 * _MOST_BATCHES


@dataclass(eq=False)
class _Waiting:
    batch: Batch
    size: int
    outcome: Outcome | None = None


@dataclass
class _Lane:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: list[_Waiting] = field(default_factory=list)

    def next_group(self) -> list[_Waiting]:
        group: list[_Waiting] = []
        size = 0
        for each in self.waiting:
            if each.outcome is None:
                size += each.size
                if group and (size > _MOST_BYTES or len(group) == _MOST_BATCHES):
                    break
                group.append(each)
        return group


class Intake:
    """For the event loop's thread."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, _Lane] = {}

    @cached_property
    def _threads(self) -> CapacityLimiter:
        """A lane needs no turn to go on, because the batches that wait for it may hold them all."""
        return CapacityLimiter(WRITE_TURNS)

    async def store(
        self, lane_name: Hashable, batch: Batch, size: int, ticket: Ticket, storer: Storer
    ) -> Receipt:
        """Returns once the batch is durable. The batches of one lane may get any of its storers."""
        lane, own = self._lanes.setdefault(lane_name, _Lane()), _Waiting(batch, size)
        # Copies of one batch, or a sender that waits for each answer, gain nothing by waiting.
        crowded = any(each.batch.stream != batch.stream for each in lane.waiting)
        if 0 < len(lane.waiting) < _MOST_PARSED:
            ticket.end_turn()
        lane.waiting.append(own)
        gathered_at = time.monotonic() + _GATHER_SECONDS
        try:
            async with lane.lock:
                if own.outcome is None:
                    if crowded and len(lane.waiting) < _MOST_BATCHES and size < _MOST_BYTES // 16:
                        await asyncio.sleep(gathered_at - time.monotonic())
                    await self._store_group(lane, storer)
        finally:
            lane.waiting.remove(own)
            if not lane.waiting:
                del self._lanes[lane_name]
        assert own.outcome is not None  # The lock is fair, so this batch was the group's first.
        if isinstance(own.outcome, Exception):
            raise own.outcome
        return own.outcome

    async def _store_group(self, lane: _Lane, storer: Storer) -> None:
        group = lane.next_group()
        batches = [each.batch for each in group]
        outcomes = await to_thread.run_sync(storer, batches, limiter=self._threads)
        for each, outcome in zip(group, outcomes, strict=True):
            each.outcome = outcome
        if isinstance(outcomes[-1], UnavailableError):
            # The others have waited through this failure. Each group would wait as long again.
            for each in lane.waiting:
                each.outcome = each.outcome or outcomes[-1]
