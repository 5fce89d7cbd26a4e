"""Two models that train in turns, one of them watched.

The benchmarks also load this file where trainmon is not installed, so it imports only torch.
"""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

BLOCK = 10
"""Steps that a twin takes before it is the other's turn."""
wall_time = time.perf_counter


class StoppableClock:
    """Replaces ``time.perf_counter``, and is paused while the other twin trains.

    Otherwise a monitor would see the twin's turn as a slow step of its own run, and a budget that
    is a share of the run's time would double.
    """

    def __init__(self) -> None:
        self._stopped_at: float | None = None
        self._skipped = 0.0

    def now(self) -> float:
        return self._stopped_at or wall_time() - self._skipped

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self._stopped_at = stopped_at = self.now()
        try:
            yield
        finally:
            self._skipped, self._stopped_at = wall_time() - stopped_at, None


class Twin:
    def __init__(self, model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> None:
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
        self.batches = batches
        self.on_step: Callable[[Tensor, int], None] | None = None
        """Gets the loss and the step's number, after the update."""
        self.around_step: Callable[[], AbstractContextManager[object]] = nullcontext
        self.steps = 0

    def sibling(self) -> "Twin":
        """A twin whose own Parameter objects share this one's storage and optimizer state.

        Twins with separate memory differ in speed by several percent, even when neither is watched.
        """
        aliases = {id(own): nn.Parameter(own.detach()) for own in self.model.parameters()}
        twin = Twin(copy.deepcopy(self.model, dict(aliases)), self.batches)
        for own, state in self.optimizer.state.items():
            twin.optimizer.state[aliases[id(own)]] = state
        return twin

    def train(self, steps: int = BLOCK, wait: Callable[[], None] | None = None) -> float:
        """The seconds that a step takes. ``wait`` returns when the device has finished."""
        start = wall_time()
        for _ in range(steps):
            inputs, targets = self.batches[self.steps % len(self.batches)]
            with self.around_step():
                flat = targets.flatten()
                loss = nn.functional.cross_entropy(self.model(inputs).flatten(0, -2), flat)
                loss.backward()
                self.optimizer.step()
                if self.on_step:
                    self.on_step(loss, self.steps)
                # Last, so that an idle twin holds no gradients and both allocate the same memory.
                self.optimizer.zero_grad()
            self.steps += 1
        if wait:
            wait()
        return (wall_time() - start) / steps
