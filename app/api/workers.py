"""A run's workers side by side."""

from fastapi import APIRouter, Response

from trainmon.app.http.dependencies import RunId, StoreDep
from trainmon.app.http.responses import respond
from trainmon.reports.base import Model, Number
from trainmon.reports.metrics import LOSS

router = APIRouter(tags=["runs"])


class WorkerFigures(Model):
    worker: int
    status: str
    last_step: int | None
    step_time: float | None
    phases: dict[str, float]
    """Seconds per phase. These and ``step_time`` are medians of the worker's last 50 steps."""
    loss: Number | None = None
    process_memory: Number | None = None
    process_cpu: Number | None = None


class WorkerTable(Model):
    workers: list[WorkerFigures]


@router.get("/runs/{run_id}/workers/figures", response_model=WorkerTable)
def list_worker_figures(run_id: RunId, store: StoreDep) -> Response:
    workers = [
        {
            "worker": worker,
            "status": status,
            "last_step": last_step,
            "step_time": recent.step_time,
            "phases": recent.phases,
            "loss": recent.last.get(LOSS),
            "process_memory": recent.last.get("process_memory"),
            "process_cpu": recent.last.get("process_cpu"),
        }
        for worker, status, last_step, recent in store.recent.workers(run_id)
    ]
    return respond(WorkerTable.model_validate({"workers": workers}))
