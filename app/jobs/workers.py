"""Reads the data that the rules across workers need, and applies these rules."""

import math
import time

from trainmon.app.jobs.isolation import isolated
from trainmon.diagnosis.builtin import Member
from trainmon.diagnosis.workers import compare
from trainmon.reports import metrics
from trainmon.reports.incidents import IncidentReport
from trainmon.reports.shards import BATCH_FINGERPRINT, FINGERPRINT
from trainmon.settings import Settings
from trainmon.storage.recent import Recent
from trainmon.storage.store import Store
from trainmon.storage.views import SeriesQuery

_LEAST_PAUSE = 1.0
# After a round, the job pauses this many times as long as the round took.
_REST = 20


def members(store: Store, run: str) -> list[Member]:
    """The workers that take part in the run's latest start."""
    return [
        _filled(store, run, Member(worker, status, last_step), recent)
        for worker, status, last_step, recent in store.recent.workers(run)
    ]


def compare_workers(store: Store, run: str | None = None) -> None:
    """Compares the workers of ``run``, or of all runs, if their data has changed."""
    for due, revision in store.diagnoses.comparisons_due(run).items():
        with isolated("Comparing the workers of", due):
            before = store.diagnoses.last_comparison(due)
            report = compare(due, members(store, due), before, strict=Settings().strict)
            store.diagnoses.replace_comparison(report, revision)


def finish_comparing(store: Store, run: str) -> None:
    """Gives a run that has just ended its final comparison. ``WorkersWatch`` does live runs."""
    if store.diagnoses.comparisons_due(run) and store.runs.get(run).status != "running":
        compare_workers(store, run)


class WorkersWatch:
    """The periodic job that compares workers."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._resume_at = 0.0

    def work(self) -> None:
        began = time.monotonic()
        if began >= self._resume_at:
            compare_workers(self._store)
            now = time.monotonic()
            self._resume_at = now + max(_LEAST_PAUSE, _REST * (now - began))


def _filled(store: Store, run: str, member: Member, recent: Recent) -> Member:
    def first_bad(name: str) -> int | None:
        if name not in recent.non_finite:
            return None
        series = store.series.read(run, SeriesQuery(name=name, worker=member.worker, points=5))
        points = zip(series.steps, series.values, strict=True)
        return next((step for step, value in points if not math.isfinite(value)), None)

    member.fingerprints = recent.finite(FINGERPRINT)
    member.batches = recent.finite(BATCH_FINGERPRINT)
    member.first_timed, member.timed_steps = recent.first_timed, recent.timed_steps
    member.step_time, member.phases = recent.step_time, recent.phases
    member.first_bad_loss = first_bad(metrics.LOSS)
    member.first_bad_gradient = first_bad(metrics.GRADIENT_NORM)
    if member.first_bad_gradient is not None:
        incident = store.documents.latest(run, IncidentReport, worker=member.worker)
        member.found_origin = bool(incident and incident.origin.op)
    return member
