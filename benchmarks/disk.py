"""The disk that a model with 300 parameter tensors takes, at one step a second."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.data import ingest, opening
from benchmarks.figures import Figure, amount
from benchmarks.jobs.scalars import size_on_disk
from trainmon.listener.core.disk import least_stride, stored_bytes
from trainmon.listener.delivery.journal import records
from trainmon.reports.base import Report
from trainmon.reports.batch import Batch
from trainmon.reports.lifecycle import EndReport
from trainmon.reports.packing import unpack
from trainmon.reports.stats import Scalars, StatsReport
from trainmon.settings import Settings
from trainmon.storage.store import Store

DAY, WEEK = 24 * 3600, 7 * 24 * 3600
STRIDE = 10
"""The recorded run has a sample at every tenth step."""
HEARTBEAT = Settings.model_fields["heartbeat"].default
JOURNAL_LIMIT = Settings.model_fields["journal_limit"].default
RUN = "week"


class Recording:
    """A real listener's journal, sorted by how often each part comes."""

    def __init__(self, directory: Path) -> None:
        self.reports: dict[str, list[Report]] = defaultdict(list)
        self.journal_bytes: dict[str, int] = defaultdict(int)
        for segment in sorted(directory.rglob("*.log")):
            for record, _ in records.scan(segment.read_bytes()):
                (report,) = Batch.model_validate_json(
                    b'{"reports":[%b]}' % unpack(record.payload)
                ).reports
                part = _part_of(report)
                self.reports[part].append(report.model_copy(update={"run": RUN}))
                self.journal_bytes[part] += records.OVERHEAD + len(record.payload)
        by_step: dict[int, list[StatsReport]] = defaultdict(list)
        for report in self.reports["samples"]:
            by_step[report.samples[0].step].append(report)
        self.samples = list(by_step.values())
        """The reports of each sample."""
        self.last = [sample for report in self.samples[-1] for sample in report.samples]

    def sample_count(self, steps: int) -> int:
        """How many samples the disk's rule allows. The budget for time can only make them fewer."""
        size = stored_bytes(self.last)
        return sum(step % least_stride(step, size) == 0 for step in range(0, steps, STRIDE))


def _part_of(report: Report) -> str:
    if isinstance(report, StatsReport):
        return "samples" if report.samples else "scalars" if report.scalars else "system"
    return "checks" if report.type in ("audit", "observations") else "rare"


def measure(bench: Bench) -> Iterator[Figure]:
    folder, steps = bench.folder("run"), bench.size(32, 2) * STRIDE
    trained = bench.run("deep:train", "null", folder, blocks=1 if bench.quick else 24, steps=steps)
    recording = Recording(folder)
    if len(recording.samples) != steps // STRIDE:
        raise AssertionError("the journal lacks samples")
    model = f"{trained['tensors']} parameter tensors"
    yield _database(bench, recording, steps, model)
    yield from _journal(recording, steps, model)


def _database(bench: Bench, recording: Recording, steps: int, model: str) -> Figure:
    draw, empty = random.Random(0), _stored(bench, [])
    count, seconds = bench.size(256, 2), bench.size(8192, 20)
    sample = (_stored(bench, _samples(recording, count, draw), 20) - empty) / count
    # A listener that is in no hurry sends a few steps at a time.
    second = (_stored(bench, _seconds(recording, seconds, draw), 30) - empty) / seconds
    checks = (_stored(bench, recording.reports["checks"]) - empty) / len(recording.samples)
    rare = _stored(bench, [r for r in recording.reports["rare"] if r.type != "end"])
    samples, tensors = recording.sample_count(WEEK), sum(len(s.tensors) for s in recording.last)
    parts = {
        "samples": samples * sample,
        "scalars and system figures": WEEK * second,
        # Fingerprints are most of the rare reports, and grow with the logarithm of the steps.
        "the rest": samples * checks + rare * WEEK.bit_length() / steps.bit_length(),
    }
    note = (
        f"extrapolated from {count} samples and {seconds:,} steps; {samples:,} samples of "
        f"{tensors:,} tensors, at {amount(sample / tensors, 'bytes')} each; "
    ) + ", ".join(f"{amount(size / 1e6, 'MB')} for {part}" for part, size in parts.items())
    work = f"Database for a week of {model}, at a step a second"
    return Figure(work, sum(parts.values()) / 1e6, "MB", at_most=1000, note=note)


def _journal(recording: Recording, steps: int, model: str) -> Iterator[Figure]:
    sizes, count = recording.journal_bytes, len(recording.samples)
    plain = sum(len(report.model_dump_json()) for report in recording.reports["samples"]) / count
    note = f"as JSON it takes {amount(plain / 1e3, 'KB')}"
    work = "Journal for one sample of that model"
    yield Figure(work, sizes["samples"] / count / 1e3, "KB", at_most=325, note=note)

    # At a step a second, each step and each heartbeat is a record.
    rest = sizes["rare"] * DAY.bit_length() / steps.bit_length()
    rest += DAY * sizes["scalars"] / len(recording.reports["scalars"])
    rest += DAY / HEARTBEAT * sizes["system"] / len(recording.reports["system"])
    sample, samples = (sizes["samples"] + sizes["checks"]) / count, recording.sample_count(DAY)
    note = (
        f"extrapolated from {steps} steps; {samples:,} samples; "
        f"{amount((rest + DAY / STRIDE * sample) / 1e6, 'MB')} with a sample at every tenth step"
    )
    size = (rest + samples * sample) / 1e6
    yield Figure("Journal for a day offline", size, "MB", at_most=JOURNAL_LIMIT / 1e6, note=note)


def _stored(bench: Bench, reports: Iterable[Report], batch: int = 1000) -> int:
    """The size of a SQLite file with one finished run."""
    directory = bench.folder("data")
    ingest(directory, chain(opening(RUN), reports, [EndReport(run=RUN)]), batch)
    with closing(Store(Settings(dir=directory, db=None).database)) as store:
        while store.upkeep.fold():
            pass
    return size_on_disk(directory)


def _samples(recording: Recording, count: int, draw: random.Random) -> Iterator[Report]:
    """The recorded samples, shuffled, so that neighbours differ as much as distant ones do."""
    order: list[list[StatsReport]] = []
    while len(order) < count:
        order += draw.sample(recording.samples, len(recording.samples))
    for index, reports in enumerate(order[:count]):
        step = 160 * index
        time = reports[0].time + step + draw.random()
        for report in reports:
            samples = [each.model_copy(update={"step": step}) for each in report.samples]
            yield report.model_copy(update={"samples": samples, "time": time, "attempt": "default"})


def _seconds(recording: Recording, count: int, draw: random.Random) -> Iterator[Report]:
    """Steps and heartbeats, each with the values of a recorded one that is drawn at random."""
    tables = [table for report in recording.reports["scalars"] for table in report.scalars]
    time = tables[0].times[0]
    for step in range(count):
        time += draw.gauss(1, 0.1)
        values = {name: column[:1] for name, column in draw.choice(tables).values.items()}
        table = Scalars(steps=[step], times=[time], values=values)
        yield StatsReport(run=RUN, time=time, scalars=[table])
        if step % HEARTBEAT == 0:
            system = draw.choice(recording.reports["system"]).system
            yield StatsReport(run=RUN, time=time, system=system)
