"""Starts a server that lives as long as a command needs it."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def own_server(port: int) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Yields the URL and the process of a new server for the data directory."""
    command = [sys.executable, "-m", "trainmon", "serve", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        try:
            if not (ready := process.stdout.readline()):
                raise ChildProcessError("the server did not start")
            yield ready.split()[-1], process
        finally:
            process.terminate()
