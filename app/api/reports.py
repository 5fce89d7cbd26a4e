"""The routes by which data comes in, and the one for data that this server does not know."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from trainmon.app.http.bodies import RawBody, parse, parse_with, takes
from trainmon.app.http.dependencies import RunId, StoreDep, UserDep, store_of
from trainmon.app.http.intake import Outcome as Stored
from trainmon.app.http.pacing import Pacer
from trainmon.app.http.responses import respond
from trainmon.app.http.users import user_of
from trainmon.reports.base import Model, Name, Number, Path, Step, Time, Worker
from trainmon.reports.batch import AnyReport, Batch, Receipt
from trainmon.reports.lifecycle import EndReport, Outcome
from trainmon.reports.limits import MAX_STEP, RECORD_BYTES
from trainmon.reports.parsing import parse_batch
from trainmon.reports.stats import Scalars, StatsReport
from trainmon.reports.unknown import UnknownReport
from trainmon.storage.store import Store
from trainmon.storage.views import Run, RunChange

router = APIRouter(tags=["ingest"])

# A smaller body is parsed in less time than it takes to hand it to a thread and back.
_SMALL_BODY = 64 << 10

_Checked = Annotated[
    bool,
    Query(
        description="The sender has validated the reports against its own format. A choice of an "
        "enumeration that this server does not know is then kept, and not refused."
    ),
]


class PostedMetrics(Model):
    """Values at one step."""

    metrics: dict[Name, Number]
    step: Step | None = None
    """By default, the step after the worker's last."""
    time: Annotated[Time, Field(default_factory=time.time)]
    worker: Worker = 0
    project: Name | None = None
    name: Name | None = None
    """The run's name."""
    status: Outcome | None = None
    """Ends a run that was created through this route."""


class UnknownQuery(Model):
    type: Path | None = None
    """The kind of report, as its sender named it."""
    worker: Worker = 0
    after: Step = 0
    """The `next` of the page before."""
    limit: Annotated[int, Field(ge=1, le=1000)] = 100


class UnknownPage(Model):
    reports: list[UnknownReport]
    """In the order of their arrival. A page of large reports has fewer than `limit`."""
    next: int | None


@router.post("/reports", response_model=Receipt, openapi_extra=takes(Batch))
async def post_reports(request: Request, body: RawBody, checked: _Checked = False) -> Response:
    """Stores a batch of reports: all of it, or none. The body may be compressed with zstd.

    Fields and kinds that this server does not know are kept, and `runs/{run_id}/unknown` has them.
    """
    read = partial(parse_with, partial(parse_batch, checked=checked), body)
    batch = read() if len(body) < _SMALL_BODY else await run_in_threadpool(read)
    state, user = request.app.state, user_of(request)
    runs = frozenset(report.run for report in batch.reports)
    # A batch with no stream must not be stored twice, so it is in no group that might be retried.
    lane = (runs, str(request.state.token.projects), user) if batch.stream else object()
    storer = partial(_store, store_of(request), state.pacer, user)
    return respond(await state.intake.store(lane, batch, len(body), request.state.ticket, storer))


def _store(store: Store, pacer: Pacer, user: str | None, batches: list[Batch]) -> Sequence[Stored]:
    outcomes = store.ingest_together(batches, user)
    for batch, receipt in zip(batches, outcomes, strict=True):
        if isinstance(receipt, Receipt):
            receipt.keeps_unknown = receipt.unpacks = True
            if batch.stream and batch.reports:
                ended = any(type(report) is EndReport for report in batch.reports)
                receipt.pause = pacer.pause(batch.stream, batch.reports[-1].run, ended=ended)
    return outcomes


@router.post("/runs/{run_id}/metrics", response_model=Run, openapi_extra=takes(PostedMetrics))
def post_metrics(run_id: RunId, store: StoreDep, user: UserDep, body: RawBody) -> Response:
    """Adds values to a run, which is created if it is new."""
    posted = parse(PostedMetrics, body)
    step = posted.step
    if step is None:
        last = store.runs.resume_point(run_id, posted.worker).last_step
        step = 0 if last is None else min(last + 1, MAX_STEP)
    values = {name: [value] for name, value in posted.metrics.items()}
    scalars = [Scalars(steps=[step], times=[posted.time], values=values)]
    stats = StatsReport(run=run_id, worker=posted.worker, time=posted.time, scalars=scalars)
    reports: list[AnyReport] = [stats]
    if posted.status:
        end = EndReport(run=run_id, worker=posted.worker, time=posted.time, status=posted.status)
        reports.append(end)
    if posted.project and store.runs.revisions([run_id]):
        # This comes first, so that nothing is stored if the token may not move the run.
        store.runs.change(run_id, RunChange(project=posted.project))
    store.ingest(Batch(reports=reports), posted.project or "default", user)
    if posted.name:
        store.runs.change(run_id, RunChange(name=posted.name))
    return respond(store.runs.get(run_id))


@router.get("/runs/{run_id}/unknown", response_model=UnknownPage)
def list_unknown(
    run_id: RunId, store: StoreDep, query: Annotated[UnknownQuery, Query()]
) -> Response:
    """The reports whose kind, fields or choices this server does not know, as they were sent."""
    page, size, last = UnknownPage(reports=[], next=None), 0, query.after
    for id, report in store.documents.each(run_id, UnknownReport, query.type, query.worker, last):
        if len(page.reports) == query.limit or size > RECORD_BYTES:
            page.next = last
            break
        page.reports.append(report)
        size, last = size + len(report.model_dump_json()), id
    return respond(page)
