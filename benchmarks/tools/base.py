"""What the jobs ask of a tool."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import httpx

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor, nn
    from torch.optim import Optimizer

SERIES = "loss"
CHART_POINTS = 1000


@dataclass
class Watch:
    """A model whose weights and gradients are to be recorded."""

    model: nn.Module
    optimizer: Optimizer
    every: int
    defaults: bool
    """If true, trainmon ignores ``every`` and runs with its default settings."""
    planted: float = 0.0
    """Seconds a step, for the monitor whose cost is known."""
    compiled: bool = True
    """Whether trainmon may use its compiled pass, which needs a C compiler to install."""


class BaseRun(ABC):
    """An open run that keeps its files in ``folder``."""

    def __init__(self, folder: Path, watch: Watch | None = None) -> None:
        self.watch = watch
        self.open(folder)

    @abstractmethod
    def open(self, folder: Path) -> None: ...

    @abstractmethod
    def log(self, metrics: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Returns once everything is stored."""

    def fill(self, values: list[float]) -> None:
        """Stores ``SERIES`` in the fastest way, for a later chart."""
        for step, value in enumerate(values):
            self.log({SERIES: value}, step)

    def spend_allowance(self) -> None:  # noqa: B027
        """Ends any opening period in which the tool allows itself to cost more."""

    around_step = nullcontext
    """Gives the context in which a whole training iteration of the watched model runs."""

    def absent(self) -> AbstractContextManager[object]:
        """Surrounds the unwatched twin's turn. A tool that patches torch undoes that meanwhile."""
        return nullcontext()

    def verify(self) -> None:  # noqa: B027
        """After ``close``, raises if the tool has not stored what it should have."""

    def own_seconds(self) -> float:
        """The tool's own count of its time in the training thread, if it keeps one."""
        return 0.0

    def samples(self, step: int) -> bool:
        """Whether tensors are recorded in ``step``, which comes next."""
        return step % self.watch.every == 0

    def histograms(self, arrays: dict[str, NDArray], step: int) -> None:
        """Called by ``step``. MLflow has no histograms, so jobs that need them leave it out."""
        raise TypeError(f"{type(self).__module__} records no histograms")

    def step(self, loss: Tensor, step: int) -> None:
        """Ends a training iteration of the watched model."""
        self.log({SERIES: loss.item()}, step)
        if self.samples(step):
            arrays = {}
            for name, parameter in self.watch.model.named_parameters():
                arrays[f"weights/{name}"] = parameter.detach().numpy()
                arrays[f"gradients/{name}"] = parameter.grad.numpy()
            self.histograms(arrays, step)


class BaseViewer(ABC):
    """A peer's server, over a folder that holds one run with the series ``SERIES``."""

    @abstractmethod
    def command(self, folder: Path, port: int) -> list[str]:
        """Starts the server on loopback."""

    @abstractmethod
    def request(self, client: httpx.Client) -> httpx.Request:
        """What the peer's own dashboard asks for to draw a chart of ``CHART_POINTS``."""

    @abstractmethod
    def points(self, response: httpx.Response) -> dict[int, float]:
        """The values in the answer, by step."""
