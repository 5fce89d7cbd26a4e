"""The boundary between the user's training and our probes."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from typing import Any

import torch

from trainmon.listener.base.device_gate import gate
from trainmon.listener.core.adapter import Services
from trainmon.listener.pytorch.private import dynamo
from trainmon.listener.pytorch.private.core import is_exporting
from trainmon.listener.pytorch.probe import EVENTS, NO_REST, Context, Probe
from trainmon.listener.tensors.private import dispatch_modes, is_profiling, unobserved

_is_compiling = torch.compiler.is_dynamo_compiling
_compiled = dynamo.thread
_Handler = Callable[..., None]


class Events:
    """Runs our code inside the guard, hides it from the user's dispatch modes, and times it."""

    def __init__(self, services: Services, context: Context) -> None:
        self._guard, self._totals, self._budget = services.guard, services.totals, services.budget
        self._context = context
        self._running: set[int] = set()
        """The threads that are inside a hook of ours."""
        self.muted = False
        self.spent = 0.0
        """Seconds spent in hooks so far."""
        self.review_at = 0.0
        """The iteration at which a resting probe wants to be asked again."""
        self.handlers: dict[str, _Handler | None] = {}
        """For each event, one function that calls all probes that are awake, or None."""
        self.awake: tuple[Probe, ...] = ()
        """The probes that get events now."""
        self.subscribe(())

    def subscribe(self, probes: Sequence[Probe]) -> None:
        self._probes = tuple(probes)
        self._handlers_of: dict[tuple[Probe, ...], dict[str, _Handler | None]] = {}
        # For the probes that ever rest, the iteration until which they do.
        self._rests: dict[Probe, float] = {p: 0 for p in probes if _overrides(p, "rest")}
        self.wake_all()

    def wake_all(self) -> None:
        """Every probe gets every event, until the next ``review``."""
        self._rests, self.review_at = dict.fromkeys(self._rests, 0), 0.0
        self._unrested = self._probes, self._probes
        """The probes that do not rest, and those of them that light iterations keep."""
        self.needs_norms = True
        self._listen(self._probes)

    def review(self) -> None:
        """Decides which probes get the events of the current iteration."""
        now, rests, auditing = self._context.iteration, self._rests, self._context.auditing
        if self._context.sampling:
            self.wake_all()
            return
        due = [p for p in rests if NO_REST < rests[p] <= now or (auditing and p.audits)]
        rests.update({probe: now + probe.rest() for probe in due})
        self.review_at = (
            now + 1 if auditing else min(filter(math.isfinite, rests.values()), default=math.inf)
        )
        awake = tuple(p for p in self._probes if rests.get(p, 0) <= now or (auditing and p.audits))
        self._unrested = awake, tuple(p for p in awake if p.in_light_iterations)
        self.needs_norms = any(p.needs_norms for p in awake)
        self.switch()

    def switch(self) -> None:
        """Call it when ``context.light`` has changed."""
        self._listen(self._unrested[self._context.light and not self._context.auditing])

    def emit(self, name: str, *arguments: Any) -> None:
        """Code that runs at every step calls ``handlers[name]`` itself, to save this call."""
        if handler := self.handlers[name]:
            handler(*arguments)

    def wrap(self, work: Callable[..., Any], *, in_compiled: bool = False) -> Callable[..., Any]:
        """Makes ``work`` a hook for torch to call.

        The hook does nothing inside ``torch.compile`` or ``torch.export``, and inside a forward
        pass that a probe runs itself. With ``in_compiled``, it works while compiled code runs, but
        still not while the compiler does. Its caller must then keep Dynamo from compiling it.
        """

        def hook(*arguments: Any) -> Any:
            if (_compiled.inside and not in_compiled) or _is_compiling() or is_exporting():
                return None
            thread = get_ident()
            if self.muted or gate.capturing or thread in self._running:
                return None
            began = time.perf_counter()
            self._running.add(thread)
            try:
                if is_profiling() or dispatch_modes():
                    with unobserved():
                        return work(*arguments)
                return work(*arguments)
            except Exception as error:
                if not self._guard.absorbs(error):
                    raise
            finally:
                self._running.discard(thread)
                seconds = time.perf_counter() - began
                self.spent += seconds
                self._totals.listener_time += seconds
                if self._context.sampling or self._context.auditing:
                    self._budget.charge(seconds)

        dynamo.never_compile(hook)
        return hook

    def run(self, work: Callable[..., Any], *arguments: Any, keep_modes: bool = False) -> Any:
        """Calls ``work`` from our own code. Returns None if it fails.

        ``keep_modes`` is for probes that push or pop a dispatch mode.
        """
        charged = self._context.sampling or self._context.auditing
        began = time.perf_counter() if charged else None
        thread = get_ident()
        outermost = thread not in self._running
        self._running.add(thread)
        try:
            if is_profiling() or dispatch_modes():
                with unobserved(keep_modes=keep_modes):
                    return work(*arguments)
            return work(*arguments)
        except Exception as error:
            if not self._guard.absorbs(error):
                raise
        finally:
            if outermost:
                self._running.discard(thread)
            if began is not None and outermost:
                self._budget.charge(time.perf_counter() - began)

    def is_running(self) -> bool:
        """Whether this thread is in code of ours, such as a replay."""
        return get_ident() in self._running

    def charge(self, seconds: float) -> None:
        """For time that a probe has cost outside its events."""
        self._totals.listener_time += seconds
        self._budget.charge(seconds)

    def _listen(self, awake: tuple[Probe, ...]) -> None:
        if awake not in self._handlers_of:
            self._handlers_of[awake] = {name: self._handler(awake, name) for name in EVENTS}
        self.awake, self.handlers = awake, self._handlers_of[awake]

    def _handler(self, awake: tuple[Probe, ...], name: str) -> _Handler | None:
        """A lone probe is called directly, so its error ends the hook. Emit events last."""
        found = [getattr(probe, name) for probe in awake if _overrides(probe, name)]
        if len(found) > 1:
            return partial(self._call_each, found)
        return found[0] if found else None

    def _call_each(self, handlers: list[_Handler], *arguments: Any) -> None:
        """One probe's error does not keep the event from the others."""
        for handler in handlers:
            try:
                handler(*arguments)
            except Exception as error:
                if not self._guard.absorbs(error):
                    raise


def _overrides(probe: Probe, name: str) -> bool:
    return getattr(type(probe), name) is not getattr(Probe, name)
