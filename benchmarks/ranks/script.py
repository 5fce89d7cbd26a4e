"""What a rank reports and when: a real rank's journal, with its last part repeated."""

import json
import subprocess
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.processes import free_port
from tests.support.server import environment
from trainmon.listener.delivery.journal.stream import Stream, find_streams
from trainmon.reports.metrics import LOSS
from trainmon.reports.packing import unpack
from trainmon.reports.shards import BATCH_FINGERPRINT

RATE = 4
"""Steps a second."""
RUN, WORKER, OWN_LOSS = b'"<run>"', b'"<worker>"', b'"<loss>"'
"""What a sender puts its own values in place of."""

Report = dict[str, Any]


@dataclass
class Entry:
    time: float
    payload: bytes
    step: int | None
    """The step of its loss, if it has one."""


def record(folder: Path, steps: int) -> list[list[Report]]:
    """Trains on two ranks with no server, and returns the reports in the journal of each."""
    launcher = ["torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", *launcher, Path(__file__).with_name("job.py"), steps, RATE]
    subprocess.run(
        list(map(str, command)), env=environment(folder), check=True, capture_output=True
    )
    journals = (Stream.open(path).read(2**30, 2**30) for path in find_streams(folder))
    reports = ([json.loads(unpack(each.payload)) for each in records] for records in journals)
    return sorted(reports, key=lambda own: own[0]["worker"])


def extend(reports: list[Report], period: int, began: float, seconds: float) -> list[Entry]:
    """Makes a job that starts at ``began``. It repeats the last ``period`` steps of ``reports``."""
    stepped = [report["time"] for report in reports if _loss_step(report) is not None]
    opening = [report for report in reports if report["time"] <= stepped[-1]]
    repeated = [report for report in opening if report["time"] > stepped[-1 - period]]
    shift = began - reports[0]["time"]
    entries = [_entry(report, shift, 0) for report in opening]
    for turn in count(1):
        if entries[-1].time > began + seconds:
            break
        entries += [_entry(each, shift + turn * period / RATE, turn * period) for each in repeated]
    entries = [entry for entry in entries if entry.time <= began + seconds]
    entries.append(_entry(reports[-1], began + seconds - reports[-1]["time"], 0))
    return sorted(entries, key=lambda entry: entry.time)


def _loss_step(report: Report) -> int | None:
    tables = report.get("scalars", ())
    return next((table["steps"][0] for table in tables if LOSS in table["values"]), None)


def _entry(original: Report, seconds: float, steps: int) -> Entry:
    report = json.loads(json.dumps(original))
    report |= {"run": "<run>", "worker": "<worker>", "time": report["time"] + seconds}
    for part in (report, *report.get("samples", ())):
        if "step" in part:
            part["step"] += steps
    for table in report.get("scalars", ()):
        table["steps"] = [step + steps for step in table["steps"]]
        table["times"] = [time + seconds for time in table["times"]]
        for name, own in ((LOSS, "<loss>"), (BATCH_FINGERPRINT, "<worker>")):
            if name in table["values"]:
                table["values"][name] = [own] * len(table["steps"])
    payload = json.dumps(report, separators=(",", ":")).encode()
    return Entry(report["time"], payload, _loss_step(report))
