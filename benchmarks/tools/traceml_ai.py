"""TraceML in its automatic mode. It times each step's phases, and takes no values from the loop."""

import contextlib
import json
import socket
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import torch
import traceml_ai as traceml
from torch import Tensor, nn
from torch.utils.data import DataLoader
from traceml_ai.instrumentation.hooks import optimizer_hooks
from traceml_ai.runtime.lifecycle import get_active_runtime_handle

from benchmarks.processes import free_port, running
from benchmarks.tools.base import BaseRun

_PATCHED = (
    (nn.Module, "__call__"),
    (Tensor, "backward"),
    (torch.autograd, "backward"),
    (Tensor, "to"),
    (DataLoader, "__iter__"),
)
_PHASES = ("forward_time", "backward_time", "optimizer_step", "step_time")


def _functions() -> list[object]:
    return [getattr(owner, name) for owner, name in _PATCHED]


def _install(functions: list[object]) -> None:
    for (owner, name), function in zip(_PATCHED, functions, strict=True):
        setattr(owner, name, function)


class Run(BaseRun):
    def open(self, folder: Path) -> None:
        # It notes the machine's full name, which would ask a name server.
        socket.getfqdn = socket.gethostname
        self.database, self.steps = folder / "run" / "aggregator" / "telemetry", 0
        self.originals, port = _functions(), free_port()
        command = ["traceml", "serve", f"--logs-dir={folder}", "--run-name=run"]
        command += ["--aggregator-bind-host=127.0.0.1", f"--aggregator-port={port}"]
        with contextlib.ExitStack() as stack:
            stack.enter_context(running(command, folder / "aggregator.log"))
            traceml.init(
                mode="auto",
                logs_dir=str(folder),
                session_id="run",
                aggregator_host="127.0.0.1",
                aggregator_port=port,
                connect_timeout_sec=120,
                on_missing_aggregator="raise",
            )
            self.stack = stack.pop_all()

    def around_step(self) -> contextlib.AbstractContextManager[object]:
        return traceml.trace_step(self.watch.model)

    @contextlib.contextmanager
    def absent(self) -> Iterator[None]:
        patches = _functions()
        _install(self.originals)
        optimizer_hooks.reset_optimizer_timing()
        yield
        _install(patches)
        optimizer_hooks.ensure_optimizer_timing_installed()

    def log(self, metrics: dict[str, float], step: int) -> None:
        raise TypeError("TraceML records no metrics")

    def step(self, loss: Tensor, step: int) -> None:
        self.steps += 1

    def samples(self, step: int) -> bool:
        return False

    def close(self) -> None:
        with self.stack:
            get_active_runtime_handle().stop()

    def verify(self) -> None:
        with contextlib.closing(sqlite3.connect(self.database)) as database:
            rows = database.execute("SELECT events_json FROM step_time_samples").fetchall()
        wanted = {f"_traceml_internal:{phase}" for phase in _PHASES}
        whole = sum(wanted <= json.loads(events).keys() for (events,) in rows)
        if whole != self.steps:
            raise AssertionError(f"TraceML has stored the phases of {whole} of {self.steps} steps")
