"""Watches a PyTorch model and its optimizer for the listener's core."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from trainmon.listener.base.device_gate import gate
from trainmon.listener.core.adapter import Adapter, Services
from trainmon.listener.core.options import Options
from trainmon.listener.pytorch import (
    description,
    nan,
    observers,
    provenance,
    ranks,
    spikes,
    wrappers,
)
from trainmon.listener.pytorch.graph import capture
from trainmon.listener.pytorch.hooks import timeline
from trainmon.listener.pytorch.hooks.events import Events
from trainmon.listener.pytorch.hooks.forwards import ForwardWatcher
from trainmon.listener.pytorch.hooks.optimizers import OptimizerWatcher
from trainmon.listener.pytorch.hooks.seen import Seen
from trainmon.listener.pytorch.hooks.shortcut import Shortcut
from trainmon.listener.pytorch.hooks.skips import SkipWatcher
from trainmon.listener.pytorch.housekeeping import LateParameters, MissingStep
from trainmon.listener.pytorch.naming import unwrap
from trainmon.listener.pytorch.nan.watch import NanWatch
from trainmon.listener.pytorch.parameters import ParameterRegistry
from trainmon.listener.pytorch.private import dynamo
from trainmon.listener.pytorch.probe import Context, Probe
from trainmon.listener.pytorch.profiling import probes as profiling
from trainmon.listener.pytorch.sampling import clipping, feature_maps
from trainmon.listener.pytorch.sampling.activations import ActivationRecorder
from trainmon.listener.pytorch.sampling.residual import ResidualStream
from trainmon.listener.pytorch.sampling.rounding import RoundingSampler
from trainmon.listener.pytorch.sampling.weights import WeightSampler
from trainmon.listener.pytorch.sharded import Sharded
from trainmon.listener.pytorch.throughput import probes as throughput
from trainmon.listener.stats.sample import Sample
from trainmon.listener.tensors import device
from trainmon.listener.tensors.reductions import BatchedReducer
from trainmon.reports.initialization import Hardware, ModelInfo, Software

# While a sample waits for an optimizer step, activations are measured in every iteration, because
# any of them may be the one that steps. That ends after this many: the optimizer may never step.
_PATIENCE = 64
_UNSEEN = (
    "No forward pass of the model was seen, as when it is compiled, scripted or replayed from a "
    "CUDA graph. Activations and the time spent waiting for data are not recorded. Pass the "
    "listener the module that your loop calls."
)
_NO_HOOKS = (
    "The optimizer `{}` takes no hooks, so its steps and learning rates are not seen. If it wraps "
    "another optimizer, pass the listener that one."
)
_Added = TypeVar("_Added", bound=Probe)


class TorchAdapter(Adapter):
    def __init__(self, model: Any, optimizer: Any, services: Services, options: Options) -> None:
        """Raises ``TypeError`` if ``model`` or ``optimizer`` is none. Nothing is hooked yet."""
        models = _by_key(model, lambda each: isinstance(each, nn.Module), "model", "Module")
        given = _by_key(optimizer, wrappers.is_optimizer, "optimizer", "Optimizer")
        self._unwrapped = unwrapped = wrappers.unwrap_optimizers(given, models)
        optimizers, self._left_out = unwrapped.optimizers, unwrapped.left_out
        self._services, self._mode = services, options.executor.execution_mode
        self._spikes = options.spikes
        self._context = context = Context(
            services.channel,
            options.updates,
            options.executor,
            options.diagnosis,
            options.rules,
            models,
            optimizers,
            keep_detail=services.budget.keep_detail,
        )
        self._registry = registry = ParameterRegistry(context, unwrapped)
        self._events = events = Events(services, context)
        self._times = times = timeline.Timeline(services, context, events)
        self._seen = seen = Seen()
        self._waited: int | None = None
        """For how many iterations a sample has waited for an optimizer step, if one is due."""
        iteration, reducer = services.iteration, BatchedReducer(times.aside)
        self._shortcut = shortcut = Shortcut(services, context, seen, events, registry)
        self._forwards = ForwardWatcher(
            context, iteration, seen, events, times, shortcut, self._start_audit
        )
        self._skips = SkipWatcher(context, registry)
        self._optimizers = OptimizerWatcher(
            context, iteration, seen, events, times, registry, self._skips, shortcut
        )
        self._activations = ActivationRecorder(context, events, reducer)
        self._weights = WeightSampler(context, reducer)
        self._wanted = options.initialization
        self._probes: list[Probe] = []
        self._flight: NanWatch | None = None
        self._stops = bool(options.stop_on)

    def describe_software(self, software: Software) -> Software:
        return description.with_torch(software, self._registry.everyone.values())

    def describe_hardware(self, hardware: Hardware) -> Hardware:
        devices = description.describe_devices(self._registry.everyone.values())
        return hardware.model_copy(update={"devices": hardware.devices + devices})

    def describe_model(self) -> ModelInfo:
        return description.describe_model(self._context, self._registry)

    def watches_same(self, other: Adapter) -> bool:
        return isinstance(other, TorchAdapter) and not self._subjects().isdisjoint(
            other._subjects()
        )

    def attach(self) -> None:
        context = self._context
        self._probes = [LateParameters(self._registry, self._services.budget, self._refresh)]
        self._probes += ranks.make_probes(context)
        self._probes += [self._activations, self._weights, MissingStep(context)]
        self._probes += [ResidualStream(context, self._events), RoundingSampler(context)]
        self._probes += clipping.make_probes(context, self._services.iteration)
        self._probes += throughput.make_probes(context, self._services.iteration, self._events)
        with self._services.guard:
            self._probes += observers.make_probes(context, self._events)
        with self._services.guard:
            flight, tapes = nan.make_probes(context, self._events, self._services.iteration)
            self._probes += [flight, tapes]
            self._flight = flight
            self._probes += spikes.make_probes(context, self._events, flight, self._spikes)
        with self._services.guard:
            self._probes += provenance.make_probes(context, self._events, self._wanted)
        for feature in (capture, feature_maps, profiling):
            with self._services.guard:
                self._probes += feature.make_probes(context)
        self._probes.append(Sharded(context, self._services.iteration))
        for name in self._left_out:
            context.channel.notice("optimizer", _NO_HOOKS.format(name))
        self._events.subscribe(self._probes)
        self._optimizers.attach()
        self._forwards.attach()
        self._services.budget.thinning.is_possible = self._may_be_light

    @property
    def modules(self) -> Mapping[str, nn.Module]:
        """Every watched module, by its reported name."""
        return self._context.modules

    @property
    def is_auditing(self) -> bool:
        return self._context.auditing

    def add_probe(self, make: Callable[[Events], _Added]) -> _Added:
        """Call it after ``attach``. The probe's events begin with the next pass."""
        self._shortcut.leave()
        self._probes.append(probe := make(self._events))
        self._events.subscribe(self._probes)
        return probe

    def replace_optimizer(self, key: str, optimizer: Optimizer) -> None:
        """Watches ``optimizer`` in place of the one that has ``key``. Call it between steps."""
        self._shortcut.leave()
        self._optimizers.close()
        self._unwrapped.optimizers[key] = optimizer
        self._optimizers.attach()
        self._events.run(self._refresh)

    def begin_iteration(self, *, sample: bool, audit: bool) -> None:
        if gate.capturing:
            return
        context, events = self._context, self._events
        context.iteration, context.auditing = self._services.totals.steps, audit
        was_compiled = context.compiled_calls != dynamo.thread.calls
        context.compiled_calls = dynamo.thread.calls
        light = self._services.budget.light
        if self._shortcut.is_open:
            if light and context.iteration < events.review_at and not was_compiled:
                return
            self._shortcut.leave()
        context.look_gap = self._services.budget.look_gap
        if sample:
            context.armed.update(context.optimizers)
            self._waited = self._waited or 0
        context.sampling = sample or (self._waited is not None and self._waited < _PATIENCE)
        if sample:
            events.run(self._refresh)
        if self._mode != "sequential":
            waits = self._mode == "strict" or context.sampling
            self._times.wait = self._synchronize if waits else None
        if context.sampling or audit or context.iteration >= events.review_at:
            events.review()
        light = light and not (context.sampling or audit or events.needs_norms)
        if light != context.light:
            context.light = self._services.iteration.light = light
            events.switch()
        if handler := events.handlers["iteration_started"]:
            events.run(handler, keep_modes=True)
        self._times.restart()
        if light and not was_compiled:
            self._try_shortcut()

    def end_iteration(self, loss: object) -> Sample | None:
        if gate.capturing or (self._shortcut.is_open and self._shortcut.finish()):
            return None
        seen, forwards, events = self._seen, self._forwards, self._events
        sample: Sample | None = None
        try:
            self._times.finish(saw_forward=seen.forward)
            unusual = forwards.unseen or forwards.open or seen.sampled_step or not seen.stepped
            if unusual or self._waited is not None:
                sample = events.run(self._end_unusual_iteration, loss)
        finally:
            vars(seen).clear()
        context = self._context
        try:
            if handler := events.handlers["iteration_ended"]:
                events.run(handler, loss, keep_modes=True)
        finally:
            if signs := context.vital_signs:
                context.vital_signs = []
        if sample is not None:
            sample.shards = context.shards
            sample.add_vital_signs(signs, context.updates)
        return sample

    def profile(self, steps: int) -> None:
        self._shortcut.leave()
        for probe in self._probes:
            if start := getattr(probe, "start_profile", None):
                start(steps)
        self._events.wake_all()
        self._events.review()

    def fail(self, error: BaseException) -> None:
        self._shortcut.leave()
        self._synchronize()  # With a deadline, because the probes will read the device.
        self._events.wake_all()
        self._events.run(self._events.emit, "failed", error, keep_modes=True)

    def mute(self) -> None:
        self._events.muted = True
        self._shortcut.drop()

    def close(self) -> None:
        self._shortcut.leave()
        self._optimizers.close()
        self._events.run(self._forwards.close, keep_modes=True)
        self.mute()  # A graph that the user has kept still holds hooks of ours.
        self._events.wake_all()
        self._events.run(self._events.emit, "close", keep_modes=True)

    def _may_be_light(self) -> bool:
        """Not where the user has asked for a look at every step, or a library takes the norms."""
        context = self._context
        asked = context.hunts_nans or self._stops or self._mode != "sequential"
        return not (asked or context.layout)

    def _try_shortcut(self) -> None:
        flight, context = self._flight, self._context
        alone = self._events.awake == (flight,) and len(context.optimizers) == 1
        plain = alone and not self._optimizers.nests
        if plain and flight and flight.can_wait and (entry := self._forwards.only_entry()):
            mild = self._services.budget.thinning.is_mild
            self._events.run(self._shortcut.open, flight, entry, self._optimizers.hook_after, mild)

    def _subjects(self) -> set[int]:
        models = (unwrap(model) for model in self._context.models.values())
        return {id(subject) for subject in (*models, *self._context.optimizers.values())}

    def _refresh(self) -> None:
        if self._registry.refresh():
            self._services.description.update_model(self.describe_model)

    def _synchronize(self) -> None:
        for each in {parameter.device for parameter in self._context.parameters.values()}:
            device.synchronize(each)

    def _start_audit(self) -> None:
        """Audits the rest of the current iteration."""
        self._context.auditing = True
        self._events.review()

    def _end_unusual_iteration(self, loss: object) -> Sample | None:
        """For an iteration that is sampled, lacks an optimizer step, or hid its forward pass."""
        forwards, seen = self._forwards, self._seen
        context = self._context
        had_backward = seen.backward
        blind = len(forwards.unseen) == len(context.models)
        hidden = context.ran_compiled and not seen.forward
        with_graph = isinstance(loss, Tensor) and loss.requires_grad
        had_backward |= blind and with_graph
        if not seen.stepped:
            self._optimizers.note_missing_step(had_backward=had_backward)
        if seen.stepped or with_graph or (hidden and self._skips.is_bypassed()):
            looking = bool(forwards.unseen) and forwards.look_deeper()
            if context.models and (blind or hidden) and not looking:
                context.channel.notice("activations", _UNSEEN)
        forwards.end_interrupted()
        if self._waited is not None:
            return self._take_sample(seen.stepped)
        return self._weights.take(everyone=False) if seen.sampled_step else None

    def _take_sample(self, stepped: bool) -> Sample | None:
        activations = self._activations.take()
        self._waited = (self._waited or 0) + 1
        if stepped or not self._context.optimizers or self._skips.is_bypassed():
            self._waited = None
        elif self._waited != _PATIENCE:
            return None
        sample = self._weights.take(everyone=True)
        sample.readings["activations"] = activations
        return sample


def _by_key(given: Any, fits: Callable[[Any], bool], what: str, kind: str) -> dict[str, Any]:
    if given is None:
        return {}
    several = isinstance(given, Mapping) and not fits(given)
    found = dict(given) if several else {"": given}
    for key, each in found.items():
        if not fits(each) or not isinstance(key, str):
            raise TypeError(
                f"{what} must be a torch {kind}, or a dict of names and such, "
                f"not {type(each).__name__}"
            )
    return found
