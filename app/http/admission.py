"""Turns away what would overload the server, with 503 and ``Retry-After``.

A request that is let in waits for a turn at the worker threads. There are fewer turns than threads,
so the probes, which need no turn, always find one.
"""

import asyncio
from dataclasses import dataclass

from fastapi import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainmon.app.http.responses import Problem, respond
from trainmon.reports import limits

PROBES = ("/api/v1/health", "/api/v1/ready", "/api/v1/alive")
# With the archives, fewer than AnyIO's 40 threads.
_READ_TURNS, WRITE_TURNS = 20, 12
_STREAM, _ARCHIVES = "/api/v1/live", "/api/v1/archives"


class OverloadedError(HTTPException):
    def __init__(self, reason: str) -> None:
        # A listener that is closing still waits out so short a pause.
        super().__init__(503, f"the server is overloaded: {reason}", {"Retry-After": "1"})


@dataclass
class _Pool:
    what: str
    size: int
    used: int = 0

    def take(self, amount: int) -> None:
        if self.used + amount > self.size:
            raise OverloadedError(f"it is at its limit of {self.size:,} {self.what}")
        self.used += amount


@dataclass
class Ticket:
    """What one request holds. Its methods raise ``OverloadedError``."""

    _memory: _Pool
    _turns: asyncio.Semaphore | None
    _held: int = 0
    _working: bool = False

    def hold(self, size: int) -> None:
        """Counts ``size`` more bytes of body, until the answer begins."""
        self._memory.take(size)
        self._held += size

    async def wait_for_turn(self) -> None:
        """A route calls it once it has its body, so that a slow sender holds up nobody."""
        if self._turns and not self._working:
            try:
                async with asyncio.timeout(limits.TURN_SECONDS):
                    self._working = await self._turns.acquire()
            except TimeoutError:
                raise OverloadedError(f"no turn came in {limits.TURN_SECONDS} s") from None

    def end_turn(self) -> None:
        """For a request that is going to wait without a thread."""
        if self._turns and self._working:
            self._turns.release()
        self._working = False

    def release(self) -> None:
        self._memory.used -= self._held
        self._held = 0
        self.end_turn()


class Admission:
    """Leaves a ``Ticket`` in ``request.state.ticket``. For the event loop's thread."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._memory = _Pool("bytes of bodies", limits.HELD_BYTES)
        self._reads = _Pool("reads", limits.OPEN_READS), asyncio.Semaphore(_READ_TURNS)
        self._writes = _Pool("writes", limits.OPEN_WRITES), asyncio.Semaphore(WRITE_TURNS)
        self._by_path = {
            _STREAM: (_Pool("event streams", limits.OPEN_STREAMS), None),
            _ARCHIVES: (_Pool("archives", limits.OPEN_ARCHIVES), None),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PROBES:
            await self._app(scope, receive, send)
            return
        usual = self._reads if scope["method"] in ("GET", "HEAD") else self._writes
        places, turns = self._by_path.get(scope["path"], usual)
        ticket = scope.setdefault("state", {})["ticket"] = Ticket(self._memory, turns)

        async def send_and_release(message: Message) -> None:
            # A slow reader keeps its place, but no turn.
            ticket.release()
            await send(message)

        placed = False
        try:
            places.take(1)
            placed = True
            if scope["method"] not in ("POST", "PATCH"):
                await ticket.wait_for_turn()
            await self._app(scope, receive, send_and_release)
        except OverloadedError as error:
            refusal = respond(Problem(detail=error.detail), error.status_code, error.headers)
            await refusal(scope, receive, send)
        finally:
            ticket.release()
            places.used -= placed
