"""Diagnoses stored runs that came without a diagnosis, and any run again with other thresholds."""

import time
from functools import partial

from trainmon.app.jobs.isolation import isolated
from trainmon.diagnosis import CODES, Diagnoser, DiagnosisConfiguration, RuleSet
from trainmon.diagnosis.carry_over import carry_over, codes_in
from trainmon.diagnosis.diagnoser import DOCUMENTS
from trainmon.diagnosis.names import preference
from trainmon.reports.findings import Basis, DiagnosisReport
from trainmon.reports.initialization import StatsInitializationReport
from trainmon.settings import Settings
from trainmon.storage.store import Store
from trainmon.storage.views import RunPage, RunQuery

# A longer series is thinned to this many points, so that a diagnosis takes seconds at most.
_MOST_POINTS = 50_000
_RUNS_A_ROUND = 20
_LEAST_PAUSE = 2.0
# After a round, the backlog pauses this many times as long as the round took.
_REST = 20


def diagnose(
    store: Store, run: str, worker: int, configuration: DiagnosisConfiguration
) -> DiagnosisReport:
    """Feeds a worker's stored data to the built-in rules. It stores nothing."""
    basis = Basis(
        points=_points(store, run, worker), configuration=configuration.model_dump(mode="json")
    )
    diagnoser = Diagnoser(configuration, RuleSet(strict=Settings().strict))
    listed = store.series.list(run, worker=worker, limit=2**30).metrics
    # A loss with one value is usually a summary, such as Trainer's `train_loss`.
    listed = sorted(listed, key=lambda metric: (metric.count < 2, preference(metric.name)))
    diagnoser.foresee([metric.name for metric in listed])
    diagnoser.expect_resumes(_resumes(store, run, worker))
    for report in store.history(run, worker, DOCUMENTS, diagnoser.reads, _MOST_POINTS):
        diagnoser.feed(report)
        time.sleep(0)  # Lets the threads that answer requests run.
    diagnoser.finish()
    new = DiagnosisReport(
        run=run,
        worker=worker,
        findings=diagnoser.findings,
        checked=diagnoser.checked,
        unchecked=diagnoser.unchecked,
        loss=diagnoser.loss,
        validation_loss=diagnoser.validation_loss,
        replay=basis,
    )
    before = store.documents.latest(run, DiagnosisReport, worker=worker)
    return carry_over(before, new, configuration) if before else new


def _resumes(store: Store, run: str, worker: int) -> list[int]:
    """The steps at which a later attempt's loop, or a fork's, took over."""
    own = [state for state in store.runs.workers(run) if state.worker == worker]
    starts = [each.first_step for state in own for each in state.attempts if not each.beside]
    steps = [step for step in starts if step is not None]
    shown = [step for at, step in enumerate(steps) if all(step < end for end in steps[at + 1 :])]
    return shown if store.runs.get(run).forked_from else shown[1:]


def known_codes(store: Store, run: str) -> set[str]:
    """The built-in codes, and the codes of the rules that the run's trainers had."""
    workers = [state.worker for state in store.runs.workers(run)]
    stored = [store.documents.latest(run, DiagnosisReport, worker=worker) for worker in workers]
    return {*CODES, *(code for report in stored if report for code in codes_in(report))}


def catch_up(store: Store, run: str) -> None:
    """Diagnoses all data of each worker that sends no diagnosis of its own."""
    own = store.diagnoses.self_diagnosed(run)
    if len(own) == store.runs.count_workers(run):
        return
    for state in store.runs.workers(run):
        if (worker := state.worker) in own:
            continue
        before = store.documents.latest(run, DiagnosisReport, worker=worker)
        if before and before.replay is None:
            continue
        if before and before.replay:
            if before.replay.points == _points(store, run, worker):
                continue
            configuration = DiagnosisConfiguration.model_validate(before.replay.configuration)
        elif state.status == "running" and store.documents.list(
            run, StatsInitializationReport, worker=worker
        ):
            continue  # This is a listener, and its first diagnosis will come soon.
        else:
            configuration = DiagnosisConfiguration()
        report = diagnose(store, run, worker, configuration)
        store.diagnoses.replace(report, unless=partial(_overtakes, before, report))


def _overtakes(
    before: DiagnosisReport | None, new: DiagnosisReport, stored: DiagnosisReport
) -> bool:
    """Whether ``stored`` arrived while ``new`` was being made, and should be kept instead.

    It is kept if it is the worker's own, if it has other thresholds, or if it covers more data.
    """
    assert new.replay
    return stored != before and (
        stored.replay is None
        or stored.replay.configuration != new.replay.configuration
        or stored.replay.points > new.replay.points
    )


def _points(store: Store, run: str, worker: int) -> int:
    listed = store.series.list(run, worker=worker, limit=2**30).metrics
    return sum(metric.count + metric.superseded for metric in listed)


class Backlog:
    """Diagnoses runs in the background, so that the run list and the webhook need no visitor."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._revision = -1
        self._seen: dict[str, int] = {}
        """The revision that each run had in the last round."""
        self._cursor: str | None = None
        self._resume_at = 0.0

    def work(self) -> None:
        """Does one round: the runs that changed last, and the next page of unchecked runs."""
        began, revision = time.monotonic(), self._store.runs.revision()
        if began < self._resume_at or (revision == self._revision and self._cursor is None):
            return
        latest = self._store.runs.list(RunQuery(sort="-updated", limit=_RUNS_A_ROUND))
        unchecked = self._store.runs.list(
            RunQuery(health="unchecked", limit=_RUNS_A_ROUND, cursor=self._cursor)
        )
        seen = {run.id: run.revision for run in latest.runs + unchecked.runs}
        for run, run_revision in seen.items():
            if self._seen.get(run) != run_revision:
                with isolated("Diagnosing", run):
                    catch_up(self._store, run)
        self._revision, self._seen, self._cursor = revision, seen, self._after(unchecked)
        now = time.monotonic()
        self._resume_at = now + max(_LEAST_PAUSE, _REST * (now - began))

    def _after(self, page: RunPage) -> str | None:
        """A cursor is an offset, and the runs that were just judged have left the list."""
        if page.next is None:
            return None
        query = RunQuery(id=[run.id for run in page.runs], health="unchecked")
        judged = len(page.runs) - len(self._store.runs.list(query).runs)
        return str(int(page.next) - judged)
