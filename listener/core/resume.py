"""Finds out where an attempt starts, by asking the server and the data directory.

The *resume marker* is a file in the data directory. It holds a worker's last step, so that a resume
also works offline. Its lock shows that an attempt is alive.
"""

import hashlib
import os
import struct
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from trainmon.listener.delivery.journal.lock import Lock
from trainmon.listener.delivery.transport import Transport
from trainmon.reports.batch import ResumePoint
from trainmon.reports.lifecycle import StartReport

# When the latest attempt with steps began, and its last step (or -1). Then the time of the last
# write, which older markers lack.
_STEP, _TIME = struct.Struct("<dq"), struct.Struct("<d")
_SERVER_SECONDS = 2.0
# The earlier attempt may have gone on for this long after the last that we know of it.
_UNSEEN_SECONDS = 2.0


def marker_path(directory: Path, run: str, worker: int) -> Path:
    return directory / "runs" / hashlib.sha256(f"{run} {worker}".encode()).hexdigest()[:32]


class ResumeMarker:
    """One worker's marker. Without a usable disk it does nothing, and the journal reports that."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = Lock(path.with_suffix(".lock"))
        self._file: FileIO | None = None
        self._started = self._offset = 0.0
        self._content = (0.0, -1)
        self.beside = False
        """Another attempt holds the lock."""
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            self.beside = not self._lock.acquire()

    def open(self, started: float, clock_offset: float) -> None:
        """Takes over the file. It keeps the earlier attempt's step until this one has a step."""
        self._started, self._offset = started + clock_offset, clock_offset
        if not self.beside:
            known = _read_marker(self._path)
            if known.started is not None and known.last_step is not None:
                self._content = known.started, known.last_step
            with suppress(OSError):
                self._path.touch()
                self._file = FileIO(self._path, "r+")
            self._save()

    def reached(self) -> int:
        """The loop's last step, which at first is the earlier attempt's. It is -1 without one."""
        return self._content[1]

    @property
    def file(self) -> FileIO | None:
        """For ``delivery/_steady.c``, which writes later steps in the place of the step."""
        return self._file

    def is_at(self, step: int) -> bool:
        """Whether this attempt has reached ``step``, and no later one."""
        return self._content == (self._started, step)

    def reach(self, step: int) -> None:
        if step >= 0 and (self._started, step) != self._content:
            self._content = self._started, step
            self._save()

    def touch(self) -> None:
        """Writes the present time, and leaves the step. Any thread may call it."""
        self._write(b"")

    def close(self) -> None:
        self._save()
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._lock.release()

    def _save(self) -> None:
        self._write(_STEP.pack(*self._content))

    def _write(self, step: bytes) -> None:
        if file := self._file:
            data, place = step + _TIME.pack(time.time() + self._offset), _STEP.size - len(step)
            try:
                if sys.platform == "win32":
                    file.seek(place)
                    file.write(data)
                else:
                    # One system call, because each one hands the GIL to the trainer and back.
                    os.pwrite(file.fileno(), data, place)
            except (OSError, ValueError):
                pass


@dataclass(frozen=True)
class Start:
    """How an attempt begins."""

    report: StartReport
    marker: ResumeMarker
    step: int
    """The step of the first iteration, unless the user gives another."""
    last_step: int | None
    """The step that the earlier attempts have reached, if there are any."""
    may_resume: bool
    reports_loops: bool
    """Whether this attempt's steps may rewind the run."""
    parent_step: int | None = None
    """The step that a fork's parent has reached."""


def find_start(
    report: StartReport, directory: Path, transport: Transport, *, may_resume: bool, rewinds: bool
) -> Start:
    """Completes ``report`` with what is known of earlier attempts, and of a fork's parent.

    It waits two seconds for the server at most. Without ``rewinds``, it will report no loops.
    """
    deadline = time.monotonic() + _SERVER_SECONDS

    def look_up(run: str) -> ResumePoint:
        left = deadline - time.monotonic()
        server = transport.resume_point(run, report.worker, left) if left > 0 else ResumePoint()
        return _latest(server, _read_marker(marker_path(directory, run, report.worker)))

    marker = ResumeMarker(marker_path(directory, report.run, report.worker))
    fork = report.fork_from
    own = look_up(report.run) if may_resume else ResumePoint()
    parent = look_up(fork.run) if fork else ResumePoint()
    now = time.time()
    behind = max(own.time or 0, parent.time or 0, now) - now
    beside = report.beside or marker.beside
    changes = {
        "time": now,
        "beside": beside,
        "clock_offset": behind + min(behind, _UNSEEN_SECONDS),
        "found_earlier": own.time is not None if may_resume and rewinds else None,
        "fork_from": fork and fork.model_copy(update={"found": parent.time is not None}),
    }
    report = report.model_copy(update=changes)
    marker.open(now, report.clock_offset)
    step = (fork.step if fork else 0) if own.last_step is None else own.last_step + 1
    reports_loops = rewinds and not beside
    return Start(report, marker, step, own.last_step, may_resume, reports_loops, parent.last_step)


def _read_marker(path: Path) -> ResumePoint:
    with suppress(OSError, struct.error, ValueError):
        data = path.read_bytes()
        started, step = _STEP.unpack_from(data)
        (written,) = _TIME.unpack_from(data, _STEP.size) if data[_STEP.size :] else (started,)
        if step < 0:
            return ResumePoint(time=written)
        return ResumePoint(last_step=step, started=started, time=written)
    return ResumePoint()


def _latest(server: ResumePoint, marker: ResumePoint) -> ResumePoint:
    """Returns the later of two answers. Of the same attempt, the marker knows more."""
    known = [server]
    if (marker.started or marker.time or 0) > (server.deleted or 0):
        known.insert(0, marker)
    stepped = [each for each in known if each.last_step is not None]
    latest = max(stepped, key=lambda each: each.started or 0, default=ResumePoint())
    times = [time for each in known for time in (each.time, each.started) if time is not None]
    return latest.model_copy(update={"time": max(times, default=None)})
