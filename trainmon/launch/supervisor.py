"""Starts the script's process, and stops it with all its children."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from trainmon.launch import ending
from trainmon.launch.plan import Notes, Plan

_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGINT")
# Once one rank has stopped, the others get this long to do so. They may be stuck in a collective.
_GRACE_SECONDS = 10.0
_SET_CHILD_SUBREAPER = 36


def run(command: list[str], plan: Plan) -> NoReturn:
    """A Python program takes this process's place, so that it gets every signal itself."""
    if os.name == "posix" and _is_python(command[0]):
        os.execvpe(command[0], command, plan.environment())
    # Slurm and MPI hand their ranks open files.
    child = subprocess.Popen(command, env=plan.environment(), close_fds=False)

    def pass_on(number: int, _: object) -> None:
        if not (number == signal.SIGINT and _is_in_foreground()):
            child.send_signal(number)

    for name in _PASSED_ON:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), pass_on)
    code, notes = child.wait(), Notes(plan)
    for line in ending.last_words(notes, failed=code != 0):
        print(f"trainmon: {line}", file=sys.stderr, flush=True)
    notes.remove()
    if code < 0:
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


def check(command: list[str], plan: Plan, *, keep_stdout_free: bool) -> int | None:
    """Returns the script's exit code, or None if it was stopped after its steps."""
    notes, stdout = Notes(plan), sys.stderr if keep_stdout_free else None
    with ending_children():
        child = subprocess.Popen(command, env=plan.environment(), stdout=stdout, close_fds=False)
        deadline = None
        while child.poll() is None:
            if stopped := {note["process"] for note in notes.read("stopped")}:
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
                training = {note["process"] for note in notes.read("run")} - stopped
                if not any(map(psutil.pid_exists, training)) or time.monotonic() > deadline:
                    return None
            time.sleep(0.05)
        return None if notes.read("stopped") else child.returncode


@contextmanager
def ending_children() -> Iterator[None]:
    """They are killed, because a handler of SIGTERM may save a checkpoint over a good one."""
    if sys.platform == "linux":
        # A process whose parent has ended now becomes our child, and so can still be found.
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    earlier = set(psutil.Process().children(recursive=True))
    try:
        yield
    finally:
        killed: set[psutil.Process] = set()
        while left := set(psutil.Process().children(recursive=True)) - earlier - killed:
            # All are suspended first, so that none sees another die and reports that.
            for act in (psutil.Process.suspend, psutil.Process.kill):
                for each in left:
                    with suppress(psutil.Error):
                        act(each)
            psutil.wait_procs(list(left), timeout=_GRACE_SECONDS)
            killed |= left


def _is_python(program: str) -> bool:
    """Whether it is this environment's Python, or one of its scripts, such as torchrun."""
    path = shutil.which(program)
    if path in (None, sys.executable):
        return path is not None
    with suppress(OSError), Path(str(path)).open("rb") as file:
        first = file.readline(1000)
        interpreter = Path(os.fsdecode(first[2:].strip()) if first.startswith(b"#!") else str(path))
        return interpreter.parent == Path(sys.executable).parent and interpreter.samefile(
            sys.executable
        )
    return False


def _is_in_foreground() -> bool:
    """Then the terminal has sent Ctrl-C to the child too."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
