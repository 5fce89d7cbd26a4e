"""The light iterations of a plain loop on the host, with almost no work in the hooks.

With cold CPU caches, the way from a hook to the probes costs more than all that a light iteration
records. So these hooks only hold on to the batch, and if the budget allows, to the output and its
gradient. If the step goes wrong, or the loop does anything else, they hand all that to the flight
recorder, and the rest of the iteration takes the usual way.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainmon.listener.core.adapter import Services
from trainmon.listener.pytorch.description import learning_rate_metric
from trainmon.listener.pytorch.hooks.events import Events
from trainmon.listener.pytorch.hooks.seen import Seen
from trainmon.listener.pytorch.parameters import ParameterRegistry
from trainmon.listener.pytorch.private import core, dynamo
from trainmon.listener.pytorch.private.tracing import any_autocast
from trainmon.listener.pytorch.probe import Context, Forward, Update
from trainmon.listener.tensors.measure import have_finite_gradients
from trainmon.listener.tensors.private import dispatch_modes, is_profiling

if TYPE_CHECKING:
    from trainmon.listener.pytorch.nan.watch import NanWatch

_Hook = Callable[..., Any]
_Switch = Callable[[bool], None]
"""Resumes a hook, or pauses it."""
# A larger output is not kept alive through the backward pass.
_OUTPUT_ELEMENTS = 1 << 20

_is_compiling = torch.compiler.is_dynamo_compiling
_compiled = dynamo.thread
_is_grad_enabled = torch.is_grad_enabled
_rng_state = torch.default_generator.get_state


class Entry(NamedTuple):
    """The only module that is hooked."""

    name: str
    module: nn.Module
    follow: Callable[[Forward, object], None]
    """Hooks the gradient of a pass's output."""
    hook_output: _Switch
    """For the hook after the forward pass."""


class Shortcut:
    """Each of the three methods that take a hook returns a hook to attach in its place."""

    def __init__(
        self,
        services: Services,
        context: Context,
        seen: Seen,
        events: Events,
        registry: ParameterRegistry,
    ) -> None:
        self._iteration, self._totals = services.iteration, services.totals
        self._context, self._seen, self._events, self._registry = context, seen, events, registry
        self._guard = services.guard
        self.is_open = False
        # The iteration's pass, as far as it has come.
        self._batch: Tensor | None = None
        self._output: Tensor | None = None
        self._gradients: list[Any] = []
        self._rng: Tensor | None = None
        self._batch_version = self._output_version = 0
        self._stepped, self._keeps_output = False, True
        self._paused: list[_Switch] = []

    def open(
        self, flight: "NanWatch", entry: Entry, hook_step: _Switch, keeps_output: bool
    ) -> None:
        """Takes this iteration, and the next ones until ``leave``. There must be one optimizer."""
        [(self._key, self._optimizer)] = self._context.optimizers.items()
        self._flight, self._entry, self._module = flight, entry, entry.module
        self._witnesses = self._registry.members(self._key, self._optimizer).witnesses
        self._add_row, self._draws = flight.recorder.add_sound_row, flight.model_draws
        groups = self._optimizer.param_groups
        self._rate_names = [
            learning_rate_metric(self._key, at, len(groups)) for at in range(len(groups))
        ]
        self.is_open = self._take_rates([group.get("lr") for group in groups])
        if self.is_open:
            self._iteration.pass_on, self._compiled_calls = self._pass_on, _compiled.calls
            self._last_iteration = self._events.review_at - 1
            self._keeps_output = keeps_output
            for switch in (hook_step,) if keeps_output else (hook_step, entry.hook_output):
                switch(False)
                self._paused.append(switch)

    def finish(self) -> bool:
        """Ends a sound iteration. For any other it returns False, and the usual way has to."""
        iteration = self._iteration
        if self._stepped and self._add_row(
            iteration.final_step, iteration.loss, self._key, self._rates
        ):
            iteration.values.update(iteration.rates)
            self._gradients.clear()
            self._batch = self._output = None
            self._stepped = False
            return True
        self.leave()
        return False

    def leave(self, output: Any = None) -> None:
        """Hands over what has happened in this iteration so far. ``output`` has just come."""
        if self.is_open:
            self._context.iteration = self._totals.steps  # `_pass_on` leaves it behind.
        self.is_open = False
        try:
            if self._batch is not None:
                self._events.run(self._hand_over, self._batch, output)
        finally:
            self.drop()
            while self._paused:
                self._events.run(self._paused.pop(), True)

    def drop(self) -> None:
        """Like ``leave``, where nothing more is recorded."""
        self._gradients.clear()
        self._batch = self._output = self._iteration.pass_on = None
        self._stepped = self.is_open = False

    def before_forward(self, usual: _Hook) -> _Hook:
        # If a hook is removed during the module's call, torch still calls it, but without `kwargs`.
        def hook(module: nn.Module, args: Any, kwargs: Any = None) -> Any:
            if not _compiled.inside and self.is_open and not _is_compiling():
                plain = len(args) == 1 and type(batch := args[0]) is Tensor and not kwargs
                first = self._batch is None and module is self._module
                trains = module.training and _is_grad_enabled()
                special = any_autocast() or core.functorch_is_active() or core.jit_tracer()
                try:
                    if plain and first and trains and not special:
                        self._batch_version, rows = core.version_of(batch), batch.shape[0]
                        self._rng = _rng_state() if self._draws else None
                        self._iteration.examples, self._iteration.training = rows, True
                        self._batch = batch
                        return None
                except (RuntimeError, IndexError):
                    pass  # The batch has no version, or no rows.
                self.leave()
            return None if kwargs is None else usual(module, args, kwargs)

        dynamo.never_compile(hook)
        return hook

    def after_forward(self, usual: _Hook) -> _Hook:
        def hook(module: nn.Module, args: Any, output: Any) -> Any:
            if _compiled.inside or self._batch is None or _is_compiling():
                return usual(module, args, output)
            began = time.perf_counter()
            try:
                plain = type(output) is Tensor and output.grad_fn is not None
                if plain and output.numel() <= _OUTPUT_ELEMENTS and not output.is_nested:
                    self._output, self._output_version = output, core.version_of(output)
                    # A list of its own, because the loop may keep a graph and use it again.
                    self._gradients = []
                    core.on_gradient(output, self._gradients.append)
                    return None
            except Exception as error:
                if not self._guard.absorbs(error):
                    raise
            finally:
                self._totals.listener_time += time.perf_counter() - began
            self.leave(output)
            return None

        dynamo.never_compile(hook)
        return hook

    def before_step(self, usual: _Hook) -> _Hook:
        def hook(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            if not _compiled.inside and self.is_open and not _is_compiling():
                began = time.perf_counter()
                try:
                    # A GradScaler sets `found_inf` on a fused optimizer.
                    plain = len(args) == 1 and not kwargs and "found_inf" not in optimizer.__dict__
                    if plain and self._batch is not None and not self._stepped:
                        rates = []
                        for group in optimizer.param_groups:
                            rates.append(group["lr"])
                        known = rates == self._rates or self._take_rates(rates)
                        if known and have_finite_gradients(self._witnesses):
                            self._stepped = True
                            return None
                except Exception as error:
                    if not self._guard.absorbs(error):
                        raise
                finally:
                    self._totals.listener_time += time.perf_counter() - began
                self.leave()
            return usual(optimizer, args, kwargs)

        dynamo.never_compile(hook)
        return hook

    def _pass_on(self, loss: Any, step: int) -> float | None:
        """Like ``finish``, where the shortcut stays open."""
        stays = (
            self._totals.steps < self._last_iteration and self._compiled_calls == _compiled.calls
        )
        if not (self._stepped and stays) or self._iteration.values:
            return None
        plain = type(loss) is Tensor and loss.is_cpu and not loss.ndim
        value = loss.item() if plain and not (is_profiling() or dispatch_modes()) else loss
        if type(value) is not float or not self._add_row(step, value, self._key, self._rates):
            return None
        if self._gradients:
            self._gradients.clear()
        self._batch = self._output = None
        self._stepped = False
        return value

    def _take_rates(self, rates: list[Any]) -> bool:
        """Returns False unless each group that the shortcut knows has a plain number."""
        if list(map(type, rates)) != [float] * len(self._rate_names):
            return False
        named = zip(self._rate_names, rates, strict=True)
        self._rates = rates
        self._iteration.rates = dict(named) if self._context.updates.learning_rates else {}
        return True

    def _hand_over(self, batch: Tensor, output: Any) -> None:
        flight, seen = self._flight, self._seen
        forward = Forward(self._entry.name, self._module, (batch,), {}, compiled=False)
        flight.adopt(forward, self._rng, self._batch_version, self._keeps_output)
        seen.forward, seen.counted = True, forward.name
        output = output if self._output is None else self._output
        if not self._keeps_output:
            seen.backward, self._context.backward_passes = True, int(not self._stepped)
        elif self._output is None or core.version_of(output) == self._output_version:
            flight.forward_ended(forward, output)
        for gradient in self._gradients:
            if gradient is not None and not core.is_batched(gradient):
                seen.backward = True
                self._context.backward_passes += not self._stepped
                flight.backward_started(forward, 0, gradient)
        forward.args = ()
        if self._stepped:
            seen.stepped = True
            self._iteration.values.update(self._iteration.rates)
            flight.before_update(
                Update(self._key, self._optimizer, [], [], None, None, None, False)
            )
            flight.recorder.row.entries[self._key].rates = self._rates
        else:
            self._entry.follow(forward, output)
