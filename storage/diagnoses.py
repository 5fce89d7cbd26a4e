"""Stores and reads a run's findings."""

from collections.abc import Callable, Sequence
from itertools import chain, groupby

from sqlalchemy import Connection, select, update

from trainmon.reports.findings import (
    CRASHED,
    DiagnosisReport,
    Finding,
    can_judge,
    missing_main_checks,
)
from trainmon.reports.workers import WorkersReport
from trainmon.storage.alerts import queue_alert
from trainmon.storage.attempts.rows import (
    AttemptRow,
    by_worker,
    continued,
    current,
    leading,
    load_attempts,
    look_at_attempts,
    save_attempt,
    settle_run,
    status_of,
    taking_part,
)
from trainmon.storage.attempts.timeline import Timeline
from trainmon.storage.database import Database
from trainmon.storage.documents import add_document, load_diagnoses, load_documents
from trainmon.storage.errors import NotFoundError
from trainmon.storage.lookup import run_key
from trainmon.storage.schema import runs
from trainmon.storage.scope import visible
from trainmon.storage.views import Diagnosis, Health, StoredFinding

_Judgement = DiagnosisReport | WorkersReport


def add_diagnosis(connection: Connection, attempt: AttemptRow, report: DiagnosisReport) -> None:
    """Replaces the attempt's diagnosis and sets its health. The caller saves the attempt."""
    add_document(connection, attempt.run, report)
    attempt.health = _health([report])
    _alert(connection, attempt, report)


def update_health(connection: Connection, own: list[AttemptRow]) -> None:
    """Given one worker's attempts, sets each earlier one's health by its findings that stand."""
    own = sorted(own, key=lambda attempt: attempt.order)
    if earlier := continued(own):
        reports = load_documents(connection, own[0].run, DiagnosisReport, own[0].worker)
        standing = _earlier_findings(own, reports)
        for attempt in earlier:
            health = _health([report for report in standing if report.attempt == attempt.id])
            if health != attempt.health:
                attempt.health = health
                save_attempt(connection, attempt)


def _earlier_findings(
    own: list[AttemptRow], reports: list[DiagnosisReport]
) -> list[DiagnosisReport]:
    """Returns what a worker's earlier attempts found before the step at which they were resumed."""
    by_attempt = {report.attempt: report for report in reports if report.worker == own[0].worker}
    latest = by_attempt.get(leading(own).id)
    if latest and latest.replay:
        return []  # The server made this diagnosis from all the data that is shown.
    cuts = {segment.attempt.key: segment.cut for segment in Timeline(own).segments}
    told = {finding.id for finding in latest.findings} if latest else set()
    cleared = set(latest.checked) - {each.code for each in latest.findings} if latest else set()
    standing = []
    for attempt in reversed(continued(own)):
        if report := by_attempt.get(attempt.id):
            cut = cuts.get(attempt.key)
            findings = [
                finding.model_copy(update={"passed": finding.passed or finding.code in cleared})
                for finding in report.findings
                if finding.id not in told and (cut is None or finding.step < cut)
            ]
            told |= {finding.id for finding in findings}
            only_findings = {"findings": findings, "checked": [], "unchecked": {}}
            standing.append(report.model_copy(update=only_findings))
    return standing


def _alert(connection: Connection, attempt: AttemptRow, report: _Judgement) -> None:
    """Queues an alert for each error that is not a symptom of another error."""
    errors = {finding.id: finding for finding in report.findings if finding.severity == "error"}
    for finding in errors.values():
        if finding.caused_by not in errors:
            queue_alert(connection, attempt, "finding", finding)


def combine(reports: Sequence[_Judgement]) -> Diagnosis:
    """Merges the diagnoses of several workers or attempts."""
    checked, unchecked = _checks(reports)
    # Replicas have the same problems. Report each once, for the first worker that has it.
    firsts: dict[tuple[str, str | None], int] = {}
    found = [(report, finding) for report in reports for finding in report.findings]
    # A NaN is the exception. It spreads to all ranks, but only the rank where it began knows the op
    # and the line.
    sources = {one.rank for _, one in found if one.code == "non_finite"}
    origins: list[StoredFinding] = []
    others: list[StoredFinding] = []
    for report, one in found:
        is_first = firsts.setdefault((one.id, one.layer), report.worker) == report.worker
        is_origin = one.code == "non_finite" and (one.rank is not None or report.worker in sources)
        if is_origin or is_first:
            stored = StoredFinding(**dict(one), worker=report.worker, attempt=report.attempt)
            (origins if is_origin else others).append(stored)
    own = [report for report in reports if type(report) is DiagnosisReport]
    return Diagnosis(
        health=_health(reports, (checked, unchecked)),
        findings=origins + others,
        checked=checked,
        unchecked=unchecked,
        missing=missing_main_checks(unchecked),
        loss=next(filter(None, (report.loss for report in own)), None),
        validation_loss=next(filter(None, (report.validation_loss for report in own)), None),
    )


def _checks(reports: Sequence[_Judgement]) -> tuple[list[str], dict[str, str]]:
    """The codes that any report has checked, and the others with their reasons."""
    # Replicas mostly agree, and a comparison is quicker than a merge.
    lists = (own for own, _ in groupby(report.checked for report in reports))
    checked = dict.fromkeys(chain.from_iterable(lists))
    reasons: dict[str, str] = {}
    for own, _ in groupby(report.unchecked for report in reversed(reports)):
        reasons |= own
    return list(checked), {code: reason for code, reason in reasons.items() if code not in checked}


def _health(
    reports: Sequence[_Judgement], checks: tuple[list[str], dict[str, str]] | None = None
) -> Health:
    severities = {finding.severity for report in reports for finding in report.findings}
    if "error" in severities:
        return "error"
    if "warning" in severities:
        return "warning"
    return "healthy" if can_judge(*(checks or _checks(reports))) else "unchecked"


class DiagnosisStore:
    """Thread-safe. Raises ``NotFoundError`` for an unknown run."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, run: str) -> Diagnosis:
        with self._database.read() as connection:
            key = run_key(connection, run)
            attempts = look_at_attempts(connection, key)
            stored = load_diagnoses(connection, key)
            across = _workers_report(connection, attempts)
        resumed = {worker: own for worker, own in by_worker(attempts).items() if len(own) > 1}
        ended = {(each.worker, each.id) for own in resumed.values() for each in own}
        ended -= {(each.worker, each.id) for each in current(chain(*resumed.values()))}
        reports: list[_Judgement] = [
            one for one in stored if not ended or (one.worker, one.attempt) not in ended
        ]
        of_resumed: dict[int, list[DiagnosisReport]] = {worker: [] for worker in resumed}
        for one in stored if resumed else ():
            of_resumed.get(one.worker, []).append(one)
        for worker, own in resumed.items():
            reports += _earlier_findings(own, of_resumed[worker])
        reports.sort(key=lambda report: report.worker)
        if across:
            # An error across workers names the rank at fault, so it goes first. A straggler goes
            # last.
            reports.insert(0 if _health([across]) == "error" else len(reports), across)
        diagnosis = combine(reports)
        if diagnosis.health == "healthy" and status_of(attempts) in CRASHED:
            diagnosis.health = "unchecked"
        return diagnosis

    def self_diagnosed(self, run: str) -> set[int]:
        """The workers whose latest diagnosis is their own, and not the server's."""
        with self._database.read() as connection:
            stored = load_diagnoses(connection, run_key(connection, run))
        latest = {report.worker: report for report in sorted(stored, key=lambda each: each.time)}
        return {worker for worker, report in latest.items() if report.replay is None}

    def replace(
        self, report: DiagnosisReport, unless: Callable[[DiagnosisReport], bool] = lambda _: False
    ) -> None:
        """Makes ``report`` the diagnosis of its worker's leading attempt.

        If ``unless`` returns True for the stored diagnosis, that one is kept. This call does not
        count as a heartbeat.
        """
        with self._database.write() as connection:
            self._database.lock(connection, "run", report.run)
            attempts = load_attempts(connection, run_key(connection, report.run))
            own = by_worker(attempts).get(report.worker)
            if own is None:
                raise NotFoundError(f"run {report.run} has no worker {report.worker}")
            attempt = leading(own)
            stored = load_documents(connection, attempt.run, DiagnosisReport, report.worker)
            if any(one.attempt == attempt.id and unless(one) for one in stored):
                return
            add_diagnosis(connection, attempt, report.model_copy(update={"attempt": attempt.id}))
            save_attempt(connection, attempt)
            update_health(connection, own)
            settle_run(connection, attempts)

    def comparisons_due(self, run: str | None = None) -> dict[str, int]:
        """Returns the revision of each run whose workers must be compared again because it has
        changed. With ``run``, only that run is considered.
        """
        due = select(runs.c.id, runs.c.revision).where(
            runs.c.workers > 1, runs.c.judged != runs.c.revision
        )
        with self._database.read() as connection:
            due = due.where(visible(connection))
            return dict(connection.execute(due.where(runs.c.id == run) if run else due).all())

    def last_comparison(self, run: str) -> list[Finding]:
        """What the last comparison of the workers found."""
        with self._database.read() as connection:
            attempts = look_at_attempts(connection, run_key(connection, run))
            report = _workers_report(connection, attempts)
        return report.findings if report else []

    def replace_comparison(self, report: WorkersReport, revision: int) -> None:
        """Stores a comparison of the workers, made at ``revision``."""
        with self._database.write() as connection:
            self._database.lock(connection, "run", report.run)
            key = run_key(connection, report.run)
            attempts = look_at_attempts(connection, key)
            first, before = taking_part(attempts)[0], _workers_report(connection, attempts)
            health = _health([report])
            judged = update(runs).where(runs.c.key == key)
            connection.execute(judged.values(judged=revision, fleet_health=health))
            if not before or (before.findings, before.checked) != (report.findings, report.checked):
                filed = report.model_copy(update={"worker": first.worker, "attempt": first.id})
                add_document(connection, key, filed)
                _alert(connection, first, report)
                settle_run(connection, load_attempts(connection, key))


def _workers_report(connection: Connection, attempts: list[AttemptRow]) -> WorkersReport | None:
    if not (reports := load_documents(connection, attempts[0].run, WorkersReport)):
        return None
    first = taking_part(attempts)[0]
    return next((r for r in reports if (r.worker, r.attempt) == (first.worker, first.id)), None)
