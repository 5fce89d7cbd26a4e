"""Notices optimizer steps, and records the learning rates and the gradient norm of each."""

import math
from collections.abc import Callable
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from trainmon.listener.base.deferred import Deferred
from trainmon.listener.core.iteration import Iteration
from trainmon.listener.pytorch.description import learning_rate_metric
from trainmon.listener.pytorch.hooks import timeline
from trainmon.listener.pytorch.hooks.events import Events
from trainmon.listener.pytorch.hooks.seen import Seen
from trainmon.listener.pytorch.hooks.shortcut import Shortcut
from trainmon.listener.pytorch.hooks.skips import SkipWatcher
from trainmon.listener.pytorch.parameters import Members, ParameterRegistry
from trainmon.listener.pytorch.private import core, dynamo
from trainmon.listener.pytorch.probe import Context, Update
from trainmon.listener.tensors.measure import fetch, gradient_norms, on_host
from trainmon.reports import metrics

_gradient = attrgetter("grad")


class OptimizerWatcher:
    """Gradients and rates are read before the step. By ``listener.step`` they may have changed."""

    def __init__(
        self,
        context: Context,
        iteration: Iteration,
        seen: Seen,
        events: Events,
        times: timeline.Timeline,
        registry: ParameterRegistry,
        skips: SkipWatcher,
        shortcut: Shortcut,
    ) -> None:
        self._context, self._iteration, self._seen = context, iteration, seen
        self._events, self._times, self._registry, self._skips = events, times, registry, skips
        self._shortcut = shortcut
        self.nests = False
        """Whether a step has called another, as a subclass's may."""
        self._unhook: list[Callable[[], None]] = []
        self._update: Update | None = None
        self._after_hook = events.wrap(self._after)
        self._needs_norms = context.updates.gradient_norm or context.hunts_nans

    def attach(self) -> None:
        wrap = self._events.wrap
        for key, optimizer in self._context.optimizers.items():
            before = self._shortcut.before_step(wrap(partial(self._before, key)))
            self._unhook.append(core.hook_steps(optimizer, before, self._after_hook))

    def hook_after(self, on: bool) -> None:
        """Pauses the hooks after the optimizers' steps, or resumes them."""
        for optimizer in self._context.optimizers.values():
            core.switch_after_step(optimizer, self._after_hook, on)

    def note_missing_step(self, *, had_backward: bool) -> None:
        """For an iteration in which no watched optimizer has stepped."""
        if not (self._seen.skipped or self._skips.is_bypassed()):
            for key, optimizer in self._context.optimizers.items():
                self._record_rates(key, optimizer)
            if self._context.optimizers and self._needs_norms:
                if had_backward:
                    self._skips.look()
                elif self._context.ran_compiled:  # That may have been a whole training step.
                    self._skips.compare_weights()

    def close(self) -> None:
        while self._unhook:
            self._unhook.pop()()

    def _before(self, key: str, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._seen.step_depth += 1
        if self._seen.step_depth > 1:
            self.nests = True
            return None
        self._update = None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._read_gradients(key, optimizer)
            return None
        if dynamo.is_compiled(type(optimizer).step):
            return None  # Our closure would be compiled with it. The step counts as not seen.
        wrapped = self._read_after(closure, key, optimizer)
        if len(args) > 1:
            return (args[0], wrapped, *args[2:]), kwargs
        return args, {**kwargs, "closure": wrapped}

    def _read_after(
        self, closure: Callable[..., Any], key: str, optimizer: Optimizer
    ) -> Callable[..., Any]:
        """Until the closure's first call, the gradients are those of the last step."""
        pending, read = True, self._events.wrap(self._read_gradients)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            nonlocal pending
            loss = closure(*args, **kwargs)
            if pending:
                pending = False
                read(key, optimizer)
            return loss

        return wrapped

    def _read_gradients(self, key: str, optimizer: Optimizer) -> None:
        context, seen = self._context, self._seen
        self._times.enter(timeline.OPTIMIZER)
        self._record_rates(key, optimizer)
        # A GradScaler sets these on a fused optimizer, which unscales and skips by itself.
        scale: Tensor | None = getattr(optimizer, "grad_scale", None)
        found_inf: Tensor | None = getattr(optimizer, "found_inf", None)
        if found_inf is not None and on_host(found_inf):
            if found_inf.item():
                seen.skipped = True
                context.channel.record(metrics.SKIPPED, 1.0)
                return
            found_inf = None
        members = self._registry.members(key, optimizer)
        names, parameters = members.names, members.parameters
        scale = members.scale if scale is None else scale
        gradients = list(map(_gradient, parameters))
        if any(map(is_, gradients, repeat(None))):
            kept = list(map(is_not, gradients, repeat(None)))
            names, parameters = list(compress(names, kept)), list(compress(parameters, kept))
            gradients = list(compress(gradients, kept))
        norms = witnesses = None
        needs_norms = self._needs_norms
        if needs_norms and context.light:
            needs_norms, witnesses = self._check_witnesses(members, found_inf)
        if needs_norms:
            norms = gradient_norms(gradients)
            if type(norms) is list and scale is None and found_inf is None:
                total: Any = math.hypot(*norms)
            else:
                norms, total = self._unscaled(norms, scale, found_inf)
            if context.updates.gradient_norm and gradients:
                name = f"{metrics.GRADIENT_NORM}/{key}" if key else metrics.GRADIENT_NORM
                self._iteration.values[name] = total
                if key in context.unclipped:
                    name, unclipped = context.unclipped.pop(key)
                    self._iteration.values[name] = unclipped
        sampled = key in context.armed
        update = Update(
            key, optimizer, names, parameters, norms, scale, found_inf, sampled, witnesses
        )
        seen.stepped = True
        seen.sampled_step |= sampled
        # A stop that is raised here leaves through the optimizer, which skips our second hook.
        depth, seen.step_depth = seen.step_depth, 0
        if handler := self._events.handlers["before_update"]:
            handler(update)
        seen.step_depth, self._update = depth, update

    def _after(self, *_: object) -> None:
        self._seen.step_depth = depth = max(self._seen.step_depth - 1, 0)
        if depth:
            return
        self._times.enter(None)
        update, self._update = self._update, None
        if update:
            self._context.armed.discard(update.key)
            self._context.backward_passes = 0
            if handler := self._events.handlers["after_update"]:
                handler(update)

    def _check_witnesses(
        self, members: Members, found_inf: Tensor | None
    ) -> tuple[bool, tuple[list[str], Tensor] | None]:
        """Returns whether all norms are needed after all, and the witnesses' if on a device."""
        present = [each for each in members.witnesses if each.grad is not None]
        norms = gradient_norms(list(map(_gradient, present)))
        if isinstance(norms, list):
            return not (norms and math.isfinite(sum(norms))), None
        if found_inf is not None:
            self._record_skip(found_inf)
        return False, ([self._registry.names[id(each)] for each in present], norms)

    def _record_skip(self, found_inf: Tensor) -> Deferred[float | None]:
        skipped = fetch(found_inf).then(lambda flag: 1.0 if flag.item() else None)
        self._context.channel.record(metrics.SKIPPED, skipped)
        return skipped

    def _record_rates(self, key: str, optimizer: Optimizer) -> None:
        if self._context.updates.learning_rates:
            layout = self._context.layout
            groups = layout.groups(optimizer) if layout else optimizer.param_groups
            for index, group in enumerate(groups):
                name, rate = learning_rate_metric(key, index, len(groups)), group.get("lr")
                if type(rate) is float:
                    self._iteration.values[name] = rate
                elif rate is not None:
                    self._context.channel.record(name, rate)

    def _unscaled(
        self, norms: list[float] | Tensor, scale: Tensor | None, found_inf: Tensor | None
    ) -> tuple[list[float] | Tensor, float | Deferred[float | None]]:
        """The norms without the GradScaler's factor, and their total. A skipped step has none."""
        if isinstance(norms, list):
            norms = norms if scale is None else np.divide(norms, scale.item()).tolist()
            return norms, math.hypot(*norms)
        norms = norms if scale is None else norms / scale.to(norms.device)
        total = fetch(norms).then(lambda copy: math.hypot(*copy.tolist()))
        if found_inf is None:
            return norms, total
        skipped = self._record_skip(found_inf)
        return norms, Deferred(lambda: None if skipped() else total(), [skipped, total])
