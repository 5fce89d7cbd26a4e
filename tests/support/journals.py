"""Writes journals by hand, and sends them with `trainmon sync`."""

import json
import time

from typer.testing import CliRunner

from tests.support.reports import new_id
from trainmon.cli import program
from trainmon.listener.delivery.journal.stream import StreamInfo
from trainmon.listener.delivery.journal.writer import Journal


def plain(report, **more):
    """The report as a dict. ``more`` adds fields, which need not exist."""
    return report.model_dump(mode="json") | more


def write_journal(data_dir, reports, payloads=()):
    """Writes a closed journal of ``reports``, which are dicts, and then of ``payloads``."""
    info = StreamInfo(id=new_id(), run=reports[0]["run"], opened=time.time())
    journal = Journal(data_dir / "journals", info, limit=2**30)
    for report in reports:
        journal.append(json.dumps(report).encode())
    for payload in payloads:
        journal.append(payload)
    journal.close()
    return journal


def sync(data_dir, url=None):
    """Runs `trainmon sync` in this process."""
    variables = {"TRAINMON_DIR": str(data_dir), "TRAINMON_URL": url}
    return CliRunner().invoke(program, ["sync"], env=variables)


def journals(data_dir):
    return sorted(data_dir.glob("journals/*"))
