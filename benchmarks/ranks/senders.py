"""Sends scripts as listeners do: each rank on its own connection, at the pace that it is told.

It speaks HTTP by itself, because httpx would take more CPU for a request than the server does.
"""

import asyncio
import json
import re
import time
from bisect import bisect_right
from dataclasses import dataclass, field

import httpx
import numpy as np
import zstandard
from numpy.typing import NDArray
from pydantic_core import to_json

from benchmarks.ranks.script import OWN_LOSS, RUN, WORKER, Entry

_REQUEST = (
    b"POST /api/v1/reports?checked=true HTTP/1.1\r\nHost: localhost\r\n"
    b"Content-Type: application/json\r\nContent-Encoding: zstd\r\nContent-Length: %d\r\n\r\n%b"
)
_SHORTEST_PAUSE = 0.3
_PATIENCE_SECONDS = 60


@dataclass
class Job:
    run: str
    first: list[Entry]
    """The script of rank 0, which also sends the layers' statistics."""
    others: list[Entry]
    losses: NDArray[np.float64]
    """By rank and step."""
    batches: list[tuple[float, float, float]] = field(default_factory=list)
    """For each: when its oldest report was logged, when it was due, and when it was stored."""

    async def send(self, url: str) -> None:
        await asyncio.gather(*(self._rank(url, rank) for rank in range(len(self.losses))))

    async def _rank(self, url: str, rank: int) -> None:
        script, address = self.others if rank else self.first, httpx.URL(url)
        times, sent, pause = [entry.time for entry in script], 0, _SHORTEST_PAUSE
        due = 0.0
        await asyncio.sleep(times[0] - time.time())
        reader, writer = await asyncio.open_connection(address.host, address.port)
        while sent < len(script):
            due = due or time.time() + pause
            await asyncio.sleep(pause)
            if (logged := bisect_right(times, time.time())) == sent:
                due = 0.0
                continue
            if time.time() > times[-1] + _PATIENCE_SECONDS:
                raise TimeoutError("the server has not caught up")
            body = self._body(rank, sent, script[sent:logged], times[0])
            writer.write(_REQUEST % (len(body), body))
            head = await reader.readuntil(b"\r\n\r\n")
            answer = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            if head.startswith(b"HTTP/1.1 503"):
                pause = float(re.findall(rb"retry-after: (\d+)", head)[0])
                continue
            if not head.startswith(b"HTTP/1.1 200"):
                raise AssertionError(f"a batch was refused: {answer!r}")
            self.batches.append((times[sent], due, time.time()))
            # As in a listener, the first pauses are short.
            wanted = min(json.loads(answer)["pause"], (time.time() - times[0]) / 2)
            sent, due, pause = logged, 0.0, max(wanted, _SHORTEST_PAUSE)
        writer.close()

    def _body(self, rank: int, first: int, entries: list[Entry], opened: float) -> bytes:
        losses = self.losses[rank]
        reports = b",".join(
            each.payload
            if each.step is None
            else each.payload.replace(
                OWN_LOSS, to_json(losses.item(each.step), inf_nan_mode="strings")
            )
            for each in entries
        )
        reports = reports.replace(RUN, b'"%b"' % self.run.encode()).replace(WORKER, b"%d" % rank)
        head = {"stream": f"{self.run}-{rank}", "first": first, "opened": opened}
        text = json.dumps(head | {"sent": time.time()}).encode()
        return zstandard.compress(b'%b,"reports":[%b]}' % (text[:-1], reports), 1)
