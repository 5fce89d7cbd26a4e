"""Work that is measured in a process of its own, with one tool and nothing else running.

A job takes the tool's name, a new folder and its own arguments, and returns JSON data. Those that
peers run must not import trainmon.
"""

from importlib import import_module
from pathlib import Path

from benchmarks.tools.base import BaseRun, Watch


def open_run(tool: str, folder: Path, watch: Watch | None = None) -> BaseRun:
    return import_module(f"benchmarks.tools.{tool.replace('-', '_')}").Run(folder, watch)
