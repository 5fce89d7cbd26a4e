"""What a check works with: a device, listeners, and the server that they report to."""

import math
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainmon.listener.configuration import StatsUpdateConfiguration
from trainmon.listener.delivery.transport import api_client
from trainmon.listener.listener import StatsListener
from trainmon.selftest.backends import Backend
from trainmon.selftest.outcomes import require
from trainmon.selftest.report import Figures

STEPS, SAMPLED = 12, [0, 5, 10]
# The stride is fixed. A GPU's first steps load its kernels, and could spend the budget for samples.
_UPDATES = StatsUpdateConfiguration(reporting_frequency=SAMPLED[1])
FLUSH_SECONDS = 60


class Lab:
    def __init__(self, backend: Backend, url: str, deadline: float = math.inf) -> None:
        self.backend, self.device, self.url = backend, backend.device, url
        self.deadline = deadline
        """The ``time.time`` at which the check is taken to hang."""
        self.figures: Figures = {}

    @contextmanager
    def watch(
        self, model: nn.Module, optimizer: Optimizer | None, **options: Any
    ) -> Iterator[StatsListener]:
        """Afterwards the server has the whole run. It is a failure if anything was dropped."""
        options = {"updates": _UPDATES, "run_id": secrets.token_hex(6), **options}
        with StatsListener(model, optimizer, url=self.url, **options) as listener:
            yield listener
            require(listener.flush(FLUSH_SECONDS), "The run has not reached the server.")
        self.ending(listener.run_id)
        for worker in self.get(listener.run_id, "workers")["workers"]:
            for attempt in worker["attempts"]:
                require(not attempt["dropped"], f"The listener dropped {attempt['dropped']}.")

    def get(self, run: str, route: str, **query: Any) -> Any:
        with api_client(self.url, None) as client:
            answer = client.get(f"runs/{run}/{route}".rstrip("/"), params=query)
        return answer.raise_for_status().json()

    def ending(self, run: str) -> str:
        """Waits for the run's end to reach the server, and returns its status."""
        deadline = time.monotonic() + FLUSH_SECONDS
        while (status := self.get(run, "")["status"]) == "running":
            require(time.monotonic() < deadline, "The run's end has not reached the server.")
            time.sleep(0.05)
        return str(status)

    def series(self, run: str, name: str) -> dict[int, float]:
        """A metric's values by step. It is empty if the run has no such metric."""
        if name not in (metric["name"] for metric in self.get(run, "metrics")["metrics"]):
            return {}
        found = self.get(run, "series", name=name)
        return dict(zip(found["steps"], map(float, found["values"]), strict=True))

    def history(self, run: str, kind: str, name: str) -> dict[int, dict[str, Any]]:
        """A tensor's basic statistics by step."""
        found = self.get(run, "tensors", kind=kind, name=name)
        found.pop("extra", None)
        return {s: {key: found[key][at] for key in found} for at, s in enumerate(found["steps"])}

    def note_error(self, error: float) -> None:
        """Keeps the largest relative error among the figures."""
        largest = max(float(self.figures.get("largest_error") or 0), error)
        self.figures["largest_error"] = float(f"{largest:.2g}")
