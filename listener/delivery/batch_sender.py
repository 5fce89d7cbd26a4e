"""Sends a journal's records to a server, one batch at a time."""

import logging
import random
import time
from collections.abc import Callable, Iterator

from pydantic_core import to_json

from trainmon.listener.delivery.downgrade import Downgrade
from trainmon.listener.delivery.errors import (
    RefusedError,
    TooLargeError,
    UndeliveredError,
    UnknownPartError,
)
from trainmon.listener.delivery.journal.records import Record
from trainmon.listener.delivery.journal.stream import Stream
from trainmon.reports.batch import Receipt
from trainmon.reports.packing import fenced, is_packed, json_size, unpack

logger = logging.getLogger("trainmon")

BATCH_BYTES = 1 << 20
_BATCH_RECORDS = 4096

OnRefused = Callable[[Record, RefusedError], None]


class Backoff:
    """Waits that double up to a cap. They are random, so that senders do not retry together."""

    _FIRST, _LONGEST = 0.1, 5.0

    def __init__(self) -> None:
        self._ceiling = self._FIRST

    def next(self) -> float:
        ceiling, self._ceiling = self._ceiling, min(2 * self._ceiling, self._LONGEST)
        # The module's global generator belongs to the user's training.
        return random.SystemRandom().uniform(ceiling / 2, ceiling)


class BatchSender:
    """Delivers reports for listeners, ``sync``, ``import`` and the server's journal ingest."""

    def __init__(
        self,
        post: Callable[[bytes], Receipt],
        url: str | None = None,
        *,
        batch_bytes: int = BATCH_BYTES,
        remainder_limit: int | None = None,
        warn: Callable[[str], None] = logger.warning,
    ) -> None:
        """``post`` takes a ``Batch`` as JSON, and raises one of the errors in ``errors``. ``url``
        is the server that it posts to, or None for the data directory's."""
        self._post, self._warn = post, warn
        self._size = batch_bytes
        self._old_server = self._server_unpacks = False
        self.downgrade = Downgrade(url, remainder_limit, warn)
        self.refused = 0
        """How many records were set aside."""
        self.sent_bytes = 0
        """The size of the records that were delivered, as JSON."""
        self.journal_bytes = 0
        """The size of their payloads in the journal."""

    def deliver(self, stream: Stream, on_refused: OnRefused | None = None) -> Receipt | None:
        """Sends the next batch. Returns None if there is none. Raises ``UndeliveredError``.

        A refused batch is halved until the record at fault is found. That record is set aside, or
        given to ``on_refused`` and then skipped.
        """
        most = _BATCH_RECORDS
        while batch := stream.read(most, self._size):
            if self._old_server and stream.info.remainder_of:
                self.downgrade.postpone(stream.path)
                return None
            size = sum(json_size(record.payload) for record in batch)
            sent = batch if self._server_unpacks else [_unpacked(stream, each) for each in batch]
            sent = self.downgrade.apply(stream, sent) if self._old_server else sent
            try:
                receipt = self._post(_body(stream, sent))
            except RefusedError as error:
                unpacks, self._server_unpacks = self._server_unpacks, False
                if unpacks and any(is_packed(record.payload) for record in batch):
                    continue  # An older server may have taken its place.
                if isinstance(error, UnknownPartError) and not self._old_server:
                    self._old_server = True
                elif len(batch) > 1:
                    most = len(batch) // 2
                    self._size = size // 2 if isinstance(error, TooLargeError) else self._size
                elif on_refused:
                    on_refused(batch[0], error)
                    stream.acknowledge(batch[0].number + 1)
                else:
                    self._set_aside(stream, batch[0], error)
                    return Receipt(next=stream.next)
            else:
                if receipt.keeps_unknown:
                    self._old_server = False  # It may have been upgraded.
                self._server_unpacks = receipt.unpacks
                self.sent_bytes += size
                self.journal_bytes += sum(len(record.payload) for record in batch)
                stream.acknowledge(batch[-1].number + 1)
                return receipt
        return None

    def deliver_all(
        self, stream: Stream, patience: float, on_refused: OnRefused | None = None
    ) -> Iterator[Receipt]:
        """Sends batch after batch, with retries. Raises ``UndeliveredError`` when the server denies
        a batch, or after ``patience`` seconds without progress."""
        backoff, progressed = Backoff(), time.monotonic()
        while True:
            try:
                receipt = self.deliver(stream, on_refused)
            except UndeliveredError as error:
                if error.denied or time.monotonic() - progressed > patience:
                    raise
                time.sleep(max(backoff.next(), error.retry_after))
                continue
            if receipt is None:
                return
            yield receipt
            backoff, progressed = Backoff(), time.monotonic()

    def _set_aside(self, stream: Stream, record: Record, error: RefusedError) -> None:
        if stream.info.refused:
            raise UndeliveredError(f"it is still refused: {error}", denied=True)
        try:
            path = stream.set_aside(record, str(error))
            fate = f"It is set aside in {path}, for `trainmon sync`."
        except OSError as failure:
            stream.acknowledge(record.number + 1)
            fate = f"It could not be set aside ({failure}), and is left out."
        if not self.refused:
            self._warn(f"The server refused a report: {error}. {fate}")
        self.refused += 1


def _unpacked(stream: Stream, record: Record) -> Record:
    try:
        return Record(record.number, unpack(record.payload))
    except ValueError as error:
        # The server will refuse it, and it is then set aside like any other.
        logger.warning("Record %d of %s cannot be read: %s", record.number, stream.path, error)
        return record


def _body(stream: Stream, batch: list[Record]) -> bytes:
    head: dict[str, object] = {"stream": stream.info.id, "first": batch[0].number}
    head |= {"opened": stream.info.opened, "sent": time.time()}
    if stream.info.remainder_of:
        head["completes"] = [record.number for record in batch]
    reports = b",".join(fenced(record.payload) for record in batch)
    return b'%b,"reports":[%b]}' % (to_json(head)[:-1], reports)
