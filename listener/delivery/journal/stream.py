"""Reads one journal: a folder with a description, segment files and a cursor.

Any number of processes may read and acknowledge one journal while its trainer writes it. At worst
they send a record again, which the server ignores.
"""

import itertools
import logging
import os
import platform
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from trainmon.listener.delivery.journal import records
from trainmon.listener.delivery.journal.lock import Lock
from trainmon.listener.delivery.journal.records import Record
from trainmon.reports.base import Id, Time
from trainmon.reports.limits import RECORD_BYTES
from trainmon.reports.packing import json_size

logger = logging.getLogger("trainmon")

DESCRIPTION, CURSOR, CLOSED, LOCK = "stream.json", "acknowledged", "closed", "lock"
DENIED = "denied"
SEGMENT = ".log"
# An empty file `N.trimmed` says that the segments before record N were delivered and then deleted.
# The cursor cannot say that: a slow sender may overwrite it with a lower number.
_TRIMMED = ".trimmed"
# For a while, a network file system may show a file's later pages before its earlier ones.
_SETTLE_SECONDS = 60
# Larger than any segment, since only a segment's last record can take it past a few MB.
_READ_BYTES = 2 * RECORD_BYTES


class StreamInfo(BaseModel):
    format: Literal[1, 2, 3] = 3
    """Format 2 may hold reports that a server of format 1 refuses, and format 3 packed samples. An
    older trainmon cannot read this description, so it leaves the journal alone and does not set
    those reports aside one by one."""
    id: Id
    run: Id
    opened: Time
    url: str | None = None
    """The server that the journal is for. None means the server of its data directory."""
    host: str | None = None
    """The machine on which its writer holds the lock."""
    refused: str | None = None
    """Set if the journal is one record that was set aside: why the server refused it."""
    remainder_of: Id | None = None
    """Set if the journal holds reports that an older server took only in part: the id of the
    journal that they came from. They keep their numbers, so there are gaps between them."""


def segment_name(first: int) -> str:
    return f"{first:020}{SEGMENT}"


def numbered_files(folder: Path, suffix: str) -> list[Path]:
    """The files whose names are a record's number and ``suffix``, in the order of the numbers."""
    try:
        files = list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(file for file in files if file.suffix == suffix and file.stem.isdecimal())


def replace_file(path: Path, text: str) -> None:
    """Writes a small file so that no reader sees half of it."""
    draft = path.with_name(f".{secrets.token_hex(8)}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Stream:
    """Use it from one thread."""

    def __init__(self, path: Path, info: StreamInfo) -> None:
        self.path, self.info = path, info
        self.next = 0
        """The first number that the server is not known to have."""
        self.damaged = 0
        """How many records were skipped because they could not be read."""
        self._bookmarks: dict[int, tuple[Path, int]] = {}

    @classmethod
    def open(cls, path: Path) -> "Stream":
        """Raises ``OSError``, or ``ValueError`` for a description that cannot be read."""
        stream = cls(path, StreamInfo.model_validate_json((path / DESCRIPTION).read_bytes()))
        stream.refresh()
        return stream

    def refresh(self) -> None:
        """Moves past the records that other senders have delivered."""
        self.next = max(self.next, _delivered(self.path))

    def read(self, most: int, size: int) -> list[Record]:
        """Returns the next records: at most ``most`` and ``size`` bytes of JSON, or else one."""
        source = self._source()
        # A remainder must not reach the server before the part that it completes.
        stop = _delivered(source) if source else None
        while (found := self._read(most, size)) is None:
            pass
        return found if stop is None else [record for record in found if record.number < stop]

    def acknowledge(self, number: int) -> None:
        """Deletes the records before ``number``. On a read-only disk they stay, and do no harm."""
        self.next = max(self.next, number)
        with suppress(OSError):
            replace_file(self.path / CURSOR, str(self.next))
        with suppress(OSError):
            pairs = itertools.pairwise(self._segments())
            self._trim([segment for segment, after in pairs if int(after.stem) <= self.next])

    def set_aside(self, record: Record, reason: str) -> Path:
        """Moves the next record into a journal of its own, beside this one. Raises ``OSError``."""
        # The id is not random, so that a second sender or a crash cannot make two copies.
        id = f"{self.info.id}-{record.number}"
        info = self.info.model_copy(update={"id": id, "refused": reason})
        path = self.path.with_name(id)
        path.mkdir(parents=True, exist_ok=True)
        (path / segment_name(0)).write_bytes(records.encode(Record(0, record.payload)))
        (path / CLOSED).touch()
        replace_file(path / DESCRIPTION, info.model_dump_json())
        self.acknowledge(record.number + 1)
        return path

    def mark_denied(self) -> None:
        """Notes that the server refused the sender's token, so it must not ingest the journal."""
        with suppress(OSError):
            (self.path / DENIED).touch()

    def is_denied(self) -> bool:
        return (self.path / DENIED).exists()

    def ended(self) -> bool:
        """Whether it is certain that nothing more will be written."""
        if self.info.remainder_of:
            return self._source() is None
        if (self.path / CLOSED).exists():
            return True
        # Locks do not work across every network file system, so only this machine's are trusted.
        if self.info.host != platform.node():
            return False
        lock = Lock(self.path / LOCK)
        try:
            return lock.acquire()
        except OSError:
            return False
        finally:
            lock.release()

    def remove_if_delivered(self) -> bool:
        """Deletes the journal if it has ended and the server has all of it."""
        if not self.ended() or self.read(1, 0):
            return False
        # Segments go first, so that no other reader finds one without the files that explain it.
        with suppress(OSError):
            self._trim(self._segments())
        shutil.rmtree(self.path, ignore_errors=True)
        return True

    def size(self) -> int:
        """The bytes in its segments."""
        total = 0
        for segment in self._segments():
            with suppress(FileNotFoundError):
                total += segment.stat().st_size
        return total

    def _segments(self) -> list[Path]:
        return numbered_files(self.path, SEGMENT)

    def _source(self) -> Path | None:
        """The journal that this one is the remainder of, as long as it is on the disk."""
        source = self.path.with_name(self.info.remainder_of) if self.info.remainder_of else None
        return source if source and (source / DESCRIPTION).exists() else None

    def _read(self, most: int, size: int) -> list[Record] | None:
        """Returns None if the journal changed meanwhile, so that it must be read again."""
        found: list[Record] = []
        bookmark, self._bookmarks = self._bookmarks.get(self.next), {}
        segments, wanted = self._segments(), self.next
        for segment, following in zip(segments, [*segments[1:], None], strict=False):
            if following and int(following.stem) <= self.next:
                continue
            offset = bookmark[1] if bookmark and bookmark[0] == segment else 0
            self._bookmarks.setdefault(self.next, (segment, offset))
            for record, end in records.scan(_read_from(segment, offset)):
                if record.number < wanted:
                    continue
                if record.number > wanted and not self.info.remainder_of:
                    if found:
                        return found
                    self.refresh()
                    if self.next > wanted or self._segments()[: len(segments)] != segments:
                        return None
                    if not self._skip_damage(record.number):
                        return found
                size -= json_size(record.payload)
                if found and (size < 0 or len(found) == most):
                    return found
                found.append(record)
                wanted = record.number + 1
                self._bookmarks[wanted] = segment, offset + end
        return found

    def _skip_damage(self, number: int) -> bool:
        """Moves on to ``number``, unless the gap before it may still be filled."""
        try:
            written = max((segment.stat().st_mtime for segment in self._segments()), default=0)
        except FileNotFoundError:
            return False
        local = self.info.host == platform.node()
        if not (local or self.ended() or time.time() - written > _SETTLE_SECONDS):
            return False
        count = number - self.next
        logger.warning("Skipped %d damaged record%s of %s.", count, "s" * (count > 1), self.path)
        self.damaged += count
        self.next = number
        return True

    def _trim(self, segments: list[Path]) -> None:
        if not segments:
            return
        marker = (self.path / segment_name(self.next)).with_suffix(_TRIMMED)
        with suppress(OSError):  # On a full disk, deleting matters more.
            marker.touch()
        older = [each for each in numbered_files(self.path, _TRIMMED) if each < marker]
        for file in (*segments, *older):
            file.unlink(missing_ok=True)


def _delivered(journal: Path) -> int:
    """The first number that no sender is known to have delivered."""
    known = [0]
    with suppress(OSError, ValueError):
        known.append(int((journal / CURSOR).read_bytes()))
    with suppress(OSError):
        known += [int(marker.stem) for marker in numbered_files(journal, _TRIMMED)]
    return max(known)


def _read_from(segment: Path, offset: int) -> bytes:
    try:
        with segment.open("rb") as file:
            file.seek(offset)
            return file.read(min(max(os.fstat(file.fileno()).st_size - offset, 0), _READ_BYTES))
    except FileNotFoundError:  # Another sender has delivered and deleted it.
        return b""


def find_streams(directory: Path) -> list[Path]:
    """The journals in or below ``directory``. A journal comes before its remainder."""
    # Unlike `rglob`, this does not fail on a folder that another sender removes meanwhile.
    return sorted(Path(folder) for folder, _, files in os.walk(directory) if DESCRIPTION in files)
