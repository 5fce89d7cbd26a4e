"""An httpx client whose requests stay out of the program's log.

httpx logs each request at INFO, and httpcore each of its steps at DEBUG. Their loggers are shared
with the user's own requests, so their levels are not ours to change. A filter drops only the lines
that are logged while one of our clients is at work.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import httpx

_LOGGERS = (
    "httpx",
    *(f"httpcore.{n}" for n in ("connection", "http11", "http2", "proxy", "socks")),
)
_ours = ContextVar("trainmon_request", default=False)


def _is_the_users(_: logging.LogRecord) -> bool:
    return not _ours.get()


@contextmanager
def unlogged() -> Iterator[None]:
    """Drops what httpx and httpcore log in this thread meanwhile."""
    token = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(token)


class QuietClient(httpx.Client):
    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        with unlogged():
            response = super().send(request, **options)
        if response.is_closed:
            # httpx's spent stream refers back to its response. That cycle would keep each request's
            # body until a garbage collection, which many trainers switch off.
            response.stream = httpx.ByteStream(b"")
        elif isinstance(response.stream, httpx.SyncByteStream):
            response.stream = _QuietStream(response.stream)
        return response

    def close(self) -> None:
        with unlogged():
            super().close()

    def __exit__(self, *details: Any) -> None:
        with unlogged():
            super().__exit__(*details)


class _QuietStream(httpx.SyncByteStream):
    """A streamed body is read after ``send`` has returned, with the caller's code in between."""

    def __init__(self, stream: httpx.SyncByteStream) -> None:
        self._stream = stream
        self._pieces = iter(stream)

    def __iter__(self) -> Iterator[bytes]:
        while True:
            with unlogged():
                piece = next(self._pieces, None)
            if piece is None:
                return
            yield piece

    def close(self) -> None:
        with unlogged():
            self._pieces = iter(())  # httpcore also logs when a half-read body is discarded.
            self._stream.close()


for _name in _LOGGERS:
    logging.getLogger(_name).addFilter(_is_the_users)
