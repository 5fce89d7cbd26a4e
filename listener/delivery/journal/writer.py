"""Writes one journal."""

import logging
import os
import platform
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from itertools import dropwhile
from pathlib import Path
from typing import Protocol

from trainmon.listener.delivery.journal import records
from trainmon.listener.delivery.journal.lock import Lock
from trainmon.listener.delivery.journal.records import Record
from trainmon.listener.delivery.journal.stream import (
    CLOSED,
    DESCRIPTION,
    LOCK,
    Stream,
    StreamInfo,
    replace_file,
    segment_name,
)

logger = logging.getLogger("trainmon")

SEGMENT_BYTES = 4 << 20
HELD_BYTES = 32 << 20
"""How much may wait in memory while the disk cannot be written."""
_RETRY_SECONDS = 1.0


class Borrower(Protocol):
    number: int
    """That of the next record."""

    def end(self) -> None: ...


class _Turn:
    """A lock that asks a borrower to end. A lock is not fair, so it also counts who waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.borrower: Borrower | None = None
        self.waiters: list[None] = []

    def __enter__(self) -> None:
        if self._lock.acquire(blocking=False):
            return
        # In this order, either we see the borrower, or the lender sees us.
        self.waiters.append(None)
        try:
            if borrower := self.borrower:
                borrower.end()
            self._lock.acquire()
        finally:
            self.waiters.pop()

    def __exit__(self, *details: object) -> None:
        self._lock.release()


class Journal(Stream):
    """A stream that this process writes. Writing is thread-safe, and raises no disk errors.

    Records that cannot be written wait in memory, and ``read`` gives them to the sender from there.
    So with a server, even a read-only disk loses nothing.
    """

    def __init__(self, directory: Path, info: StreamInfo, limit: int) -> None:
        super().__init__(directory / info.id, info)
        self._count = 0
        self.limit = limit
        self._writing = _Turn()
        self._alive = Lock(self.path / LOCK)
        self._file: FileIO | None = None
        self._held: deque[Record] = deque()
        self._held_bytes = self._disk_bytes = self._segment_bytes = 0
        self._unsynced: set[Path] = set()
        self._retry_at = 0.0
        self._created = self._warned = False
        self._offers: Counter[str] = Counter()

    @property
    def count(self) -> int:
        """How many records have been appended."""
        return borrower.number if (borrower := self._writing.borrower) else self._count

    @property
    def unwritten(self) -> int:
        """How many records are neither on the disk nor on the server."""
        return sum(record.number >= self.next for record in list(self._held))

    def append(self, payload: bytes, *, vital: bool = False) -> bool:
        """Returns False if both disk and memory are full. A ``vital`` record always fits."""
        with self._writing:
            if self._held:
                self._write_held()
            if self._held_bytes > HELD_BYTES and not vital:
                return False
            record = Record(self._count, payload)
            if self._held or not self._write(record):
                self._held.append(record)
                self._held_bytes += len(payload)
            self._count += 1
            return True

    def lend(self, borrower: Borrower, write: Callable[[int], tuple[int, int, bool]]) -> int | None:
        """Lets ``write`` append whole records to the open segment, until another thread needs it.

        It gets the file's descriptor. It returns a result, the bytes that it has written, and
        whether the disk has failed. While records wait in memory it is not called.
        """
        with self._writing:
            if self._held or self._file is None or self._segment_bytes >= SEGMENT_BYTES:
                return None
            borrower.number = self._count
            self._writing.borrower = borrower
            try:
                if self._writing.waiters:
                    return None
                result, size, failed = write(self._file.fileno())
            finally:
                self._count = borrower.number
                self._writing.borrower = None
            self._segment_bytes += size
            self._disk_bytes += size
            if failed:
                self._close_segment()  # What follows a torn record goes into a new segment.
            return result

    def admits(self, what: str) -> bool:
        """Whether to keep the next of a series of bulky reports.

        Past the limit, every second one is kept. That share halves each time the journal grows by
        another eighth of the limit. So it almost stops growing, and still covers the whole run.
        """
        if self._held_bytes > HELD_BYTES // 2:
            return False
        if self._disk_bytes < self.limit:
            return True
        self._offers[what] += 1
        halvings = 1 + 8 * (self._disk_bytes - self.limit) // self.limit
        return self._offers[what] % (1 << min(halvings, 10)) == 0

    def sync(self) -> None:
        """Flushes what has been written to the disk, or to a network file system's server."""
        with self._writing:
            self._write_held()
            paths, self._unsynced = self._unsynced, set()
            paths.update([Path(self._file.name)] if self._file else [])
        # The files are opened again outside the lock, so that writers need not wait for the disk.
        for path in paths:
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def begin_again(self) -> None:
        """Starts new files, after someone has deleted the journal's folder."""
        with self._writing:
            self._close_segment()
            self._alive.release()
            self._created = False

    def close(self) -> None:
        with self._writing:
            self._retry_at = 0.0
            self._write_held()
            self._close_segment()
            with suppress(OSError):
                (self.path / CLOSED).touch()
            self._alive.release()

    def read(self, most: int, size: int) -> list[Record]:
        held = list(dropwhile(lambda record: record.number < self.next, list(self._held)))
        if not held or held[0].number != self.next:
            return super().read(most, size) if self.next < self.count else []
        return records.first_records(held, most, size)

    def acknowledge(self, number: int) -> None:
        super().acknowledge(number)
        if self._disk_bytes > SEGMENT_BYTES or self._disk_bytes >= self.limit:
            self._disk_bytes = self.size() if self.next < self.count else 0

    def _write_held(self) -> None:
        while self._held and self._held[0].number < self.next:
            self._held_bytes -= len(self._held.popleft().payload)
        while self._held and self._write(self._held[0]):
            self._held_bytes -= len(self._held.popleft().payload)

    def _write(self, record: Record) -> bool:
        """Returns False if the disk fails, or has just failed."""
        if self._file is None and time.monotonic() < self._retry_at:
            return False
        try:
            file = self._file
            if file is None or self._segment_bytes >= SEGMENT_BYTES:
                file = self._open_segment(record.number)
            data = records.encode(record)
            self._segment_bytes += len(data)
            self._disk_bytes += len(data)
            while data:
                data = data[file.write(data) :]
        except OSError as error:
            # What follows a torn record goes into a new segment.
            self._close_segment()
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            if not self._warned:
                self._warned = True
                logger.warning(
                    "The journal cannot be written (%s). Training goes on, and reports wait in "
                    "memory for the disk or the server.",
                    error,
                )
            return False
        return True

    def _open_segment(self, first: int) -> FileIO:
        if not self._created:
            self._create()
        self._close_segment()
        self._file = FileIO(self.path / segment_name(first), "w")
        self._unsynced.add(self.path)  # Syncing a file does not sync its name.
        self._segment_bytes = 0
        return self._file

    def _create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        # Lock first. Others find the journal by its description, and take it for ended if unlocked.
        with suppress(OSError):
            if self._alive.acquire():
                self.info.host = platform.node()
        replace_file(self.path / DESCRIPTION, self.info.model_dump_json())
        self._unsynced.update((self.path / DESCRIPTION, self.path.parent))
        self._created = True

    def _close_segment(self) -> None:
        file, self._file = self._file, None
        if file:
            self._unsynced.add(Path(file.name))
            with suppress(OSError):
                file.close()
