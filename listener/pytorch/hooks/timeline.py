"""Divides an iteration's time among its phases."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from trainmon.listener.core.adapter import Services
from trainmon.listener.pytorch.hooks.device_times import AFTER_DATA, DeviceTimes
from trainmon.listener.pytorch.hooks.events import Events
from trainmon.listener.pytorch.probe import Context
from trainmon.reports import metrics

DATA, VALIDATION = metrics.DATA_TIME, metrics.VALIDATION_TIME
FORWARD, BACKWARD, OPTIMIZER = metrics.FORWARD_TIME, metrics.BACKWARD_TIME, metrics.OPTIMIZER_TIME

_ALWAYS_TIMED = DATA, VALIDATION
# MPS has timing events too, but reading them can hang.
_WITH_EVENTS = ("cuda",)
_UNTIMED = (
    "Phase times, and the time spent waiting for data, cannot be taken on this device without "
    'waiting for it. ExecutorConfiguration(execution_mode="auto") takes them on sampled steps.'
)


class Timeline:
    """Phases are timed by the clock of the device that holds the first parameter.

    The host only queues a device's work. The host's own clock would count that work in whichever
    phase next waits for the device.
    """

    def __init__(self, services: Services, context: Context, events: Events) -> None:
        """The time that ``events`` spends in hooks is left out."""
        self._services, self._context, self._events = services, context, events
        self._wanted, self._all_wanted = context.updates.timing, context.executor.gather_timings
        self.wait: Callable[[], None] | None = None
        """Waits for the device, where times are to be exact."""
        # These three are by the host's clock.
        self._phases: dict[str, float] = {}
        self._phase: str | None = None
        self._since = time.perf_counter()
        self._device: torch.device | None = None
        self._on_device: DeviceTimes | None = None

    def restart(self) -> None:
        # The model may be moved at any time.
        first = next(iter(self._context.parameters.values()), None)
        device = None if first is None or first.is_cpu else first.device
        if device != self._device:
            self._follow(device)
        elif self._on_device:
            self._on_device.restart()
        self._phases, self._phase = {}, None
        self._since = time.perf_counter() - self._events.spent

    def enter(self, phase: str | None) -> None:
        """Ends the current phase and begins ``phase``. None is the user's own code."""
        if self._context.light:
            return
        if self._on_device:
            self._on_device.enter(phase)
        now = time.perf_counter() - self._events.spent
        if self.wait:
            self.wait()
            waited = time.perf_counter() - self._events.spent - now
            # The wait is the device's time, so undo the hook's counting it as ours.
            self._events.spent -= waited
            now += waited
        if ended := self._phase or (DATA if phase in AFTER_DATA else None):
            seconds = now - self._since if now > self._since else 0.0
            self._phases[ended] = self._phases.get(ended, 0.0) + seconds
        self._phase, self._since = phase, now

    def aside(self) -> AbstractContextManager[None]:
        """Surrounds work that we queue. Its time on the device counts against the sampling
        budget, and in no phase."""
        return self._on_device.aside() if self._on_device else nullcontext()

    def finish(self, *, saw_forward: bool) -> None:
        """Records the iteration's phases, as the device saw them."""
        if self._context.light:
            if self._on_device:
                self._on_device.enter(None)  # The step's time is still the device's.
        elif self._phase or self._on_device or self.wait:
            self.enter(None)
        if not self._wanted:
            return
        phases = self._phases
        if not saw_forward:
            phases.pop(DATA, None)
        if not self._all_wanted:
            phases = {name: phases[name] for name in phases if name in _ALWAYS_TIMED}
        if self._on_device:
            for name, seconds in self._on_device.finish(phases).items():
                self._context.channel.record(name, seconds)
        elif self._device is None or self.wait:
            self._services.iteration.values.update(phases)
        elif self._context.executor.execution_mode == "sequential":
            self._context.channel.notice("timing", _UNTIMED)

    def _follow(self, device: torch.device | None) -> None:
        self._device, self._on_device = device, None
        self._services.totals.on_mps = device is not None and device.type == "mps"
        if device is not None and device.type in _WITH_EVENTS:
            self._on_device = DeviceTimes(device, self._services.budget.charge_device)
